"""`infllm-plus lm-eval`: lm-evaluation-harness's own command line, with a patched model."""

import argparse
import sys
import traceback

from infllm_plus.errors import InputError, MissingDependencyError, first_line

SUMMARY = "Run lm-evaluation-harness on a patched model. The options are those of `lm-eval run`."
_OPTIONS_MODULE = "lm_eval.config.evaluate_config"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # No argument is then an option of ours, and all reach the harness.
    parser.add_argument("harness", nargs="*")


def run(arguments: argparse.Namespace) -> None:
    from infllm_plus.lm_eval import AS_CONFIGURED, MODEL_NAME  # isort: skip  # It names the extra that is missing.
    from lm_eval.__main__ import cli_evaluate

    defaults = ["--model", MODEL_NAME, "--device", AS_CONFIGURED]  # The harness's own device is always cuda:0.
    given, sys.argv = sys.argv, ["infllm-plus lm-eval", "run", *defaults, *(arguments.harness or ["--help"])]
    try:
        cli_evaluate()
    except ImportError as error:  # Some tasks import packages of their own.
        raise MissingDependencyError(
            f"A task needs another package: {first_line(error)}. Install it with pip."
        ) from None
    except AssertionError as error:
        if "No tokenizer or pretrained" not in str(error):
            raise
        raise InputError("This task sizes its texts with a tokenizer. Add pretrained=NAME to --model_args.") from None
    except (ValueError, TypeError, FileNotFoundError) as error:
        if not _is_refusal(error):
            raise
        raise InputError(
            f"The harness refuses these options: {str(error).rstrip('.')}. See infllm-plus lm-eval --help."
        ) from None
    finally:
        sys.argv = given


def _is_refusal(error: Exception) -> bool:
    """The harness refuses bad options with built-in errors. Only their origin tells them from a fault."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_globals.get("__name__") == _OPTIONS_MODULE for frame in frames):
        return True
    return isinstance(error, ValueError) and frames[-1].f_code.co_name == "simple_evaluate"  # Such as for no tasks.
