"""Tables that read well in a terminal and paste into Markdown."""

import re
from collections.abc import Sequence

from infllm_plus.files.escaping import printable_name

# What would end a cell, or start a tag, a link, a formula or emphasis. An underscore within a word does nothing.
_MARKUP = re.compile(r"[\\|<&`*$~]|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])")


def markdown_text(text: str) -> str:
    return printable_name(_MARKUP.sub(r"\\\g<0>", text))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Every cell is plain text."""
    header, *rows = [[markdown_text(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
