"""The `infllm-plus` command. Each subcommand imports torch only once it runs, so `--help` answers at once."""

import argparse
import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence

from infllm_plus import __version__
from infllm_plus.cli import ask, calibrate, chat, demo, doctor, lm_eval, plan, search, serve
from infllm_plus.cli.printing import print_note
from infllm_plus.errors import InfLLMError

__all__ = ["main"]

_COMMANDS = {
    "demo": demo,
    "ask": ask,
    "search": search,
    "chat": chat,
    "serve": serve,
    "plan": plan,
    "calibrate": calibrate,
    "lm-eval": lm_eval,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow console must not lose an answer
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _COMMANDS[arguments.command].run(arguments)
            sys.stdout.flush()
    except InfLLMError as error:
        print_note(f"infllm-plus: error: {error}")
        return 1
    except KeyboardInterrupt:
        print("\ninfllm-plus: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        _drop_output()  # The reader, such as `head`, has gone.
        return 141
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        print_note(
            f"infllm-plus: error: The disk is full, so {error.filename or 'the output'} is cut. Free some space."
        )
        _drop_output()
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="infllm-plus", description="Training-free long context for Hugging Face models, in bounded device memory."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    return parser


def _show_warning(message: Warning | str, *_where: object, **_more: object) -> None:
    print_note(f"infllm-plus: warning: {message}")


def _drop_output() -> None:
    """Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
