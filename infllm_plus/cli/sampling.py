"""The options of `ask` and `chat` that go to `generate()`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infllm_plus.cli.options import positive_integer
from infllm_plus.config.counts import DefaultLimit
from infllm_plus.errors import InputError

_LEAST_TEMPERATURE = 1e-6  # Logits are divided by it, and must stay finite.


def add_sampling_options(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    group = parser.add_argument_group("answers", "Greedy, unless --temperature, --top-p or --top-k is given.")
    group.add_argument("--max-new-tokens", type=positive_integer, metavar="N", help=f"default: {max_new_tokens}")
    group.add_argument(
        "--max-reasoning-tokens",
        type=positive_integer,
        metavar="N",
        help="a budget for a model that thinks, beside the answer's (default: 4096, unless --max-new-tokens is given)",
    )
    parser.set_defaults(default_tokens=max_new_tokens)
    group.add_argument("--temperature", type=_between(0, 100), metavar="T", help="0 is greedy")
    group.add_argument("--top-p", type=_between(0, 1), metavar="P", help="sample from this share of the probability")
    group.add_argument("--top-k", type=positive_integer, metavar="N", help="sample from the N likeliest tokens")
    group.add_argument("--repetition-penalty", type=_between(0.01, 100), metavar="X", help="1 is none")
    group.add_argument("--schema", metavar="JSON", help="a JSON schema that each answer will fit, or a file with one")
    group.add_argument("--seed", type=int, help="makes sampling repeatable")


def sampling_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """What is not given stays as the checkpoint's generation config has it."""
    options = {name: getattr(arguments, name) for name in ("temperature", "top_p", "top_k")}
    options = {name: value for name, value in options.items() if value is not None}
    if options.get("temperature") == 0 and len(options) > 1:
        raise InputError("--temperature 0 is greedy, so --top-p and --top-k would do nothing. Leave one side out.")
    if 0 < options.get("temperature", 0) < _LEAST_TEMPERATURE:
        raise InputError(
            f"--temperature is too small to divide by. Give at least {_LEAST_TEMPERATURE:f}, or 0 for greedy."
        )
    options = options | {"do_sample": True} if options and options.get("temperature") != 0 else {}
    if arguments.repetition_penalty is not None:
        options["repetition_penalty"] = arguments.repetition_penalty
    if arguments.schema is not None:
        options["schema"] = _schema_in(arguments.schema)
    limit = arguments.max_new_tokens or DefaultLimit(arguments.default_tokens)
    return options | {"max_new_tokens": limit, "max_reasoning_tokens": arguments.max_reasoning_tokens}


def seed_sampling(arguments: argparse.Namespace) -> None:
    import torch

    if arguments.seed is not None:
        torch.manual_seed(arguments.seed % 2**64)


def _schema_in(given: str) -> Any:
    """It is checked now, so that a bad one is refused before a model loads."""
    from infllm_plus.text.grammars import json_rule

    try:
        schema = json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"--schema cannot be read: {error}. Give a JSON schema, or a file that holds one.") from None
    json_rule(schema)
    return schema


def _between(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := float(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
        return value

    return number
