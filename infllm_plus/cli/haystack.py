"""The text in which `demo` plants facts."""

import argparse

from infllm_plus.cli.options import add_encoding_option, positive_integer
from infllm_plus.files import check_text, read_text
from infllm_plus.files.escaping import printable_name
from infllm_plus.question_sets.facts import default_haystack

_DEFAULT_NAME = "Python's language reference"


def add_haystack_options(parser: argparse.ArgumentParser, tokens: str, facts: int) -> None:
    """`tokens` describes the default length, which depends on the model."""
    parser.add_argument("--file", help=f"the text to plant facts in (default: {_DEFAULT_NAME})")
    add_encoding_option(parser)
    parser.add_argument(
        "--tokens", type=positive_integer, metavar="N", help=f"how much of it to use (default: {tokens})"
    )
    parser.add_argument("--facts", type=positive_integer, default=facts, metavar="N", help=f"default: {facts}")


def haystack_from(arguments: argparse.Namespace) -> tuple[str, str]:
    """The text, and its name."""
    text = default_haystack() if arguments.file is None else read_text(arguments.file, arguments.encoding)
    name = printable_name(arguments.file or _DEFAULT_NAME)
    check_text(text, name)
    return text, name
