"""Amounts of memory, as people write them and read them."""

import fractions
import math
import re
from collections.abc import Callable
from typing import Any

_SIZE = re.compile(r"([\d_.]+(?:e\+?\d+)?)\s*(?:([kmgt])(ib|i|b)?|b)?")
_FEWEST_BYTES = 1000  # A smaller amount, such as `24`, has surely lost its unit.
_MOST_DECIMALS = 4  # Beyond these, whole bytes are easier to compare.


def as_bytes(value: Any) -> int:
    """`24GB` is 24 * 1000**3 bytes, while `24GiB`, `24Gi` and `24G` are 24 * 1024**3."""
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
    return _rounded(count, 1)[1]


def show_apart(first: int, second: int) -> tuple[str, str]:
    """Two amounts for one message, with enough digits to tell them apart: "8.04 GiB" and "8.00 GiB", not 8.0 twice."""
    for decimals in range(1, _MOST_DECIMALS + 1):
        (one, one_shown), (other, other_shown) = _rounded(first, decimals), _rounded(second, decimals)
        if one != other or first == second:
            return one_shown, other_shown
    return f"{first:,} B", f"{second:,} B"


def show_at_least(count: int) -> str:
    """`count` bytes rounded up, so that a user who copies the figure into a budget has enough."""
    return _rounded(count, 1, math.ceil)[1]


def _rounded(
    count: int, decimals: int, to_whole: Callable[[fractions.Fraction], int] = round
) -> tuple[fractions.Fraction, str]:
    """The bytes that the text stands for, and the text. Two texts may differ and yet be equal: 1024.0 MiB, 1.0 GiB."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            last_digit = fractions.Fraction(1024**power, 10**decimals)
            digits = to_whole(count / last_digit)
            return digits * last_digit, f"{digits / 10**decimals:.{decimals}f} {unit}"
    return fractions.Fraction(count), f"{count} B"
