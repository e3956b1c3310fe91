"""Text on its way to a terminal."""

import textwrap

from infllm_plus.files.escaping import printable

WIDTH = 100


def excerpt(text: str, characters: int, indent: str = "", around: int = 0) -> str:
    """At most `characters` of `text`, with single spaces, centred on its character `around` where they can be."""
    flat, centre = " ".join(text.split()), len(" ".join(text[:around].split()))
    first = max(0, min(centre - characters // 2, len(flat) - characters))
    shown = "[...] " * (first > 0) + flat[first : first + characters] + " [...]" * (first + characters < len(flat))
    return textwrap.fill(printable(shown), WIDTH, initial_indent=indent, subsequent_indent=indent)


def excerpt_lines(text: str, characters: int, indent: str = "", around: int = 0) -> str:
    """As `excerpt`, but with the lines and their indentation kept. A line is cut only if it is too long alone."""
    first = max(0, min(around - characters // 2, len(text) - characters))
    last = first + characters
    if first:
        first = text.find("\n", first - 1, around) + 1 or first
    if last < len(text):
        last = text.rfind("\n", around, last) + 1 or last
    before, after = "[...]\n" * bool(text[:first].strip()), "\n[...]" * bool(text[last:].strip())
    return textwrap.indent(printable(before + text[first:last].rstrip().lstrip("\n") + after), indent)
