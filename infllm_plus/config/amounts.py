"""Amounts of memory, as people write them and read them."""

import re
from typing import Any, NewType

Bytes = NewType("Bytes", int)
Fraction = NewType("Fraction", float)

_SIZE = re.compile(r"([\d_.]+(?:e\+?\d+)?)\s*(?:([kmgt])(ib|i|b)?|b)?")
_FEWEST_BYTES = 1000  # `24` has surely lost its unit.


def as_bytes(value: Any) -> int:
    """GB counts in thousands; GiB, Gi and G count in 1,024s."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None:
        raise ValueError(value)
    number, prefix, suffix = match.groups()
    count = round(float(number) * (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0))
    if count < _FEWEST_BYTES:
        raise ValueError(value)
    return count


def as_fraction(value: Any) -> float:
    text = str(value).strip()
    fraction = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 < fraction <= 1:
        raise ValueError(value)
    return fraction


def show_bytes(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} B"
