"""Whole numbers on a command line."""

import argparse
import re
from collections.abc import Callable

MULTIPLIERS = {"k": 1024, "m": 1024**2}


class DefaultLimit(int):
    """A default `max_new_tokens`. Unlike a given one, a `generation_config` replaces it, and reasoning is extra."""


def at_least(least: int) -> Callable[[str], int]:
    """An argparse type for a count of `least` or more, which reads "32k" as 32,768."""

    def parse(text: str) -> int:
        match = re.fullmatch(r"(\d{1,18})([km]?)", text.strip().lower())
        if not match or (count := int(match[1]) * MULTIPLIERS.get(match[2], 1)) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more, such as 500 or 32k.")
        return count

    return parse
