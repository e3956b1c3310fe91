"""Files, folders and standard input, read into one text that remembers where each part came from."""

import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from infllm_plus.errors import InputError, MissingDependencyError
from infllm_plus.files import folders, markup, pdf
from infllm_plus.files.encodings import BinaryFileError, decode, is_utf8
from infllm_plus.files.escaping import printable_name

MAX_FILE_BYTES = 256 << 20
MAX_CHARACTERS = 64_000_000
MAX_FILES = 10_000
STANDARD_INPUT = "-"
_LISTED_FILES = 5
_ENCODED_DATA = re.compile(r"(;base64,|Content-Transfer-Encoding: base64\n(.+\n){0,9}\n)[A-Za-z0-9+/\n]{1000}")
_SKIP_REASONS: dict[type, str] = {BinaryFileError: "is a binary file", pdf.NoTextLayerError: "has no text layer"}

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """The text from character `start` up to the next source came from the file `name`, or from that page of it.

    `has_lines` is false where the lines of the text are not those of the file, as after converting a web page.
    """

    start: int
    name: str
    page: int | None = None
    has_lines: bool = True

    def body_start(self, text: str) -> int:
        """The character of `text` after the heading, if any, that `read_files` gave the file."""
        headings = (_heading(self.name, is_first) for is_first in (True, False))
        return self.start + next((len(heading) for heading in headings if text.startswith(heading, self.start)), 0)


def read_text(path: PathLike, encoding: str | None = None, *, raw: bool = False) -> str:
    """The text of one file; `-` is standard input. `raw` keeps the source of a web page, a notebook or RTF."""
    return "".join(text for text, _ in _read_parts(path, encoding, raw))


def read_files(
    paths: PathLike | Iterable[PathLike],
    encoding: str | None = None,
    *,
    raw: bool = False,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    ignore: bool = True,
    follows_text: bool = False,
) -> tuple[str, list[Source]]:
    """Several files and folders as one text. With more than one file, each is headed by its name.

    `include` and `exclude` are patterns as in .gitignore, and `ignore=False` disregards that file. The three choose
    among a folder's files; a file that is named is always read. Warnings say what was skipped.
    `follows_text` is for `Document.extend`: the first file is then set off and headed like any later one.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    include, exclude = ([patterns] if isinstance(patterns, str) else patterns for patterns in (include, exclude))
    skipped: dict[str, list[PathLike]] = defaultdict(list)
    files = [entry for path in paths for entry in _expand(path, include, exclude, ignore, skipped)]
    texts: list[str] = []
    sources: list[Source] = []
    length, converted = 0, []
    for path, from_folder in files:
        try:
            parts = _read_parts(path, encoding, raw, among_others=len(files) > 1 or follows_text)
        except (InputError, MissingDependencyError) as error:
            if not from_folder:
                raise
            skipped[_SKIP_REASONS.get(type(error), f"cannot be read. {error}".removesuffix("."))].append(path)
            continue
        if not any(text.strip() for text, _ in parts):
            if not from_folder:
                raise InputError(f"{_shown(path)} is empty. Pass a file that holds text.")
            continue
        if from_folder and not parts[0][1].has_lines and markup.kind_of(_name(path)) not in markup.ARCHIVES:
            converted.append(path)
        heading = _heading(_name(path), not (texts or follows_text)) if len(files) > 1 or follows_text else ""
        for text, source in parts:
            sources.append(replace(source, start=length))
            texts.append(heading + text)
            length += len(texts[-1])
            heading = ""
        _check_length(length, "The text of these files")
    notes = [f"Skipped {_listed(some)}: {'each' if some[1:] else 'it'} {why}." for why, some in skipped.items()]
    if not texts:
        raise InputError(" ".join(["There is no text file to read. Pass a file, or a folder that holds some.", *notes]))
    if converted:  # In a folder of code, the markup may be what matters.
        notes.append(f"Read only the text of {_listed(converted)}. Pass --raw to keep markup and scripts.")
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return "".join(texts), sources


def check_text(text: object, name: str, may_be_blank: bool = False) -> None:
    """Refuse what no model can read. `name` starts the message, as in "The question"."""
    if not isinstance(text, str):
        raise InputError(
            f"{name} must be a str, not {type(text).__name__}. For a file, use infllm_plus.files.read_text."
        )
    _check_length(len(text), name)
    if not (may_be_blank or text.strip()):
        raise InputError(f"{name} is empty. Give some text.")
    if re.search(r"[\0\ud800-\udfff]", text):
        raise InputError(f"{name} holds binary data or wrongly decoded bytes. Decode it with its true encoding.")


def check_question(question: object, answer_prefix: object) -> None:
    """A prefix, unlike a question, may be blank."""
    check_text(question, "The question")
    check_text(answer_prefix, "The answer prefix", may_be_blank=True)


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("Standard input is closed. Pipe text to it, or name a file.")
    return sys.stdin.buffer


def _heading(name: str, is_first: bool) -> str:
    return ("" if is_first else "\n\n") + f"File: {printable_name(name)}\n\n"


def _listed(paths: Sequence[PathLike]) -> str:
    more = len(paths) - _LISTED_FILES
    return ", ".join(map(_shown, paths[:_LISTED_FILES])) + f" and {more:,} more" * (more > 0)


def _check_length(characters: int, name: str) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters. Split it into parts.")


def _expand(
    path: PathLike, include: Sequence[str], exclude: Sequence[str], ignore: bool, skipped: dict[str, list[PathLike]]
) -> Iterator[tuple[PathLike, bool]]:
    """Each file to read, and whether it was found in a folder. The others are added to `skipped`, by reason."""
    if path == STANDARD_INPUT or not os.path.isdir(path):
        yield path, False
        return
    count = 0
    for file, why_not in folders.walk(Path(path), include, exclude, ignore):
        if why_not:
            skipped[why_not].append(file)
        elif (count := count + 1) > MAX_FILES:
            raise InputError(
                f"{_shown(path)} holds more than the limit of {MAX_FILES:,} files. Pass a subfolder, or --include."
            )
        else:
            yield file, True


def _read_parts(
    path: PathLike, encoding: str | None, raw: bool, among_others: bool = False
) -> list[tuple[str, Source]]:
    """The text of a file, or of each of its pages. Every source starts at 0."""
    data, name, shown = read_bytes(path), _name(path), _shown(path)
    if pdf.is_pdf(data, name):
        pages, length = [], 0
        for page, text in enumerate(pdf.read_pages(data, shown), start=1):
            pages.append((text + "\n\n", Source(0, name, page)))
            _check_length(length := length + len(text), shown)
        return pages
    kind, text = markup.kind_of(name), ""
    if kind not in markup.ARCHIVES:
        if not is_utf8(data):
            encoding = encoding or (markup.declared_encoding(data) if kind == "html" else None)
        elif among_others:  # The encoding was named for the files that are not UTF-8, and would garble one that is.
            encoding = None
        text = decode(data, shown, encoding)
        kind = None if raw or not text.strip() else markup.kind_of(name, text)
    if kind:
        try:
            if not (converted := markup.to_text(text.encode() or data, kind, shown)).strip():
                raise InputError(f"{shown} holds no text, only pictures or scripts. Export its text, or pass --raw.")
            return [(converted, Source(0, name, has_lines=False))]
        except MissingDependencyError as error:
            if kind in markup.ARCHIVES:
                raise
            warnings.warn(f"{error}. Its source is read instead, as with --raw.", stacklevel=3)
    elif not raw and _ENCODED_DATA.search(text):
        warnings.warn(f"{shown} holds base64 data, such as a picture, which the model reads as text.", stacklevel=3)
    return [(text, Source(0, name))]


def read_bytes(path: PathLike) -> bytes:
    if path == STANDARD_INPUT:
        return _read_within_limit(standard_input(), _shown(path))
    try:
        with open(path, "rb") as file:
            return _read_within_limit(file, _shown(path), known_size=os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise InputError(f"Cannot read {_shown(path)}: {error.strerror}. Check the path.") from None


def _read_within_limit(stream: BinaryIO, name: str, known_size: int = 0) -> bytes:
    if known_size <= MAX_FILE_BYTES and len(data := stream.read(MAX_FILE_BYTES + 1)) <= MAX_FILE_BYTES:
        return data
    raise InputError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Split it, or leave it out.")


def _name(path: PathLike) -> str:
    return "standard input" if path == STANDARD_INPUT else os.fsencode(path).decode(errors="replace")


def _shown(path: PathLike) -> str:
    return printable_name(_name(path))
