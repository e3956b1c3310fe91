"""From the blocks that the model selected to readable parts of the original text."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from infllm_plus.config import Sizes
from infllm_plus.files import Source
from infllm_plus.files.escaping import printable_name
from infllm_plus.hf.state import Selection

# A cut moves outwards by at most this many characters, to the best kind of boundary within reach.
REACH = 240
_BOUNDARIES = (  # A line keeps its indentation.
    re.compile(r"""[.!?]["'”’)\]]*(?:\s*\n|\s+)|[。！？]["”’」』）]*\s*|\n\s*\n"""),
    re.compile(r"\n"),
    re.compile(r"\s+|[，、；]"),
)


@dataclass(frozen=True)
class Passage:
    """`text` is the document's text from character `start` to `end`.

    A passage that is not `selected` was in view anyway, as the document's opening and end are; its score is 0.
    Otherwise that is its best block's score, or under inf-llm the share of selections that took the block.
    `peak` is the document's character in the middle of the passage's best block.
    `line` is that of `start` within its file, counted from 1. A PDF or a converted file has none.
    In a sheet, `row` takes its place. `is_stale` says that the file had changed or gone when the passage was cited.
    """

    start: int
    end: int
    text: str
    score: float
    selected: bool = True
    source: str | None = None
    page: int | None = None
    peak: int | None = None
    line: int | None = None
    slide: int | None = None
    sheet: str | None = None
    row: int | None = None
    is_stale: bool = False

    @property
    def place(self) -> str:
        """Where the passage lies, in words."""
        within = {"page": self.page, "slide": self.slide, "sheet": self.sheet, "row": self.row}
        parts = [self.source, *(f"{kind} {value}" for kind, value in within.items() if value is not None)]
        parts.append(f"characters {self.start:,} to {self.end:,}")
        parts.append(f"from line {self.line}" if self.source and self.line else None)
        return printable_name(", ".join(filter(None, parts))) + " (the file has since changed or gone)" * self.is_stale


class Extent(NamedTuple):
    """A range of tokens or of characters."""

    start: int
    end: int
    score: float = 0.0
    selected: bool = False


def attended_tokens(trace: Sequence[Selection], sizes: Sizes, question_start: int, window: int) -> list[Extent]:
    """The token ranges before the question that it and its answer could attend to. The window starts at `window`."""
    if not window:
        return [Extent(0, question_start)]
    # A long answer pushes the question and its own start out of the window, and may then select those.
    scores = _block_scores(trace, sizes, question_start).items()
    selected = [Extent(start, min(end, question_start), score, True) for (start, end), score in scores]
    selected = [extent for extent in selected if extent.start < extent.end]
    return [*selected, Extent(0, sizes.n_init), Extent(window, question_start)]


def cut_passages(
    text: str, extents: Sequence[Extent], sources: Sequence[Source] = (), widens: bool = True
) -> list[Passage]:
    """Disjoint passages that cover the character `extents`, best first. None crosses a file or a page.

    Unless `widens` is false, each extent first grows to whole sentences or words.
    A block that straddles an edge gives its score to both sides. The side with more of its text comes first.
    """
    edges = [0, *(source.start for source in sources), len(text)]
    by_source = defaultdict(list)
    for extent in extents:
        for index in range(bisect_right(edges, extent.start) - 1, bisect_left(edges, min(extent.end, len(text)))):
            by_source[index].append(extent)
    ranked: list[tuple[Passage, float]] = []
    for index, own in by_source.items():
        ranked += _passages_of(text, edges[index], edges[index + 1], own, sources[index - 1] if index else None, widens)
    ranked.sort(key=lambda entry: (not entry[0].selected, -entry[0].score, -entry[1], entry[0].start))
    return [passage for passage, _ in ranked]


def _passages_of(
    text: str, first: int, last: int, extents: Sequence[Extent], source: Source | None, widens: bool
) -> Iterator[tuple[Passage, float]]:
    """The passages of one file or page, `text[first:last]`, each with the share that it holds of its best block."""
    own, body = text[first:last], first if source is None else source.body_start(text)
    shares: dict[Extent, float] = {}  # The keys count characters from `first`.
    for extent in extents:
        start, end = max(extent.start, first), min(extent.end, last)
        # Neither blanks nor the line that names the file can hold what the block was selected for.
        share = len(text[max(start, body) : end].strip()) / max(1, extent.end - extent.start)
        is_whole = (start, end) == extent[:2]
        if start < end and (share or is_whole or not extent.selected):
            shares[extent._replace(start=start - first, end=end - first)] = 1.0 if is_whole else share
    widened = list(shares)
    if widens:
        widened = [part._replace(start=_cut_before(own, part.start), end=_cut_after(own, part.end)) for part in shares]
    selected = _merge([part for part in widened if part.selected])
    in_view = [rest for part in _merge([p for p in widened if not p.selected]) for rest in _outside(part, selected)]
    name, page = (None, None) if source is None else (source.name, source.page)
    has_lines = page is None and (source is None or source.has_lines)
    for start, end, score, is_selected in selected + in_view:
        if not own[start:end].strip():
            continue
        blocks = (part for part in shares if is_selected and part.selected and part.start < end and start < part.end)
        best = max(blocks, key=lambda block: (block.score, shares[block]), default=None)
        peak = None if best is None else first + (max(start, best.start) + min(end, best.end)) // 2
        line = text.count("\n", body, first + start) + 1 if has_lines else None
        passage = Passage(first + start, first + end, own[start:end], score, is_selected, name, page, peak, line)
        if source is not None:
            blanks = len(passage.text) - len(passage.text.lstrip())
            row = source.row and source.row + own.count("\n", 0, start + blanks)
            passage = replace(passage, slide=source.slide, sheet=source.sheet, row=row, is_stale=source.is_stale())
        yield passage, 0.0 if best is None else shares[best]


def _block_scores(trace: Sequence[Selection], sizes: Sizes, question_start: int) -> dict[tuple[int, int], float]:
    records = [record for record in trace if record.position >= question_start]
    if any(record.layer is not None for record in records):
        # Each layer chose for itself, by scores that do not compare across layers: count the choices.
        counts = Counter((start, end) for record in records for start, end in set(record.ranges))
        return {block: count / len(records) for block, count in counts.most_common(sizes.topk)}
    best: dict[tuple[int, int], float] = {}
    for record in records:
        for (start, end), score in zip(record.ranges, record.scores, strict=True):
            best[start, end] = max(score, best.get((start, end), score))
    return best


def _cut_before(text: str, position: int) -> int:
    lowest = max(0, position - REACH)
    for boundary in _BOUNDARIES:
        cuts = [m.end() for m in boundary.finditer(text, lowest, position + REACH) if m.start() < position]
        if cuts and not text[position : cuts[-1]].strip():
            return cuts[-1]
        if cuts := [cut for cut in cuts if cut <= position]:
            return cuts[-1]
        if lowest == 0:
            return 0
    return position


def _cut_after(text: str, position: int) -> int:
    if position >= len(text):
        return len(text)
    for boundary in _BOUNDARIES:
        for match in boundary.finditer(text, max(0, position - REACH), position + REACH):
            if match.end() >= position:
                return match.end()
        if position + REACH >= len(text):
            return len(text)
    return position


def _merge(extents: Sequence[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for extent in sorted(extents):
        if merged and extent.start <= merged[-1].end:
            last = merged[-1]
            merged[-1] = last._replace(end=max(last.end, extent.end), score=max(last.score, extent.score))
        else:
            merged.append(extent)
    return merged


def _outside(extent: Extent, taken: Sequence[Extent]) -> Iterator[Extent]:
    """The parts of `extent` that lie in none of `taken`, which is sorted and disjoint."""
    start = extent.start
    for other in taken:
        if start < other.end and other.start < extent.end:
            if start < other.start:
                yield extent._replace(start=start, end=other.start)
            start = other.end
    if start < extent.end:
        yield extent._replace(start=start)
