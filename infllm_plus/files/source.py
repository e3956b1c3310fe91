"""Where each stretch of a text came from."""

from dataclasses import dataclass
from typing import Any

from infllm_plus.files.escaping import printable_name

# Some of a file's text, and the fields of its Source, as in ("Revenue rose.", {"page": 3}).
Part = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Source:
    """The text from character `start` up to the next source came from the file `name`, or from that part of it.

    `has_lines` is false where the lines of the text are not those of the file, as after converting a web page.
    In a sheet, the first line of the text is row `row`, and each further line is the next row.
    """

    start: int
    name: str
    page: int | None = None
    has_lines: bool = True
    slide: int | None = None
    sheet: str | None = None
    row: int | None = None

    def body_start(self, text: str) -> int:
        """The character of `text` after the heading, if any, that `read_files` gave the file."""
        headings = (heading(self.name, is_first) for is_first in (True, False))
        return self.start + next((len(line) for line in headings if text.startswith(line, self.start)), 0)


def heading(name: str, is_first: bool) -> str:
    return ("" if is_first else "\n\n") + f"File: {printable_name(name)}\n\n"
