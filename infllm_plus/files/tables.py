"""Tables as lines of text. A row carries its headings, so that it can be found and understood alone.

A row reads `Depot: North | Item: bolts | Bought: 41`. A table that fits in one passage, or has no headings, is written
as a grid, `North | bolts | 41`, with its empty cells in place.
"""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice

from infllm_plus.files import limits

SHORT_TABLE_CHARACTERS = 200
_TITLE_ROWS = 10  # The most rows that may stand above the headings.
_LONGEST_HEADING = 120
_NUMBER = re.compile(r"\W*\d[\W\d]*")
_PERIOD = re.compile(r"(19|20)\d\d([-/–]\d\d(\d\d)?)?")  # A year or a month, which often heads a column.

Row = Sequence[str]


class Spanned(str):
    """A cell's text again, in a further column that the cell covers."""


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def could_be_headings(row: Row) -> bool:
    """Not a row of figures, nor of a form, as in `Name: | Ada`."""
    cells = _filled(row)
    is_form = any(cell.endswith(":") for cell in cells) and not all(cell.endswith(":") for cell in cells)
    are_values = (len(cell) > _LONGEST_HEADING or (is_number(cell) and not _PERIOD.fullmatch(cell)) for cell in cells)
    return len(cells) > 1 and not is_form and not any(are_values)


def has_words_for_figures(row: Row, earlier: Row) -> bool:
    """The headings of a new table do, where a further row of the same table would have figures or nothing."""
    return any(is_number(old) and new and not is_number(new) for old, new in zip(earlier, row, strict=False))


def find_headings(rows: Sequence[Row]) -> range:
    """Which rows are headings: the first that is wider than the titles above it, and a second under merged cells."""
    widths = [sum(map(bool, row)) if len(_filled(row)) > 1 else 0 for row in rows[: 2 * _TITLE_ROWS]]
    # Two cells, as in "Printed: | 1 May", may be a title only above a wide table.
    at = next((at for at, width in enumerate(widths[:_TITLE_ROWS]) if width > 2 * (max(widths) > 4)), len(rows))
    if at + 1 >= len(rows) or not could_be_headings(rows[at]):
        return range(0)
    # Two columns are often pairs of a name and a value. They have headings only if figures stand below a word.
    if max(widths) == 2 and not all(is_number(cells[-1]) for cells in map(_filled, rows[at + 1 : at + 4]) if cells):
        return range(0)
    is_merged = any(isinstance(cell, Spanned) for cell in rows[at]) or "" in rows[at][1:] and rows[at + 1][0] == ""
    return range(at, at + 1 + (is_merged and at + 2 < len(rows) and could_be_headings(rows[at + 1])))


def column_names(headings: Sequence[Row]) -> list[str]:
    """Headings in several rows are joined from the top down, as in "2024 Revenue"."""
    columns = ([row[at] for row in headings if at < len(row)] for at in range(max(map(len, headings), default=0)))
    return [_one_line(" ".join(dict.fromkeys(filter(None, cells)))).rstrip(":") for cells in columns]


def labelled(row: Row, names: Sequence[str]) -> str:
    if len(cells := _filled(row)) == 1 and row[0] and all(isinstance(cell, Spanned) for cell in row[1:]):
        return _one_line(cells[0])  # The title of a section, across the whole table.
    pairs = ((names[at] if at < len(names) else "", _one_line(cell)) for at, cell in enumerate(row) if cell)
    return " | ".join(f"{name}: {cell}" if name else cell for name, cell in pairs)


def table_lines(rows: Sequence[Row], name: str, heading_rows: int | None = 0) -> list[str]:
    """One line for each row. `name` is the file's, for messages.

    `heading_rows` is what the file declares: 0 if it does not say, and None if the table is known to have none.
    """
    is_short = sum(len(cell) + 3 for row in rows[:SHORT_TABLE_CHARACTERS] for cell in row) <= SHORT_TABLE_CHARACTERS
    is_declared = heading_rows is None or (
        0 < heading_rows < len(rows) and len(_filled(rows[0])) + (not rows[0][0]) > 1
    )
    headings = range(heading_rows or 0) if is_declared else find_headings(rows)
    lines, length = [], 0
    names: Row = ()
    last: Row = ()
    for at, row in enumerate(rows):
        # A sheet may hold another table after an empty row.
        found = at > headings.stop and any(row) and not any(rows[at - 1]) and find_headings(rows[at : at + 20])
        if found and (not headings or has_words_for_figures(rows[at + found.start], last)):
            headings, names = range(at + found.start, at + found.stop), ()
        if headings and at == headings.stop and not is_short:
            names = column_names(rows[headings.start : at])
        limits.check_length(length := length + sum(len(cell) for cell in (*row, *names[: len(row)])), name)
        is_title = at < headings.start or (at in headings and len(_filled(row)) < 2)
        lines.append(labelled(row, names) if names or is_title or not any(row) else _grid_line(row))
        last = row if any(row) else last
    return lines


def table_text(rows: Sequence[Row], name: str, heading_rows: int = 0) -> str:
    """A table that only lays out a page, in one column or around long texts, gives its cells as paragraphs."""
    has_long_cell = any(len(cell) > 1000 and "\n" in cell for row in rows for cell in row)
    if max(map(len, rows), default=0) < 2 or (has_long_cell and not heading_rows and not find_headings(rows)):
        cells = {
            id(cell) if len(cell) > 9 else (at, cell): cell for at, row in enumerate(rows) for cell in _filled(row)
        }
        return "\n\n".join(cells.values())  # A cell that covers several rows is one object, and comes once.
    return "\n".join(filter(None, table_lines(rows, name, heading_rows)))


def delimited_text(text: str, name: str) -> str:
    """A long CSV or TSV file with headings as labelled rows, each on its line of the file. Any other as it is."""

    def agreement(delimiter: str) -> tuple[int, int]:
        widths = [len(row) for row in islice(csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter), 50)]
        return max(((widths.count(width), width) for width in widths if width > 1), default=(0, 0))

    try:
        delimiter = max("\t;,|", key=agreement)
        limits.check_cells(text.count(delimiter) + text.count("\n"), f"{name}, unless you pass --raw,")
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows, ends = zip(*(([cell.strip() for cell in row], reader.line_num) for row in reader), strict=True)
    except csv.Error:
        return text
    if len(text) <= SHORT_TABLE_CHARACTERS or not find_headings(rows):
        return text
    lines = zip(table_lines(rows, name), (0, *ends), ends, strict=False)
    return "".join(line + "\n" * (end - start) for line, start, end in lines)


def _filled(row: Row) -> list[str]:
    return [cell for cell in row if cell and not isinstance(cell, Spanned)]


def _grid_line(row: Row) -> str:
    if all(isinstance(cell, Spanned) for cell in row[1:]):
        return _one_line(row[0])
    return "|".join(f" {_one_line(cell)} " if cell else " " for cell in row).strip()


def _one_line(cell: str) -> str:
    """A bar would seem to end the cell, so a table inside a cell reads `2021, 4150; 2022, 7730`."""
    return "; ".join(filter(None, map(str.strip, cell.replace(" | ", ", ").split("\n"))))
