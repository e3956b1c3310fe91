"""How a benchmark command ends."""

import sys
import warnings
from collections.abc import Callable
from typing import NoReturn

from infllm_plus.errors import InfLLMError
from infllm_plus.files.escaping import printable

INTERRUPTED = 130


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Exit with the status that `main` returns. An error that a user can cause is printed without a traceback."""
    show = warnings.formatwarning
    warnings.formatwarning = lambda *parts, **more: printable(show(*parts, **more))  # They quote names of files.
    try:
        status = main()
    except (InfLLMError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        status = 1
    except ModuleNotFoundError as error:
        print(f"error: {error}. Install the benchmarks' packages: pip install -e '.[benchmark]'", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = INTERRUPTED
    sys.exit(status or 0)
