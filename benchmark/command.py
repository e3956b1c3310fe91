"""How a benchmark command ends."""

import sys
from collections.abc import Callable
from typing import NoReturn

from infllm_plus.errors import InfLLMError

INTERRUPTED = 130


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Exit with the status that `main` returns. An error that a user can cause is printed without a traceback."""
    try:
        status = main()
    except (InfLLMError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    except ModuleNotFoundError as error:
        print(f"error: {error}. Install the benchmarks' packages: pip install -e '.[benchmark]'", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = INTERRUPTED
    sys.exit(status or 0)
