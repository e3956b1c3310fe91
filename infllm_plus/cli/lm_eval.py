"""`infllm-plus lm-eval`: lm-evaluation-harness's own command line, with a patched model."""

import argparse
import sys
import traceback

from infllm_plus.errors import InputError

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
    except (ValueError, TypeError, FileNotFoundError) as error:
        # The harness refuses bad options with built-in errors. Only their origin tells them from a fault.
        frames = traceback.walk_tb(error.__traceback__)
        if not any(frame.f_globals.get("__name__") == _OPTIONS_MODULE for frame, _ in frames):
            raise
        raise InputError(
            f"The harness refuses these options: {str(error).rstrip('.')}. See infllm-plus lm-eval --help."
        ) from None
    finally:
        sys.argv = given
