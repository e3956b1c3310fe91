"""Where each stretch of a text came from, and whether that file is still as it was."""

import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from infllm_plus.files import limits
from infllm_plus.files.escaping import printable_name

STREAM_NAMES = ("standard input", "/dev/stdin", "/dev/fd/", "/proc/self/fd/")  # How the names of pipes start.

# Some of a file's text, and the fields of its Source, as in ("Revenue rose.", {"page": 3}).
Part = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Source:
    """The text from character `start` up to the next source came from the file `name`, or from that part of it.

    `has_lines` is false where the lines of the text are not those of the file, as after converting a web page.
    In a sheet, the first line of the text is row `row`, and each further line is the next row.
    The last three fields describe the whole file as it was read: where it lay, its bytes, and the length of its text.
    """

    start: int
    name: str
    page: int | None = None
    has_lines: bool = True
    slide: int | None = None
    sheet: str | None = None
    row: int | None = None
    path: str | None = field(default=None, compare=False, repr=False)
    digest: str | None = field(default=None, compare=False, repr=False)
    characters: int | None = field(default=None, compare=False, repr=False)

    def is_stale(self) -> bool:
        """Whether the file has changed or gone since it was read. Of a pipe, that is not known."""
        if self.path is None or self.digest is None:
            return False
        try:  # The name finds a file that has moved together with the working directory.
            status = os.stat(path := self.path if os.path.exists(self.path) else os.path.abspath(self.name))
            is_readable = os.path.isfile(path) and 0 < status.st_size <= limits.MAX_FILE_BYTES
            return (
                not is_readable
                or _digest_at(path, status.st_size, status.st_ctime_ns, status.st_mtime_ns) != self.digest
            )
        except (OSError, ValueError):
            return True

    def body_start(self, text: str) -> int:
        """The character of `text` after the heading, if any, that `read_files` gave the file."""
        headings = (heading(self.name, is_first) for is_first in (True, False))
        return self.start + next((len(line) for line in headings if text.startswith(line, self.start)), 0)


def heading(name: str, is_first: bool) -> str:
    return ("" if is_first else "\n\n") + f"File: {printable_name(name)}\n\n"


def location(path: str | os.PathLike[str]) -> str:
    """The same from any working directory. A link to a file counts as lying where the link does."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def digest_of(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@lru_cache(maxsize=1024)
def _digest_at(path: str, *size_and_times: int) -> str:
    return digest_of(Path(path).read_bytes())
