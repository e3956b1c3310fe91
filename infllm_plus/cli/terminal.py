"""Text on its way to a terminal."""

import re
import textwrap

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
WIDTH = 100


def printable(text: str) -> str:
    """Control characters from a document or a model are shown, not obeyed."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def excerpt(text: str, characters: int, indent: str = "", around: int = 0) -> str:
    """At most `characters` of `text`, with single spaces, centred on its character `around` where they can be."""
    flat, centre = " ".join(text.split()), len(" ".join(text[:around].split()))
    first = max(0, min(centre - characters // 2, len(flat) - characters))
    shown = "[...] " * (first > 0) + flat[first : first + characters] + " [...]" * (first + characters < len(flat))
    return textwrap.fill(printable(shown), WIDTH, initial_indent=indent, subsequent_indent=indent)
