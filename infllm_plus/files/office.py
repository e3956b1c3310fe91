"""Word processors' files, slides and workbooks as text. anydoc parses them all into one kind of blocks."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from infllm_plus.errors import InputError
from infllm_plus.files import office_xml, rtf
from infllm_plus.files.characters import TICKS, as_typed, list_marker
from infllm_plus.files.office_xml import SKIPPED, START
from infllm_plus.files.source import Part
from infllm_plus.files.tables import Spanned, table_lines, table_text

_MARKERS = {"decimal": "1", "lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}


def read_parts(data: bytes, kind: str, name: str) -> Iterator[Part]:
    import anydoc

    prepared = office_xml.Prepared(rtf.prepare(data, name)) if kind == "rtf" else office_xml.prepare(data, name)
    try:
        document = anydoc.to_document(prepared.data, kind)  # type: ignore[arg-type]
    except anydoc.ResourceLimitError as error:
        raise InputError(f"{name} is past a limit ({error}). Split it, or delete its far, stray cells.") from None
    writer = _Writer(name, {note.id: number for number, note in enumerate(document.notes, 1)})
    if kind in ("xlsx", "ods"):
        yield from _sheets(document.blocks, prepared.first_sheet, writer)
    elif kind in ("pptx", "odp"):
        for number, slide in enumerate(writer.blocks(document.blocks).split(START)[1:], 1):
            yield f"Slide {number}\n\n{slide.strip()}\n\n", {"slide": number}
    else:
        yield writer.blocks(document.blocks) + "\n", {}
    notes = [f"[{writer.notes[note.id]}] {writer.blocks(note.blocks).strip()}" for note in document.notes]
    if rest := notes + prepared.asides:
        yield "\n" + "\n\n".join(rest) + "\n", {}


def _sheets(blocks: Iterable[Any], sheet: str, writer: "_Writer") -> Iterator[Part]:
    """A part for each run of filled rows, a line for each row. anydoc names the sheets only if there are several."""
    for block in blocks:
        if block.kind == "heading":
            sheet = writer.inlines(block.content)
        elif block.kind == "table":
            rows = writer.rows(block.table)
            used = sorted({at for row in rows for at, cell in enumerate(row) if cell})
            lines = table_lines([[row[at] for at in used if at < len(row)] for row in rows], writer.name)
            if used:
                yield f"Sheet: {sheet}\n\n", {"sheet": sheet}
            for is_filled, group in groupby(enumerate(lines, 1), key=lambda line: bool(line[1])):
                if is_filled:
                    numbers, texts = zip(*group, strict=True)
                    yield "\n".join(texts) + "\n\n", {"sheet": sheet, "row": numbers[0]}


class _Writer:
    def __init__(self, name: str, notes: dict[str, int]) -> None:
        self.name, self.notes = name, notes

    def blocks(self, blocks: Iterable[Any], between: str = "\n\n") -> str:
        return between.join(filter(str.strip, map(self.block, blocks)))

    def block(self, block: Any) -> str:
        if block.kind == "table":
            rows, declared = self.rows(block.table), block.table.header_rows
            # anydoc guesses that most tables have headings, also two columns of names and values.
            return table_text(rows, self.name, declared if declared > 1 else 0)
        if block.kind == "list":
            style, items = _MARKERS.get(block.list.marker, "-"), enumerate(block.list.items, block.list.start)
            lines = (f"{item.marker_label or list_marker(style, at)} {self.item(item)}" for at, item in items)
            return re.sub(f"(?m)^.*{SKIPPED}\n?", "", "\n".join(lines))
        if block.kind == "math":
            return f"${block.text}$"
        return block.text or self.blocks(block.blocks or ()) or self.inlines(block.content or ())

    def item(self, item: Any) -> str:
        return self.blocks(item.blocks, "\n").replace("\n", "\n  ")

    def rows(self, table: Any) -> list[list[str]]:
        """A merged cell's text stands in every place that it covers."""
        rows: list[list[str]] = []
        spanned: dict[tuple[int, int], str] = {}  # One copy of the text, however many places it covers.
        for slots in table.grid:
            rows.append(row := [])
            for column, slot in enumerate(slots):
                if slot.kind == "origin":
                    row.append(self.blocks(slot.cell.blocks, "\n").replace(START, "").strip())
                else:
                    place = slot.origin_row, slot.origin_col
                    origin = rows[place[0]][place[1]]
                    if place[1] < column and place not in spanned:
                        spanned[place] = Spanned(origin)
                    row.append(spanned[place] if place[1] < column else origin)
        return rows

    def inlines(self, inlines: Iterable[Any]) -> str:
        return as_typed(self.marked(inlines)).replace("~~~~", "")

    def marked(self, inlines: Iterable[Any]) -> str:
        return "".join(map(self.inline, inlines))

    def inline(self, inline: Any) -> str:
        match inline.kind:
            case "text":
                return f"~~{inline.text}~~" if inline.style.strike and inline.text.strip() else inline.text
            case "note_ref":
                return f"[{self.notes.get(inline.note_id, '?')}]"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return TICKS[bool(inline.checked)]
            case "line_break":
                return "\n"
        return f"[{' '.join(inline.alt.split())}]" if inline.alt else self.marked(inline.content or ())
