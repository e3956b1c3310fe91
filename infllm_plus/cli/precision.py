"""The commands that answer questions compute in 8 bits on a CPU, unless the user or a saved document says otherwise."""

import argparse
from dataclasses import replace
from typing import Any

from infllm_plus.cli.printing import print_note
from infllm_plus.config import Config, parse_overrides


def with_default_precision(config: Config, arguments: argparse.Namespace) -> Config:
    """It imports torch, so call it after the checks that need none."""
    from infllm_plus.loading.quantization import can_use_int8

    if config.dtype or config.quantization or _sets_quantization(arguments) or not can_use_int8(config):
        return config
    print_note("Computing in 8 bits, which is faster on a CPU. For full precision, add --set dtype=float32.")
    return replace(config, quantization="8bit")


def with_saved_precision(config: Config, arguments: argparse.Namespace, saved: dict[str, Any]) -> Config:
    """`saved` holds the settings of a saved document. They fill what a --config leaves open."""
    quantization = config.quantization or (None if _sets_quantization(arguments) else saved.get("quantization"))
    return replace(config, dtype=config.dtype or saved["dtype"], quantization=quantization)


def _sets_quantization(arguments: argparse.Namespace) -> bool:
    return "quantization" in parse_overrides(arguments.set)  # Even to null.
