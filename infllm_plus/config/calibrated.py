"""Retrieval layers that hold for one model only, kept by its name."""

import os
import re
from collections.abc import Mapping
from typing import Any

# Pairs rather than a dict, so that a `Config` stays hashable.
LayersByModel = tuple[tuple[str, tuple[int, ...]], ...]

_NAME_AND_LAYERS = re.compile(r"""["']?([^\s:,{}"']+)["']?\s*:\s*(\[[^][]*\])""")


def as_pairs(value: Any) -> list[Any]:
    """Names with their layers, from a mapping, from pairs, or from text such as `{my-model: [3, 10]}`."""
    if isinstance(value, str) and not _NAME_AND_LAYERS.sub("", value).strip("{}, "):
        value = _NAME_AND_LAYERS.findall(value)
    pairs = list(value.items() if isinstance(value, Mapping) else value)
    if len({short_name(name).casefold() for name, _ in pairs}) < len(pairs):
        raise ValueError
    return pairs


def short_name(path: str) -> str:
    """The last part of a Hub id or of a folder's path."""
    return os.path.basename(os.path.abspath(path)) if path else ""


def layers_for(calibrated: LayersByModel | None, path: str) -> tuple[int, ...] | None:
    wanted = short_name(path).casefold()
    return next((layers for name, layers in calibrated or () if short_name(name).casefold() == wanted), None)
