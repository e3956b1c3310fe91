"""The text of a PDF, page by page. What a viewer would show and we cannot read is warned of, with its pages."""

import io
import logging
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from infllm_plus.errors import InputError, MissingDependencyError, first_line

MAX_PAGES = 20_000
_INSTALL = 'pip install "pypdf[crypto]"'
_CAPTION_CHARACTERS = 200  # A scanned page often bears a line or two of real text, such as a stamp.
_HIDDEN_FLAGS = 0b100010  # An annotation's Hidden and NoView.
_LISTED_PAGES = 10
# Each fault of a page, and its remedy.
_BLANK = ("has no text", "If they are scans, run OCR on it.")
_PICTURE = ("has a picture and little text", "If they are scans, run OCR on it.")
_DAMAGED = ("is damaged, so that text may be missing,", "Export it again.")
_GARBLED = ("has a font that does not say which letters it draws", "If the text is garbled, run OCR on it.")


class NoTextLayerError(InputError):
    """The PDF is a scan or a figure."""


def is_pdf(data: bytes, name: str) -> bool:
    """Some web servers put blank lines, a byte order mark or headers in front, and viewers pass over those."""
    if name.lower().endswith(".pdf"):
        return b"%PDF-" in data[:1024]
    return re.match(rb"(\xef\xbb\xbf)?\s*%PDF-", data[:1024]) is not None


def read_pages(data: bytes, name: str) -> Iterator[str]:
    pages = _open(data[data.index(b"%PDF-") :], name)
    faulty, has_text = defaultdict(list), False
    for number, page in enumerate(pages, start=1):
        text, fault = _read_page(page)
        if fault:
            faulty[fault].append(f"page {number}")
        has_text |= bool(text.strip())
        yield text
    if not has_text and _DAMAGED in faulty:
        raise InputError(f"{name} could not be read as a PDF: {faulty[_DAMAGED][0]} is damaged. Export it again.")
    if not has_text:
        raise NoTextLayerError(f"{name} has no text layer; it may be a scan. Run OCR on it first.")
    for (cause, remedy), places in faulty.items():
        warnings.warn(
            f"{name} {cause} on {len(places)} of its {len(pages)} pages, the first being "
            f"{', '.join(places[:_LISTED_PAGES])}. {remedy}",
            stacklevel=2,
        )


def _open(data: bytes, name: str) -> list[Any]:
    try:
        import pypdf
    except ImportError:
        raise MissingDependencyError(f"{name} is a PDF, which needs pypdf: {_INSTALL}") from None

    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        root: Any = reader.root_object
        stated, count = _entry(root["/Pages"], "/Count"), len(reader.pages)
        has_more = _entry(_entry(root, "/Names"), "/EmbeddedFiles") or _entry(_entry(root, "/AcroForm"), "/XFA")
        pages = list(reader.pages) if count <= MAX_PAGES else []
    except pypdf.errors.FileNotDecryptedError:
        raise InputError(f"{name} is protected by a password. Save a copy without it, and pass that.") from None
    except pypdf.errors.DependencyError as error:  # Even a PDF that only forbids editing is encrypted.
        raise MissingDependencyError(f"{name} needs another package ({error}): {_INSTALL}") from None
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise InputError(
            f"{name} could not be read as a PDF ({first_line(error)!r}). Export it again, or as plain text."
        ) from error
    if count > MAX_PAGES:
        raise InputError(f"{name} has more than the limit of {MAX_PAGES:,} pages. Split it into parts.")
    if isinstance(stated, int) and stated > count:
        warnings.warn(
            f"{name} is damaged: only {count} of its {stated} pages are there. Export it again.", stacklevel=2
        )
    if has_more:
        warnings.warn(f"{name} holds attached files or an XFA form, which are not read. Export them.", stacklevel=2)
    return pages


def _read_page(page: Any) -> tuple[str, tuple[str, str] | None]:
    """The page's text, then its filled fields and comments; and its fault, if it has one."""
    parts, fonts, is_picture = [], [], False

    def note_font(text: str, _page_matrix: object, _text_matrix: object, font: object, _size: float) -> None:
        if text.strip():
            fonts.append(font)

    with _complaints() as complaints:
        with _going_on(complaints):
            _lend_resources(page)
            parts.append(page.extract_text(visitor_text=note_font))
            is_picture = len(parts[0]) < _CAPTION_CHARACTERS and len(page.images) > 0
        with _going_on(complaints):
            for annotation in _entry(page, "/Annots") or ():
                with _going_on(complaints):
                    parts.append(_annotation_text(page, annotation.get_object()))
    # A font's broken character map can yield NULs and lone surrogates, which no tokenizer takes.
    text = "\n".join(filter(None, parts)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = re.sub(r"\r\n?", "\n", text.replace("\0", "\ufffd"))
    faults = {
        _DAMAGED: bool(complaints),
        _BLANK: not text.strip(),
        _GARBLED: "\ufffd" in text or any(map(_names_no_letters, fonts)),
        _PICTURE: is_picture,
    }
    return text, next(filter(faults.get, faults), None)


def _lend_resources(page: Any) -> None:
    """A form without fonts of its own is drawn with the page's, and pypdf would take it for empty."""
    from pypdf.generic import NameObject

    resources = _entry(page, "/Resources")
    for name in (forms := _entry(resources, "/XObject")) or ():
        if _entry(form := _entry(forms, name), "/Subtype") == "/Form" and not _entry(form, "/Resources"):
            form[NameObject("/Resources")] = resources


def _annotation_text(page: Any, annotation: Any) -> str:
    kind = _entry(annotation, "/Subtype")
    if not kind or kind in ("/Link", "/Popup") or (_entry(annotation, "/F") or 0) & _HIDDEN_FLAGS:
        return ""
    if kind == "/Widget":
        state = (_entry(annotation, "/AS") or "").removeprefix("/")  # Of a tick box, such as Yes or Off.
        value = state or annotation.get_inherited("/V")
        values = [one.get_object() for one in value] if isinstance(value, list) else [value]
        if shown := ", ".join(one for one in values if isinstance(one, str)):
            return f"{annotation.get_inherited('/TU') or annotation.get_inherited('/T', 'Field')}: {shown}"
    elif comment := _entry(annotation, "/Contents") or _entry(annotation, "/RC"):
        return comment
    drawing = _entry(_entry(annotation, "/AP"), "/N")  # Stamps and watermarks have only this.
    return page.extract_xform_text(drawing) if _entry(drawing, "/Resources") else ""


def _names_no_letters(font: Any) -> bool:
    """Its codes are the numbers of glyphs, and it has no table from those to Unicode."""
    is_numbered = _entry(font, "/Subtype") == "/Type3" or _entry(font, "/Encoding") in ("/Identity-H", "/Identity-V")
    return is_numbered and not _entry(font, "/ToUnicode")


def _entry(dictionary: Any, key: str) -> Any:
    """Unlike `get`, this follows a reference. It gives None for a null, too."""
    value = dictionary[key] if isinstance(dictionary, dict) and key in dictionary else None  # noqa: SIM401
    return None if type(value).__name__ == "NullObject" else value


@contextmanager
def _complaints() -> Iterator[list[object]]:
    """pypdf skips much of what it cannot parse, and says so only in its log."""
    complaints: list[object] = []
    handler, thread = logging.Handler(logging.WARNING), threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread)
    handler.emit = complaints.append  # type: ignore[method-assign, assignment]
    logging.getLogger("pypdf").addHandler(handler)
    try:
        yield complaints
    finally:
        logging.getLogger("pypdf").removeHandler(handler)


@contextmanager
def _going_on(complaints: list[object]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged page can fail anywhere in the parser
        complaints.append(error)
