"""Files, folders and standard input, read into one text that remembers where each part came from."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from infllm_plus.errors import InputError
from infllm_plus.files import pdf
from infllm_plus.files.encodings import BinaryFileError, decode, is_utf8

MAX_FILE_BYTES = 256 << 20
MAX_CHARACTERS = 64_000_000
MAX_FILES = 10_000
STANDARD_INPUT = "-"
SAVED_MANIFEST = "infllm-document.json"
SAVED_FILE = re.compile(r"infllm-[0-9a-f]{32}\.(safetensors|tmp)")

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
        heading = _heading(self.name, is_first=not self.start)
        return self.start + len(heading) * text.startswith(heading, self.start)


def read_text(path: PathLike, encoding: str | None = None) -> str:
    """The text of one file: plain text in any usual encoding, or a PDF. `-` is standard input."""
    return "".join(text for _, text in _read_pages(path, encoding))


def read_files(paths: PathLike | Iterable[PathLike], encoding: str | None = None) -> tuple[str, list[Source]]:
    """Several files and folders as one text. With more than one file, each is headed by its name."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [entry for path in paths for entry in _expand(path)]
    parts: list[str] = []
    sources: list[Source] = []
    length = 0
    for path, from_folder in files:
        try:
            pages = _read_pages(path, encoding, among_others=len(files) > 1)
        except (BinaryFileError, pdf.NoTextLayerError) as error:
            if not from_folder:
                raise
            reason = "it is a binary file" if isinstance(error, BinaryFileError) else "it has no text layer"
            warnings.warn(f"Skipped {path}: {reason}.", stacklevel=2)
            continue
        if not any(text.strip() for _, text in pages):
            if not from_folder:
                raise InputError(f"{_name(path)} is empty. Pass a file that holds text.")
            continue
        heading = _heading(_name(path), is_first=not parts) if len(files) > 1 else ""
        for page, text in pages:
            sources.append(Source(length, _name(path), page))
            parts.append(heading + text)
            length += len(parts[-1])
            heading = ""
        _check_length(length, "The text of these files")
    if not parts:
        raise InputError("There is no text file to read. Pass a file, or a folder that holds some.")
    return "".join(parts), sources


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


def is_saved_document(path: PathLike) -> bool:
    return os.path.isfile(Path(path, SAVED_MANIFEST))


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("Standard input is closed. Pipe text to it, or name a file.")
    return sys.stdin.buffer


def _heading(name: str, is_first: bool) -> str:
    return ("" if is_first else "\n\n") + f"File: {name}\n\n"


def _are_remains_of_a_save(names: list[str]) -> bool:
    return bool(names) and all(map(SAVED_FILE.fullmatch, names))


def _check_length(characters: int, name: str) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters. Split it into parts.")


def _expand(path: PathLike) -> Iterator[tuple[PathLike, bool]]:
    """Each file under `path` in order of name, hidden ones left out, and whether it was found in a folder."""
    if path == STANDARD_INPUT or not os.path.isdir(path):
        yield path, False
        return

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    count = 0
    for folder, subfolders, names in os.walk(path, onerror=refuse):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__pycache__")
        if folder == os.fspath(path) and _are_remains_of_a_save([*names, *subfolders]):
            raise InputError(
                f"{path} is an incomplete saved document: it has no {SAVED_MANIFEST}. "
                "Restore that from a copy, or read the document again."
            )
        if is_saved_document(folder):  # It holds a second copy of some text.
            warnings.warn(f"Skipped {folder}: it is a saved document.", stacklevel=2)
            continue
        for link in filter(os.path.islink, (Path(folder, name) for name in subfolders)):
            warnings.warn(f"Skipped {link}: it is a link to a folder. Name it too, to have it read.", stacklevel=2)
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if not os.path.isfile(file):
                warnings.warn(f"Skipped {file}: it is a broken link, or no readable file.", stacklevel=2)
            elif (count := count + 1) > MAX_FILES:
                raise InputError(f"{path} holds more than the limit of {MAX_FILES:,} files. Pass a subfolder.")
            else:
                yield file, True


def _read_pages(path: PathLike, encoding: str | None, among_others: bool = False) -> list[tuple[int | None, str]]:
    data, name = read_bytes(path), _name(path)
    if pdf.is_pdf(data):
        pages: list[tuple[int | None, str]] = []
        length = 0
        for page, text in enumerate(pdf.read_pages(data, name), start=1):
            pages.append((page, text + "\n\n"))
            _check_length(length := length + len(text), name)
        return pages
    if among_others and is_utf8(data):
        encoding = None  # it was named for the files that are not UTF-8, and would garble this one
    return [(None, decode(data, name, encoding))]


def read_bytes(path: PathLike) -> bytes:
    if path == STANDARD_INPUT:
        return _read_within_limit(standard_input(), _name(path))
    try:
        with open(path, "rb") as file:
            return _read_within_limit(file, _name(path), known_size=os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _read_within_limit(stream: BinaryIO, name: str, known_size: int = 0) -> bytes:
    if known_size <= MAX_FILE_BYTES and len(data := stream.read(MAX_FILE_BYTES + 1)) <= MAX_FILE_BYTES:
        return data
    raise InputError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Split it, or leave it out.")


def _name(path: PathLike) -> str:
    return "standard input" if path == STANDARD_INPUT else os.fsencode(path).decode(errors="replace")
