"""Which format a file has, and which reader makes text of it. A reader's library is imported only when it is needed."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from infllm_plus.errors import InputError, MissingDependencyError, first_line
from infllm_plus.files import limits
from infllm_plus.files.archives import protected
from infllm_plus.files.encodings import decode
from infllm_plus.files.source import Part

INSTALL = {"pdf": "pip install pypdfium2", "markup": "pip install firecrawl-anydoc lxml selectolax python-oxmsg"}
# These are text files too, whose source `raw` keeps.
MARKUP = ("html", "mhtml", "ipynb", "rtf", "eml", "mbox", "csv")
_OFFICE = ("docx", "pptx", "xlsx", "odt", "odp", "ods", "rtf")
_SUFFIXES = {f".{kind}": kind for kind in (*MARKUP, *_OFFICE, "epub", "msg") if kind != "rtf"}
_SUFFIXES |= {".htm": "html", ".xhtml": "html", ".mht": "mhtml", ".tsv": "csv"}
# An archive's format is told by a part that it holds, or by its first part, `mimetype`.
_MAIN_PARTS = {"word/document.xml": "docx", "ppt/presentation.xml": "pptx", "xl/workbook.xml": "xlsx"}
_MIME_TYPES = {b"opendocument.text": "odt", b"opendocument.pres": "odp", b"opendocument.spre": "ods", b"epub+": "epub"}
# For a pipe, and for a file saved under another ending.
_OPENINGS = {
    "html": re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*(<!doctype html|<html[\s>])", re.IGNORECASE),
    "ipynb": re.compile(r'\s*\{\s*("cells"\s*:\s*\[\s*\{\s*"(attachments|cell_type)"|"nbformat"\s*:)'),
    "eml": re.compile(r"([\w-]+:.*\n([ \t].*\n)*)*MIME-Version: ", re.IGNORECASE),
}
_OLD_OFFICE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_ENCODED_DATA = re.compile(r"(;base64,|Content-Transfer-Encoding: base64\n(.+\n){0,9}\n)[A-Za-z0-9+/\n]{1000}")
_NESTED_MAILS = 8


def read_parts(
    data: bytes, file: str, name: str, encoding: str | None = None, raw: bool = False, keeps_utf8: bool = False
) -> tuple[str | None, list[Part]]:
    """The format of the file called `file`, or None for plain text, and its text. `name` is for messages."""
    kind, text = _kind_of(data, file, name), ""
    kind = None if raw and kind in MARKUP else kind
    if kind in (None, "html", "ipynb", "csv"):
        text = decode(data, name, encoding, keeps_utf8)
        by_opening = (found for found, pattern in _OPENINGS.items() if pattern.match(text, endpos=16384))
        kind = None if raw or not text.strip() else kind or next(by_opening, None)
    if kind is None:
        limits.check_length(len(text), name)
        if not raw and _ENCODED_DATA.search(text):
            warnings.warn(f"{name} holds base64 data, such as a picture, which the model reads as text.", stacklevel=2)
        return None, [(text, {})]
    parts, length = [], 0
    try:
        for part, place in _convert(data, text, kind, name):
            # A font or an escape can yield halves of characters, which no tokenizer takes.
            part = part.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\0", "\ufffd")
            parts.append((part, {"has_lines": kind in ("pdf", "csv")} | place))
            limits.check_length(length := length + len(part), name)
    except ImportError:
        extra = "pdf" if kind == "pdf" else "markup"
        problem = f"Reading {name} as its text needs the {extra} extra: {INSTALL[extra]}"
        if kind not in MARKUP:
            raise MissingDependencyError(problem) from None
        warnings.warn(f"{problem}. Its source is read instead, as with --raw.", stacklevel=2)
        return read_parts(data, file, name, encoding, True, keeps_utf8)
    except (InputError, Warning):
        raise
    except Exception as error:  # A damaged file can fail anywhere in a parser.
        remedy = "or pass --raw to read its source" if kind in MARKUP else "or export it as plain text"
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else first_line(error)[:200]
        raise InputError(f"{name} could not be read as {kind.upper()} ({cause!r}). Save it again, {remedy}.") from error
    if not any(part.strip() for part, _ in parts):
        remedy = "Export its text, or pass --raw" if kind in MARKUP else "If they are scans, run OCR on them"
        raise InputError(f"{name} holds no text, only pictures or scripts. {remedy}.")
    return kind, parts


def _kind_of(data: bytes, file: str, name: str) -> str | None:
    """What the first bytes say comes before what the name says."""
    suffix = Path(file).suffix.lower()
    # Some web servers put blank lines, a byte order mark or headers in front, and viewers pass over those.
    if opening := re.match(rb"(\xef\xbb\xbf)?\s*(%PDF-|\{\\rtf)", data[:1024]):
        return "pdf" if opening[2] == b"%PDF-" else "rtf"
    if suffix == ".pdf" and b"%PDF-" in data[:1024]:
        return "pdf"
    if data.startswith(_OLD_OFFICE):
        if "__substg1.0_".encode("utf-16-le") in data and (suffix == ".msg" or not suffix):
            return "msg"
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise protected(name)
        if suffix in (".doc", ".xls", ".ppt", ".docx", ".xlsx", ".pptx"):
            raise InputError(f"{name} is in the binary format of Office 97. Save it as {suffix[:4]}x, or as PDF.")
    if data.startswith(b"PK\3\4"):
        with suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:  # The reader names any damage.
            kinds = [_MAIN_PARTS[part] for part in archive.namelist() if part in _MAIN_PARTS]
            if kinds := kinds + [kind for mark, kind in _MIME_TYPES.items() if mark in data[30:100]]:
                return kinds[0]
    return None if suffix == ".msg" or not data else _SUFFIXES.get(suffix)


def _convert(data: bytes, text: str, kind: str, name: str) -> Iterator[Part]:
    from infllm_plus.files import mail, office, pdf, tables, web

    if kind == "pdf":
        yield from ((page + "\n\n", {"page": number}) for number, page in enumerate(pdf.read_pages(data, name), 1))
    elif kind in _OFFICE:
        yield from office.read_parts(data, kind, name)
    elif kind == "epub":
        yield web.book_text(data, name), {}
    elif reader := {"html": web.page_text, "ipynb": web.notebook_text, "csv": tables.delimited_text}.get(kind):
        yield reader(text, name), {}
    else:
        texts, length = [], 0
        for piece in filter(str.strip, mail.read_texts(data, kind, name, _attached_text)):
            texts.append(piece.strip("\n"))
            limits.check_length(length := length + len(piece), name)
        yield "\n\n".join(texts) + "\n", {}


def _attached_text(data: bytes, file: str, name: str) -> str:
    if name.count(", attached to ") > _NESTED_MAILS:
        raise InputError(f"{name} lies deeper than the limit of {_NESTED_MAILS} mails. Save it as a file of its own.")
    return "".join(text for text, _ in read_parts(data, file, name)[1])
