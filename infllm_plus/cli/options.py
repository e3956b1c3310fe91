"""Options that several commands share."""

import argparse
from typing import Any

from infllm_plus.config import Config, ConfigSource, load_config, parse_overrides
from infllm_plus.config.counts import at_least
from infllm_plus.config.sources import DEFAULT_CONFIG
from infllm_plus.errors import InputError

positive_integer = at_least(1)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hugging Face name or a folder (default: one that suits this machine)")
    add_setting_options(parser)


def add_setting_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", help="a YAML file, or a shipped config's name")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change one setting; may be repeated"
    )


def add_encoding_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", help="for files with no byte order mark, such as cp1252 (default: detected)")


def add_output_options(parser: argparse.ArgumentParser, passages: int) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each answer")
    parser.add_argument(
        "--passages", type=int, default=passages, metavar="N", help="how many to print (default: %(default)s)"
    )


def add_scope_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scope",
        choices=("auto", "passages", "whole"),
        default="auto",
        help="answer from the best passages, or read the whole text, which takes long (default: by the question)",
    )


def check_output_options(arguments: argparse.Namespace) -> None:
    if arguments.passages < 0:
        raise InputError(f"--passages is {arguments.passages}. Give 0 or more.")


def config_from(arguments: argparse.Namespace, default: ConfigSource = None) -> Config:
    """The settings of --config, or else of `default`, with --model and each --set merged in."""
    overrides: dict[str, Any] = parse_overrides(arguments.set)
    if arguments.model:
        overrides["path"] = arguments.model
    return load_config(arguments.config or default or (None if "path" in overrides else DEFAULT_CONFIG), **overrides)
