"""Files, folders and standard input, read into one text that remembers where each part came from."""

import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from infllm_plus.errors import InputError, MissingDependencyError
from infllm_plus.files import folders, formats, limits
from infllm_plus.files.encodings import BinaryFileError
from infllm_plus.files.escaping import printable_name
from infllm_plus.files.source import STREAM_NAMES, Source, digest_of, heading, location

STANDARD_INPUT = "-"

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, encoding: str | None = None, *, raw: bool = False) -> str:
    """The text of one file; `-` is standard input. `raw` keeps the source of a page, notebook, mail, CSV or RTF."""
    return "".join(
        text for text, _ in formats.read_parts(read_bytes(path), _name(path), _shown(path), encoding, raw)[1]
    )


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
    files: dict[str, tuple[PathLike, bool]] = {}  # A file that is named twice, or also lies in a folder, is read once.
    for path, from_folder in (entry for top in paths for entry in _expand(top, include, exclude, ignore, skipped)):
        first, was_from_folder = files.get(key := location(path), (path, True))
        files[key] = first, from_folder and was_from_folder
    is_among_others = len(files) > 1 or follows_text
    texts: list[str] = []
    sources: list[Source] = []
    length, converted = 0, []
    for key, (path, from_folder) in files.items():
        name = _name(path)
        try:
            data = read_bytes(path)
            # An encoding that is named for several files is meant for those that are not UTF-8.
            kind, parts = formats.read_parts(data, name, _shown(path), encoding, raw, keeps_utf8=is_among_others)
        except (InputError, MissingDependencyError) as error:
            if not from_folder:
                raise
            why = "is a binary file" if isinstance(error, BinaryFileError) else f"cannot be read. {error}"
            skipped[why.removesuffix(".")].append(path)
            continue
        if not any(text.strip() for text, _ in parts):
            if not from_folder:
                raise InputError(f"{_shown(path)} is empty. Pass a file that holds text.")
            continue
        if from_folder and kind in ("html", "ipynb"):
            converted.append(path)
        title = heading(name, not (texts or follows_text)) if is_among_others else ""
        whole: dict[str, Any] = {"characters": sum(len(text) for text, _ in parts)}
        if not name.startswith(STREAM_NAMES) and os.path.isfile(path):
            whole |= {"path": key, "digest": digest_of(data)}
        for text, place in parts:
            sources.append(Source(length, name, **place, **whole))
            texts.append(title + text)
            length += len(texts[-1])
            title = ""
        limits.check_length(length, "The text of these files")
    notes = [f"Skipped {listed(some)}: {'each' if some[1:] else 'it'} {why}." for why, some in skipped.items()]
    if not texts:
        raise InputError(" ".join(["There is no text file to read. Pass a file, or a folder that holds some.", *notes]))
    if converted:  # In a folder of code, the markup may be what matters.
        notes.append(f"Read only the text of {listed(converted)}. Pass --raw to keep markup and scripts.")
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return "".join(texts), sources


def check_text(text: object, name: str, may_be_blank: bool = False) -> None:
    """Refuse what no model can read. `name` starts the message, as in "The question"."""
    if not isinstance(text, str):
        raise InputError(
            f"{name} must be a str, not {type(text).__name__}. For a file, use infllm_plus.files.read_text."
        )
    limits.check_length(len(text), name)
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


def listed(paths: Sequence[PathLike], most: int = 5) -> str:
    more = len(paths) - most
    return ", ".join(map(_shown, paths[:most])) + f" and {more:,} more" * (more > 0)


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
        elif (count := count + 1) > limits.MAX_FILES:
            raise InputError(
                f"{_shown(path)} holds more than the limit of {limits.MAX_FILES:,} files. "
                "Pass a subfolder, or --include."
            )
        else:
            yield file, True


def read_bytes(path: PathLike) -> bytes:
    if path == STANDARD_INPUT:
        return _read_within_limit(standard_input(), _shown(path))
    try:
        with open(path, "rb") as file:
            return _read_within_limit(file, _shown(path), known_size=os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise InputError(f"Cannot read {_shown(path)}: {error.strerror}. Check the path.") from None


def _read_within_limit(stream: BinaryIO, name: str, known_size: int = 0) -> bytes:
    most = limits.MAX_FILE_BYTES
    if known_size <= most and len(data := stream.read(most + 1)) <= most:
        return data
    raise InputError(f"{name} is larger than the limit of {most >> 20} MiB. Split it, or leave it out.")


def _name(path: PathLike) -> str:
    return "standard input" if path == STANDARD_INPUT else os.fsencode(path).decode(errors="replace")


def _shown(path: PathLike) -> str:
    return printable_name(_name(path))
