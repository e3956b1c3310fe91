"""JSON and JSON Lines as people save them, with errors that name the file and the line."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from infllm_plus.errors import InputError

Row = dict[str, Any]


def open_text(path: Path) -> IO[str]:
    """Open UTF-8, -16 or -32, with or without a byte-order mark. Bytes that are not UTF-8 become lone surrogates."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="surrogateescape" if "8" in encoding else "replace")


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        return _parse(file.read(), path, first_line=1)


def read_rows(path: Path, drop_torn_end: bool = False) -> Iterator[tuple[str, Row]]:
    """Yield each row with its place, for messages. A `.json` file holds a list; any other holds a row a line."""
    for place, row in _list_items(path) if path.suffix == ".json" else _lines(path, drop_torn_end):
        if not isinstance(row, dict):
            raise InputError(f"{place}: a row must be a JSON object, not {type(row).__name__}. Fix or remove it.")
        yield place, row


def field(row: Row, place: str, names: Iterable[str], kind: Any = str) -> Any:
    """The value of the first of `names` that the row has."""
    for name in names:
        if name in row:
            if not isinstance(row[name], kind):
                raise InputError(f"{place}: `{name}` has the wrong type ({row[name]!r:.40}). Fix or remove the row.")
            return row[name]
    raise InputError(f"{place}: the row has no `{'` or `'.join(names)}`. Fix or remove it.")


def encode_row(row: Any, indent: int | None = None) -> bytes:
    return (json.dumps(row, ensure_ascii=False, indent=indent) + "\n").encode(errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(encode_row(value, indent=2))


def digest(value: Any) -> str:
    """A sha256 of the content, whatever the encoding, line ends and key order of the file it came from."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _list_items(path: Path) -> Iterator[tuple[str, Any]]:
    rows = read_json(path)
    if not isinstance(rows, list):
        raise InputError(f"{path} must hold a JSON list of rows. Download it again.")
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _lines(path: Path, drop_torn_end: bool) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            # Joined files keep a byte-order mark at each seam, and DOS editors end a file with Ctrl-Z.
            text = line.strip().strip("\ufeff\x1a")
            if not text:
                continue
            try:
                yield f"{path}, line {number}", _parse(text, path, number)
            except InputError:
                if line.endswith("\n") or not drop_torn_end:
                    raise


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        text.encode()
        return json.loads(text)
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise InputError(f"{path}, line {line}: not valid JSON ({cause}). Fix or remove the line.") from None
