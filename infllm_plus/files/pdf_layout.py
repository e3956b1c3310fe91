"""From the pieces of a PDF page to its lines and tables. PDFium gives the reading order."""

import ctypes
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pypdfium2 import raw

from infllm_plus.files import tables
from infllm_plus.files.characters import as_typed
from infllm_plus.files.pdf_pieces import CELL_GAP, HYPHEN, Piece, Span, pieces_of

_MOST_WRAPPED_LINES = 10  # Of one cell. More are a column of running text.
_MOST_PIECES = 100  # Of one row.
_LINES_BETWEEN = 5  # A table may go on after this many other lines, such as a footer and the next page's header.


Row = list[Piece]


class Layout:
    """Writes one page after another, and remembers the last table, which the next page may continue."""

    def __init__(self, name: str) -> None:
        self.name, self.lines_since = name, 0
        self.columns: list[Span] = []
        self.names: list[str] = []
        self.fullest_row: list[str] = []
        self.pieces: list[Piece] = []  # Of the latest page, as is the next.
        self.has_drawn_boxes = False

    def text_of(self, page: Any, characters: Any) -> str:
        self.pieces, self.has_drawn_boxes = list(pieces_of(characters)), False
        lines: list[str] = []
        rules = None
        for run in _runs(_rows(self.pieces)):
            table = None
            if len(run[0]) > 1:
                if rules is None:
                    rules, boxes = _drawings(page)
                    beside = (
                        box
                        for box in boxes
                        for one in self.pieces
                        if box.is_level_with(one) and 0 < box.gap_to(one) < 12
                    )
                    self.has_drawn_boxes = len(boxes) > 1 and sum(1 for _ in beside) >= len(boxes)
                table = self._table(_with_merged_cells(run, rules))
            self.lines_since = 0 if table else self.lines_since + len(run)
            lines += table or map(_plain, run)
        text = re.sub(r"(?<=[A-Za-z])(?=[\u0590-\u06ff])", " ", "\n".join(lines))  # PDFium drops this space,
        text = re.sub(r" (?=[\u064b-\u0652])", "", text)  # and adds one before an Arabic vowel sign.
        return _without_line_end_hyphens(text) if HYPHEN in text else text

    def label_of(self, box: Piece, is_tick: bool) -> str:
        """The printed words that are nearest on the line of a form's field; for a field of text, before it."""
        level = [one for one in self.pieces if one.is_level_with(box)]
        gaps = [(box.gap_to(one), one.text) for one in level if is_tick or one.left < box.left]
        return as_typed(min(gaps)[1]).strip(" :_.") if gaps and min(gaps)[0] < 100 else ""

    def _table(self, run: list[Row]) -> list[str] | None:
        if self.names and self.lines_since <= _LINES_BETWEEN and _fit(run, self.columns) > 0.95:
            rows = _cells(run, self.columns)
            is_repeated = tables.column_names(rows[:1]) == self.names
            if is_repeated or not (
                tables.could_be_headings(rows[0]) and tables.has_words_for_figures(rows[0], self.fullest_row)
            ):
                return [tables.labelled(row, self.names) for row in rows[is_repeated:]]
        if not (columns := _columns(run)):
            return None
        rows = _cells(run, columns)
        headings = tables.find_headings(rows)
        headings = range(0) if headings.start else headings
        if len(rows) < 2 or _fit(run, columns) < 0.7 or not (headings or len(columns) > 2):
            return None
        self.columns, self.names = columns, tables.column_names(rows[headings.start : headings.stop])
        self.fullest_row = max(rows[1:], key=lambda row: sum(map(tables.is_number, row)))
        return tables.table_lines(rows, self.name, len(headings) or None)


def _rows(pieces: list[Piece]) -> list[Row]:
    """Pieces that stand side by side. Each takes up earlier lines that lie beside it, as those of a wrapped cell do."""
    rows: list[Row] = []
    for piece in pieces:
        last = rows[-1][-1] if rows else None
        if last and last.is_level_with(piece) and -0.5 < last.gap_to(piece) / max(last.height, 1) < CELL_GAP:
            # A line in two writing directions comes in several pieces.
            left, right = min(last.left, piece.left), max(last.right, piece.right)
            rows[-1][-1] = Piece(f"{last.text} {piece.text}", left, last.bottom, right, last.top)
            continue
        if last and len(rows[-1]) == 1 and last.gap_to(piece) < 0:  # The next line of running text.
            rows.append([piece])
            continue
        count, beside = 0, [piece]
        for row in reversed(rows[-_MOST_WRAPPED_LINES:]):
            is_above = min(one.bottom for one in row) > piece.top - 0.3 * piece.height
            if is_above or len(beside) + len(row) > _MOST_PIECES or any(one.gap_to(piece) < 0 for one in row):
                break
            count, beside = count + 1, row + beside
        if 0 < count < _MOST_WRAPPED_LINES and max(one.top for one in beside[:-1]) > piece.bottom:
            rows[-count:] = [beside]
        else:
            rows.append([piece])
    return rows


def _runs(rows: list[Row]) -> Iterator[list[Row]]:
    """Each run of rows that may be a table, and each other row alone."""
    run: list[Row] = []
    for row in rows:
        first = row[0]
        if run and len(run[0]) > 1:
            gap = (min(one.bottom for one in run[-1]) - max(one.top for one in row)) / max(first.top - first.bottom, 1)
            if len(row) > 1:
                goes_on = -1 < gap < 2
            elif _is_wrapped(first, run[-1]):
                run[-1].append(first)
                continue
            else:  # A row with one value. In the first column it would rather be a title.
                under = sum(one.overlaps((first.left, first.right)) for one in run[0])
                goes_on = -1 < gap < 1.5 and under < 2 and first.left > min(one.right for one in run[0])
            if goes_on:
                run.append(row)
                continue
        if run:
            yield run
        run = [row]
    if run:
        yield run


def _is_wrapped(piece: Piece, row: Row) -> bool:
    """It is the next line of the row's last cell, and lies under no other."""
    last, above = row[-1], [one for one in row if one.gap_to(piece) < 0]
    is_under_last = last.gap_to(piece) < 0 and all(one.gap_to(last) < 0 for one in above)
    is_next = -0.5 * piece.height < last.bottom - piece.top < 0.4 * piece.height and len(row) < _MOST_PIECES
    return is_under_last and is_next and not (tables.is_number(piece.text) and tables.is_number(last.text))


def _columns(run: list[Row]) -> list[Span]:
    """The stretches of x that pieces fill, taken from the fullest rows first. A piece across two of them is merged."""
    columns: list[Span] = []
    for piece in (piece for row in sorted(run, key=len, reverse=True) for piece in sorted(row, key=_width)):
        met = [at for at, column in enumerate(columns) if piece.overlaps(column)]
        if not met and len(columns) == _MOST_PIECES:  # No table is so wide: these are the labels of a map or a chart.
            return []
        if not met:
            columns.append((piece.left, piece.right))
        elif len(met) == 1:
            columns[met[0]] = min(columns[met[0]][0], piece.left), max(columns[met[0]][1], piece.right)
    columns.sort()
    # A heading at the left of its column and figures at the right may not overlap at all.
    headed = [any(piece.overlaps(column) for piece in run[0]) for column in columns]
    filled = [any(piece.overlaps(column) for row in run[1:] for piece in row) for column in columns]
    for at in reversed(range(len(columns) - 1)):
        if headed[at] and not filled[at] and not headed[at + 1]:
            columns[at : at + 2] = [(columns[at][0], columns[at + 1][1])]
    return columns


def _width(piece: Piece) -> float:
    return piece.right - piece.left


def _fit(run: list[Row], columns: list[Span]) -> float:
    """The share of pieces that lie in exactly one column."""
    pieces = [piece for row in run for piece in row]
    return sum(sum(map(piece.overlaps, columns)) == 1 for piece in pieces) / len(pieces)


def _drawings(page: Any) -> tuple[list[Piece], list[Piece]]:
    """The upright lines that are drawn on the page, and the outlined squares of the size of a tick box."""
    rules, boxes, fill, is_outlined = [], [], ctypes.c_int(), ctypes.c_int()
    for path in page.get_objects([raw.FPDF_PAGEOBJ_PATH], max_depth=1):
        shape = Piece("", *path.get_bounds())
        if _width(shape) < 3 and shape.height > 6:
            rules.append(shape)
        elif 7 < shape.height < 18 and abs(_width(shape) - shape.height) < 2:
            raw.FPDFPath_GetDrawMode(path, fill, is_outlined)
            boxes += [shape] * is_outlined.value
    return rules if len(rules) < 2000 else [], boxes if len(boxes) < 200 else []  # More belong to a figure.


def _plain(row: Row) -> str:
    return row[0].text + "".join(" \n"[not one.is_level_with(after)] + after.text for one, after in pairwise(row))


def _without_line_end_hyphens(text: str) -> str:
    """ "Cur-abitur" is one word. "chat-optimized" keeps its hyphen if "chat" stands elsewhere on the page alone."""
    words = set(re.findall(rf"\b\w+\b(?!{HYPHEN})", text.lower()))

    def joined(match: re.Match[str]) -> str:
        first, second = match.groups()
        is_compound = (
            len(first) > 3 and len(second) > 3 and first.lower() in words and (first + second).lower() not in words
        )
        return first + "-" * (is_compound or not (first[-1:].islower() and second[:1].islower())) + second

    return re.sub(rf"\b(\w+){HYPHEN}\s?(\w*)", joined, text).replace(HYPHEN, "-")


def _with_merged_cells(run: list[Row], rules: list[Piece]) -> list[Row]:
    """A piece is widened to the lines around it, if it then reaches across a line that other rows have."""
    rules = [rule for rule in rules if rule.bottom < run[0][0].top and rule.top > run[-1][0].bottom]
    borders = {round(rule.left) for rule in rules}

    def widened(piece: Piece) -> Piece:
        here = [rule.left for rule in rules if rule.bottom < (piece.top + piece.bottom) / 2 < rule.top]
        left = max((x + 3 for x in here if x < piece.left), default=piece.left)
        right = min((x - 1 for x in here if x > piece.right - 2), default=piece.right)
        return replace(piece, left=left, right=right) if any(left < x < right - 2 for x in borders) else piece

    return [list(map(widened, row)) for row in run] if rules else run


def _cells(run: list[Row], columns: list[Span]) -> list[list[str]]:
    rows = [[""] * len(columns) for _ in run]
    for cells, row in zip(rows, run, strict=True):
        for piece in row:
            met = [at for at, column in enumerate(columns) if piece.overlaps(column)]
            first = met[0] if met else min(range(len(columns)), key=lambda at: abs(columns[at][0] - piece.left))
            cells[first] = f"{cells[first]} {as_typed(piece.text)}".strip()
            for at in met[1:]:
                if not cells[at] or isinstance(cells[at], tables.Spanned):
                    cells[at] = tables.Spanned(cells[first])
    return rows
