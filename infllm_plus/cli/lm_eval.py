"""`infllm-plus lm-eval`: lm-evaluation-harness's own command line, with a patched model."""

import argparse
import sys

SUMMARY = "Run lm-evaluation-harness on a patched model. The options are those of `lm-eval run`."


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
    finally:
        sys.argv = given
