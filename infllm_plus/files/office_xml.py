"""Rewrites as plain text what anydoc would drop or misread in an Office or OpenDocument archive."""

import io
import re
import warnings
import zipfile
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from infllm_plus.files.archives import Archive, attribute, parse_xml, protected
from infllm_plus.files.characters import LEVEL, LOWERED, RAISED, SYMBOL_FONT, TICKS, as_typed
from infllm_plus.files.excel_dates import BUILT_IN_FORMATS, date_parts, shown_date

START = "\ufdd3"  # Marks the start of a slide, and a sheet's first cell, neither of which anydoc reports.
SKIPPED = "\ufdd5"  # The text of a list's item that only takes up a number.
_SHIFTS = {"superscript": RAISED, "subscript": LOWERED}
_DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
_ODF_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"


@dataclass
class Prepared:
    data: bytes
    first_sheet: str = ""
    asides: list[str] = field(default_factory=list)  # Page headers, footers and comments.


def prepare(data: bytes, name: str) -> Prepared:
    from lxml import etree

    archive = Archive(data, name)
    paths = [path for path in archive.zip.namelist() if re.search(r"(?i)(\.xml|\.rels|^mimetype)$", path)]
    parts = dict(zip(paths, archive.read(paths), strict=True))
    if b"encryption-data" in parts.get("META-INF/manifest.xml", b""):
        raise protected(name)
    links = parts.get("xl/_rels/workbook.xml.rels", b"") + parts.get("ppt/_rels/presentation.xml.rels", b"")
    if lost := {link.decode() for link in re.findall(rb"(?:worksheets|slides)/(\w+\.xml)", links)} - {
        path.rpartition("/")[2] for path in parts
    }:
        raise ValueError(f"its part {min(lost)} is missing")  # anydoc would pass over that sheet or slide.
    wanted = r"(word|ppt|xl)/.*\.xml|content\.xml|styles\.xml"
    trees = {path: parse_xml(part) for path, part in parts.items() if re.fullmatch(wanted, path) and part.strip()}
    nothing, asides = etree.Element("nothing"), []
    styles, book = (trees.get(path, nothing) for path in ("word/styles.xml", "xl/workbook.xml"))
    for path, root in trees.items():
        if path.startswith("word/"):
            _word(root, styles)
        elif path.startswith("ppt/"):
            _slide(root)
        elif path.startswith("xl/"):
            _sheet(root, book, trees.get("xl/styles.xml", nothing), name)
        else:
            _open_document(root, trees.get("styles.xml", nothing))
        asides += _asides(root, path)
    with zipfile.ZipFile(output := io.BytesIO(), "w") as packed:
        for path, part in parts.items():
            packed.writestr(path, etree.tostring(trees[path], encoding="utf-8") if path in trees else part)
    first = next(trees.get("content.xml", book).iter("{*}sheet", "{*}table"), None)
    return Prepared(output.getvalue(), attribute(first, "name"), list(dict.fromkeys(asides)))


def _asides(root: Any, path: str) -> list[str]:
    labels = {"hdr": "Page header", "header": "Page header", "ftr": "Page footer", "footer": "Page footer"}
    labels |= {"comment": "Comment", "cm": "Comment"}
    found = []
    for element in root.iter(*(f"{{*}}{tag}" for tag in labels)):
        # In Office's files, other elements hold text too, such as a field's instruction.
        tags = () if path.endswith(("content.xml", "styles.xml")) else ("{*}t", "{*}text")
        lines = [line for line in element.iter("{*}p") if next(line.iterancestors("{*}p"), None) is None] or [element]
        text = " ".join("".join(line.itertext(*tags, with_tail=not tags)) for line in lines)
        if text := " ".join(as_typed(text).split()):
            cell = attribute(element, "ref")
            found.append(f"{labels[element.tag.rpartition('}')[2]]}{f' on {cell}' if cell else ''}: {text}")
    return found


def _word(root: Any, styles: Any) -> None:
    by_id = {attribute(style, "styleId"): style for style in styles.iter("{*}style")}

    def setting(element: Any, style: str, path: str) -> Any:
        """The element's own property, or else that of its style or of the styles which that is based on."""
        for _ in range(10):
            if element is None or (found := element.find(path)) is not None:
                return None if element is None else found
            element, style = by_id.get(attribute(element.find(style), "val")), "{*}basedOn"
        return None

    w = root.tag[: root.tag.find("}") + 1]
    for gone in [*root.iterfind(".//{*}tr/{*}trPr/{*}del/../.."), *root.iter("{*}moveFrom")]:
        gone.getparent().remove(gone)
    for numbering in root.iterfind(".//{*}p/{*}pPr/{*}pStyle/.."):  # anydoc ignores the level that a style gives.
        inherited = setting(numbering.getparent(), "{*}pPr/{*}pStyle", "{*}pPr/{*}numPr")
        if numbering.find("{*}numPr") is None and inherited is not None and len(inherited) > 1:
            numbering.append(deepcopy(inherited))
    last: dict[str, int] = {}
    for numbering in root.findall(".//{*}p/{*}pPr/{*}numPr"):  # After 2 and 2.1.1, Word goes on with 2.2, not 2.1.
        level, listing = (
            int(attribute(numbering.find("{*}ilvl"), "val", "0")),
            attribute(numbering.find("{*}numId"), "val"),
        )
        for skipped in range(last.get(listing, level) + 1, min(level, 9)):
            numbering.getparent().getparent().addprevious(
                stand_in := _nested(root, [f"{w}p", f"{w}r", f"{w}t"], SKIPPED)
            )
            stand_in.insert(0, _nested(root, [f"{w}pPr"], ""))
            stand_in[0].append(deepcopy(numbering))
            stand_in.find(".//{*}ilvl").set(f"{w}val", str(skipped))
        last[listing] = max(level, 0)
    for run in list(root.iter(f"{w}r")):
        for child in list(run.iterchildren("{*}noBreakHyphen", "{*}sym", "{*}fldChar", "{*}tab", "{*}ptab")):
            if shown := _shown_by_word(child):
                child.addprevious(_text_element(run, f"{w}t", shown))
                if not child.tag.endswith("fldChar"):
                    run.remove(child)
        if run.find("{*}rPr") is None:
            continue
        hidden, shift = (setting(run, "{*}rPr/{*}rStyle", f"{{*}}rPr/{{*}}{tag}") for tag in ("vanish", "vertAlign"))
        is_symbol = attribute(run.find("{*}rPr/{*}rFonts"), "ascii") == "Symbol"
        is_lifted = re.match("[1-9]", attribute(run.find("{*}rPr/{*}position"), "val"))
        for text in run.iterfind("{*}t"):
            shown = "" if _is_on(hidden) else _symbols(text.text or "") if is_symbol else text.text or ""
            mark = RAISED if is_lifted and shown.isdigit() else _SHIFTS.get(attribute(shift, "val"))
            text.text = f"{mark}{shown}{LEVEL}" if mark and shown else shown


def _shown_by_word(element: Any) -> str:
    if (box := element.find(".//{*}checkBox")) is not None:
        return TICKS[_is_on(next(box.iter("{*}checked"), box.find("{*}default")))]
    if choices := element.findall(".//{*}listEntry"):
        return attribute(choices[int(attribute(element.find(".//{*}result"), "val", "0")) % len(choices)], "val")
    if code := attribute(element, "char"):
        character, font = chr(int(code, 16) | 0xF000), attribute(element, "font")
        if font == "Wingdings 2" and character in "\uf052\uf053\uf054\uf0a3":
            return TICKS[character != "\uf0a3"]
        return _symbols(character) if font == "Symbol" else character if "dings" in font else chr(int(code, 16))
    return {"noBreakHyphen": "-", "tab": " ", "ptab": " "}.get(element.tag.rpartition("}")[2], "")


def _symbols(text: str) -> str:
    return re.sub("[\uf020-\uf0ff]", lambda code: chr(ord(code[0]) & 0xFF), text).translate(SYMBOL_FONT)


def _is_on(switch: Any) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


def _slide(root: Any) -> None:
    for properties in root.iterfind(".//{*}r/{*}rPr[@baseline]"):
        if (shift := float(properties.get("baseline").rstrip("%"))) and (text := properties.getnext()) is not None:
            text.text = f"{RAISED if shift > 0 else LOWERED}{text.text or ''}{LEVEL}"
    if root.tag.endswith("}sld") and (shapes := root.find("{*}cSld/{*}spTree")) is not None:
        p = root.tag.removesuffix("sld")
        shapes.insert(0, _nested(root, [f"{p}sp", f"{p}txBody", *(_DRAWING + tag for tag in "prt")], START))


def _sheet(root: Any, book: Any, styles: Any, name: str) -> None:
    for run in root.iterfind(".//{*}r/{*}rPr/{*}vertAlign/../.."):
        if mark := _SHIFTS.get(attribute(run.find("{*}rPr/{*}vertAlign"), "val")):
            run.find("{*}t").text = f"{mark}{run.findtext('{*}t')}{LEVEL}"
    for element in root.iter("{*}row", "{*}col", "{*}sheet"):  # A filter hides rows, which are data all the same.
        element.attrib.pop("state" if element.tag.endswith("sheet") else "hidden", None)
    if (rows := root.find("{*}sheetData")) is None or not len(rows):
        return
    x = root.tag[: root.tag.find("}") + 1]
    codes = BUILT_IN_FORMATS | {code.get("numFmtId"): code.get("formatCode") for code in styles.iter("{*}numFmt")}
    formats = [codes.get(style.get("numFmtId"), "") for style in styles.iterfind("{*}cellXfs/{*}xf")]
    dates = {str(at): parts for at, code in enumerate(formats) if (parts := date_parts(code))}
    is_1904 = attribute(book.find("{*}workbookPr"), "date1904") in ("1", "true")
    for cell in rows.iter(f"{x}c"):
        if cell.get("s") in dates and cell.get("t", "n") == "n" and 0 <= float(cell.findtext(f"{x}v") or -1) < 2.9e6:
            shown = shown_date(float(cell.findtext(f"{x}v")) + 1462 * is_1904, dates[cell.get("s")])
            cell[:] = [_nested(cell, [f"{x}is", f"{x}t"], shown)]
            cell.set("t", "inlineStr")
    formulas = (formula.getparent() for formula in rows.iter(f"{x}f"))
    if blank := [cell.get("r") for cell in formulas if cell.get("t") != "str" and not cell.findtext(f"{x}v")]:
        warnings.warn(
            f"{name} has formulas with no stored result, such as {blank[0]!r}, which read as empty. "
            "Open it in a spreadsheet program and save it.",
            stacklevel=2,
        )
    # anydoc starts at the first filled row, so the sheet's first row must be filled for rows to keep their numbers.
    if rows[0].get("r", "1") != "1":
        rows.insert(0, rows.makeelement(f"{x}row", r="1"))
    if not any(text.strip() for text in rows[0].itertext()):
        rows[0][:] = [_nested(rows, [f"{x}c", f"{x}is", f"{x}t"], START)]
        rows[0][0].attrib.update({"r": "A1", "t": "inlineStr"})


def _open_document(root: Any, styles: Any) -> None:
    shifts = {}
    for properties in (*styles.iter("{*}text-properties"), *root.iter("{*}text-properties")):
        if re.match(r"su|-?[1-9]", position := attribute(properties, "text-position")):
            shifts[attribute(properties.getparent(), "name")] = LOWERED if re.match("sub|-", position) else RAISED
    for span in root.iter(f"{_ODF_TEXT}span"):
        if mark := shifts.get(attribute(span, "style-name")):
            span.text, span.tail = mark + (span.text or ""), LEVEL + (span.tail or "")
    boxes = {attribute(box, "id"): box for box in root.iter("{*}checkbox", "{*}radio")}
    for element in list(root.iter("{*}annotation", "{*}control", "{*}fieldmark", f"{_ODF_TEXT}number")):
        shown, values = "", [value for part in element.iter() for value in part.values()]
        if element.tag.endswith("annotation") and not element.getparent().tag.endswith("cell"):
            shown = f" [Comment: {' '.join(''.join(line.itertext()) for line in element.iter('{*}p'))}] "
        elif (box := boxes.get(attribute(element, "control"))) is not None:
            shown = TICKS[attribute(box, "current-state") == "checked" or attribute(box, "current-selected") == "true"]
        elif any(value.endswith("FORMCHECKBOX") for value in values):
            shown = TICKS["true" in values]
        elif element.tag.endswith("number"):
            element.text = f"{element.text or ''} "
        if shown:
            element.clear(keep_tail=True)
            element.tag, element.text = f"{_ODF_TEXT}span", shown
    for slide in root.iterfind("{*}body/{*}presentation/{*}page"):
        draw = slide.tag.removesuffix("page")
        slide.insert(0, mark := _nested(slide, [f"{draw}frame", f"{draw}text-box", f"{_ODF_TEXT}p"], START))
        mark.set("{urn:oasis:names:tc:opendocument:xmlns:presentation:1.0}class", "title")  # anydoc puts titles first.


def _nested(neighbour: Any, tags: list[str], text: str) -> Any:
    """New elements, each inside the one before, with `text` in the last."""
    if not tags[1:]:
        return _text_element(neighbour, tags[0], text)
    outer = neighbour.makeelement(tags[0])
    outer.append(_nested(neighbour, tags[1:], text))
    return outer


def _text_element(neighbour: Any, tag: str, text: str) -> Any:
    element = neighbour.makeelement(tag, {"{http://www.w3.org/XML/1998/namespace}space": "preserve"})
    element.text = text
    return element
