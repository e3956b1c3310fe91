"""A PDF page's characters, joined into pieces: words that stand together on a line, with raised parts marked.

Coordinates are in points, with y upwards. Distances are judged against the height of a line's font.
"""

import ctypes
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pypdfium2 import raw

from infllm_plus.files.characters import LEVEL, LOWERED, RAISED

HYPHEN = "\ufffe"  # PDFium's mark for a hyphen that ends a line.
# White space, then a word or a single digit: any digit may be raised.
_TOKEN = re.compile(rf"(\s*)(\d|(?<=\d)[),\]]|[^\s\d{HYPHEN}]+{HYPHEN}?|{HYPHEN})")
_LINE_OF_PROSE = re.compile(rf"(\r\n)([^\s\d][^\r\n{HYPHEN}]{{40,}}[^\s\d{HYPHEN}])(?= ?\r)")
_DENSE = 0.47  # Prose takes less width than this for a character, in heights.
_RIGHT_TO_LEFT = re.compile("[\u0590-\u06ff]{2}")
CELL_GAP = 0.8  # A gap of more heights than this parts two cells.

Span = tuple[float, float]


@dataclass(slots=True)
class Piece:
    """Words that stand together on one line."""

    text: str
    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom

    def gap_to(self, other: "Piece") -> float:
        return max(other.left - self.right, self.left - other.right)

    def is_level_with(self, other: "Piece") -> bool:
        return min(self.top, other.top) - max(self.bottom, other.bottom) > 0.3 * min(self.height, other.height)

    def overlaps(self, span: Span) -> bool:
        return self.left < span[1] and span[0] < self.right


def pieces_of(characters: Any) -> Iterator[Piece]:
    """`characters` is PDFium's text page. Only each word's first and last box are asked for, since calls are slow."""
    handle, count = characters.raw, characters.count_chars()
    text = characters.get_text_range() if count > 0 else ""
    if len(text) != count:  # PDFium left out or joined some codes, so that positions in the text would be wrong.
        text = "".join(chr(min(raw.FPDFText_GetUnicode(handle, at), 0x10FFFF)) for at in range(count))
        text = text.replace("\2", HYPHEN)
    rect, x, y, matrix = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX(1, 0, 0, 1, 0, 0)
    raw.FPDFText_GetMatrix(handle, next((word.start(2) for word in _TOKEN.finditer(text, count // 2)), 0), matrix)
    turn = (1j if matrix.b < 0 else -1j) if abs(matrix.b) > abs(matrix.a) else 0  # For a page that is set sideways.

    def box(at: int) -> tuple[float, float, float, float]:
        raw.FPDFText_GetLooseCharBox(handle, at, rect)
        if not turn:
            return rect.left, rect.bottom, rect.right, rect.top
        one, other = complex(rect.left, rect.bottom) * turn, complex(rect.right, rect.top) * turn
        return (
            min(one.real, other.real),
            min(one.imag, other.imag),
            max(one.real, other.real),
            max(one.imag, other.imag),
        )

    def baseline(at: int) -> float:
        raw.FPDFText_GetCharOrigin(handle, at, x, y)
        return (complex(x.value, y.value) * (turn or 1)).imag

    def tokens() -> Iterator[re.Match[str]]:
        """A dense line that was drawn in one stroke has no raised part and no room for gaps, so it is taken whole."""
        at = 0
        for line in () if has_right_to_left else _LINE_OF_PROSE.finditer(text):
            start, end = line.span(2)
            left, bottom, _, top = box(start)
            is_dense = 0 < box(end - 1)[2] - left < _DENSE * (top - bottom) * (end - start)
            if is_dense and "  " not in line[2] and raw.FPDFText_CountRects(handle, start, end - start) == 1:
                yield from _TOKEN.finditer(text, at, line.start())
                yield line
                at = end
        yield from _TOKEN.finditer(text, at)

    piece, base, has_right_to_left = None, 0, _RIGHT_TO_LEFT.search(text)
    for token in tokens():
        (space, word), (start, end) = token.groups(), token.span(2)
        left, bottom, right, top = box(start)
        if end - start > 1:
            last = box(end - 1)
            left, right = min(left, last[0]), max(right, last[2])
        if has_right_to_left and _RIGHT_TO_LEFT.search(word):
            # PDFium reverses the letters inside a ligature, such as lam-alef. Those share one box.
            glyphs = groupby(range(start, end), key=box)
            word = "".join(text[at] for _, letters in glyphs for at in reversed(list(letters)))
        if piece is not None and piece.text[-1] != HYPHEN:
            height, gap = piece.top - piece.bottom, max(left - piece.right, piece.left - right)
            is_level = min(top, piece.top) - max(bottom, piece.bottom) > 0.3 * min(height, top - bottom)
            if not space or (is_level and gap < CELL_GAP * height and (gap > -0.5 * height or "\n" not in space)):
                is_close, mark = gap < 0.15 * height, ""
                if (bottom, top) != (piece.bottom, piece.top) and is_level and gap > -0.3 * height and height > 0:
                    # How far the word's baseline lies above the line's, and its size, in the line's heights.
                    rise, size = (baseline(start) - baseline(base)) / height, (top - bottom) / height
                    mark = RAISED if rise > 0.15 and size < 1.05 else LOWERED if rise < -0.08 and size < 0.9 else ""
                    if rise < -0.2 and size > 1.15 and len(piece.text) < 4:  # A footnote starts with its raised mark.
                        piece.text = f"{RAISED}{piece.text}{LEVEL}"
                is_joined = not space or (is_close and ("\n" in space or mark or piece.text[-1] == LEVEL))
                piece.text += ("" if is_joined else " ") + (f"{mark}{word}{LEVEL}" if mark else word)
                piece.left, piece.right = min(piece.left, left), max(piece.right, right)
                if not mark:
                    piece.bottom, piece.top, base = bottom, top, start
                continue
        if piece is not None:
            yield piece
        piece, base = Piece(word, left, bottom, right, top), start
    if piece is not None:
        yield piece
