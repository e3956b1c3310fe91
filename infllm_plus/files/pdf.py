"""The text of a PDF, page by page, through PDFium. What a viewer would show and we cannot read is warned of."""

import base64
import ctypes
import re
import threading
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from infllm_plus.errors import InputError
from infllm_plus.files import limits
from infllm_plus.files.archives import protected
from infllm_plus.files.characters import TICKS, as_typed

_PDFIUM = threading.Lock()  # PDFium serves one thread at a time.
_CAPTION_CHARACTERS = 200  # A scanned page often bears a line or two of real text, such as a stamp.
_HIDDEN_FLAGS = 0b100010  # An annotation's Hidden and NoView.
_LISTED_PAGES = 10
_STREAM = re.compile(rb">>\s*stream\r?\n")
# Each fault of a page, and its remedy.
_BLANK = ("has no text", "If they should have some, they are damaged or drawn as shapes: export it again.")
_PICTURE = ("has a picture and little or no text", "If they are scans, run OCR on it.")
_DAMAGED = ("is damaged, so that text is missing,", "Export it again.")
_BOXES = ("has boxes that are drawn as shapes, whose ticks are not read,", "If they matter, pass its source file.")
_GARBLED = ("has a font that does not say which letters it draws", "If the text is garbled, run OCR on it.")


def read_pages(data: bytes, name: str) -> list[str]:
    import pypdfium2

    from infllm_plus.files.pdf_layout import Layout

    data = data[data.index(b"%PDF-") :]
    is_damaged = _has_damaged_stream(data, name)
    texts, faulty, layout, length = [], defaultdict(list), Layout(name), 0
    with _PDFIUM:
        try:
            document = pypdfium2.PdfDocument(data)
        except pypdfium2.PdfiumError as error:
            raise protected(name) if re.search("(?i)password|security", str(error)) else error from None
        with closing(document):
            if len(document) > limits.MAX_PAGES:
                raise InputError(f"{name} has more than the limit of {limits.MAX_PAGES:,} pages. Split it into parts.")
            has_more = document.count_attachments() or document.get_formtype() > pypdfium2.raw.FORMTYPE_ACRO_FORM
            if document.get_formtype() == pypdfium2.raw.FORMTYPE_ACRO_FORM or b"/Widget" in data:
                _start_forms(document, pypdfium2)
            for number in range(len(document)):
                try:
                    text, fault = _read_page(document, number, layout, pypdfium2.raw)
                except pypdfium2.PdfiumError:
                    text, fault = "", _DAMAGED
                texts.append(text)
                limits.check_length(length := length + len(text), name)
                if fault:
                    faulty[fault].append(f"page {number + 1}")
    if not length and _PICTURE in faulty:
        raise InputError(f"{name} has no text layer; it may be a scan. Run OCR on it first.")
    if not length:
        raise InputError(f"{name} has no text layer: it is blank, damaged or drawn as shapes. Export it again.")
    for (cause, remedy), places in faulty.items():
        where = f"on {len(places)} of its {len(texts)} pages, the first being {', '.join(places[:_LISTED_PAGES])}"
        warnings.warn(f"{name} {cause} {where}. {remedy}", stacklevel=2)
    if is_damaged:
        warnings.warn(f"{name} is damaged, so that text may be missing. Export it again.", stacklevel=2)
    if has_more:
        warnings.warn(f"{name} holds attached files or an XFA form, which are not read. Export them.", stacklevel=2)
    return texts


def _has_damaged_stream(data: bytes, name: str) -> bool:
    """PDFium unpacks a stream of any size, and passes over a broken one in silence. So each is tried here first."""
    is_damaged, total, view = False, 0, memoryview(data)
    for stream in () if b"/Encrypt" in data else _STREAM.finditer(data):
        entries = data[max(stream.start() - 1000, 0) : stream.start()].rpartition(b" obj")[2]
        if re.search(rb"/Subtype\s*/Image|/EmbeddedFile|/ASCIIHex|/LZW", entries):
            continue
        end = data.find(b"endstream", stream.end())
        content: Any = view[stream.end() : end if end >= 0 else len(data)]
        try:
            if b"/ASCII85" in entries:
                content = base64.a85decode(bytes(content).strip().removeprefix(b"<~").removesuffix(b"~>"))
            for _ in range(entries.count(b"/FlateDecode")):
                content = zlib.decompressobj().decompress(content, limits.MAX_MARKUP_BYTES + 1)
        except (zlib.error, ValueError):
            is_damaged |= len(content) > 2
        # A long PDF rightly holds more than one limit's worth in all, though none holds 32 times as much.
        limits.check_markup(max(len(content), (total := total + len(content)) // 32), f"A part of {name}")
    return is_damaged


def _start_forms(document: Any, pypdfium2: Any) -> None:
    """pypdfium2's own call skips a file whose fields are listed only on its pages."""
    document.get_formtype = lambda: pypdfium2.raw.FORMTYPE_ACRO_FORM
    document.init_forms()


def _read_page(document: Any, number: int, layout: Any, raw: Any) -> tuple[str, tuple[str, str] | None]:
    """The page's text, then its filled fields and comments; and its fault, if it has one."""
    with closing(document[number]) as page:
        kinds = (raw.FPDFAnnot_GetSubtype(annotation) for annotation in _annotations(page, raw))
        has_stamp = {raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_WATERMARK} & set(kinds)
        body, is_garbled = _body(page, layout, raw)
        notes = [_note(annotation, document.formenv, layout, raw) for annotation in _annotations(page, raw)]
        is_picture = len(body) < _CAPTION_CHARACTERS and _pictured_share(page, raw) > (0.5 if body else 0)
        has_drawn_boxes = layout.has_drawn_boxes and not any(notes)
        if has_stamp:  # A stamp has only a drawing, which this makes part of the page when that is next loaded.
            raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
    if has_stamp:
        with closing(document[number]) as page:
            body, _ = _body(page, layout, raw)
    text = as_typed("\n".join([body, *(note for note in notes if note not in body)]))
    text = re.sub(r"[\x01-\x08\x0b\x0e-\x1f]", "\ufffd", re.sub(r"\r\n?", "\n", text)).strip()
    faults = {_PICTURE: is_picture, _BLANK: not text, _GARBLED: is_garbled, _BOXES: has_drawn_boxes}
    return text, next(filter(faults.get, faults), None)


def _body(page: Any, layout: Any, raw: Any) -> tuple[str, bool]:
    """The text, and whether over a quarter of a sample of its glyphs stand for no known letter."""
    with closing(page.get_textpage()) as characters:
        sample = range(0, count := characters.count_chars(), count // 16 + 1)
        unknown = sum(raw.FPDFText_HasUnicodeMapError(characters, at) == 1 for at in sample)
        return layout.text_of(page, characters), unknown > len(sample) / 4


def _pictured_share(page: Any, raw: Any) -> float:
    sides = (picture.get_bounds() for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in sides)
    return area / max(page.get_width() * page.get_height(), 1)


def _annotations(page: Any, raw: Any) -> Iterator[Any]:
    """Those that a viewer shows."""
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        if annotation := raw.FPDFPage_GetAnnot(page, at):
            if not raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN_FLAGS:
                yield annotation
            raw.FPDFPage_CloseAnnot(annotation)


def _note(annotation: Any, form: Any, layout: Any, raw: Any) -> str:
    """A comment's text, or a filled field as `Label: value`."""
    from infllm_plus.files.pdf_pieces import Piece

    if (kind := raw.FPDFAnnot_GetSubtype(annotation)) in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
        return ""
    if kind != raw.FPDF_ANNOT_WIDGET or not form:
        return _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    field, box = (form, annotation), raw.FS_RECTF()
    options = range(raw.FPDFAnnot_GetOptionCount(*field))
    chosen = [
        _string(raw.FPDFAnnot_GetOptionLabel, *field, at)
        for at in options
        if raw.FPDFAnnot_IsOptionSelected(*field, at)
    ]
    value = ", ".join(chosen) or _string(raw.FPDFAnnot_GetFormFieldValue, *field)
    is_tick = raw.FPDFAnnot_GetFormFieldType(*field) in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
    if is_tick:
        value = TICKS[(_string(raw.FPDFAnnot_GetStringValue, annotation, b"AS") or value) not in ("", "Off")]
    raw.FPDFAnnot_GetRect(annotation, box)
    # A field's own name is often one that a program made up, such as Text7.
    printed = layout.label_of(Piece("", box.left, box.bottom, box.right, box.top), is_tick)
    printed = printed or (
        _string(raw.FPDFAnnot_GetFormFieldExportValue, *field) if raw.FPDFAnnot_GetFormControlCount(*field) > 1 else ""
    )
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, *field) or _string(raw.FPDFAnnot_GetFormFieldName, *field)
    label = f"{printed} ({name})" if printed and name and printed.lower() != name.lower() else printed or name
    return f"{label or 'Field'}: {value}" if value else ""


def _string(getter: Any, *arguments: Any) -> str:
    """PDFium's getters give the size of a UTF-16 string when they get no buffer, and fill one when they do."""
    buffer = (ctypes.c_ushort * (getter(*arguments, None, 0) // 2))()
    getter(*arguments, buffer, ctypes.sizeof(buffer))
    return bytes(buffer)[:-2].decode("utf-16-le", "replace")
