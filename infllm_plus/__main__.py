"""`python -m infllm_plus`."""

import sys

from infllm_plus.cli import main

sys.exit(main())
