"""From the blocks that the model selected to readable parts of the original text."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from infllm_plus.config import Sizes
from infllm_plus.files import Source
from infllm_plus.hf.cache import Selection

# A cut moves outwards by at most this many characters, to the best kind of boundary within reach.
REACH = 240
_BOUNDARIES = (
    re.compile(r"""[.!?]["'”’)\]]*\s+|[。！？]["”’」』）]*\s*|\n\s*\n"""),
    re.compile(r"\n"),
    re.compile(r"\s+|[，、；]"),
)


@dataclass(frozen=True)
class Passage:
    """`text` is the document's text from character `start` to `end`.

    A passage that is not `selected` was in view anyway, as the document's opening and end are; its score is 0.
    `peak` is the document's character in the middle of the passage's best block.
    """

    start: int
    end: int
    text: str
    score: float
    selected: bool = True
    source: str | None = None
    page: int | None = None
    peak: int | None = None

    @property
    def place(self) -> str:
        """Where the passage lies, in words."""
        page = None if self.page is None else f"page {self.page}"
        return ", ".join(filter(None, [self.source, page, f"characters {self.start:,} to {self.end:,}"]))


class Extent(NamedTuple):
    """A range of tokens or of characters."""

    start: int
    end: int
    score: float = 0.0
    selected: bool = False


def attended_tokens(trace: Sequence[Selection], sizes: Sizes, question_start: int) -> list[Extent]:
    """The token ranges before the question that it and its answer could attend to."""
    evicted = sizes.evicted_blocks(question_start)
    if evicted <= sizes.topk:
        return [Extent(0, question_start)]
    # A long answer pushes the question and its own start out of the window, and may then select those.
    scores = _block_scores(trace, sizes, question_start).items()
    selected = [Extent(start, min(end, question_start), score, True) for (start, end), score in scores]
    selected = [extent for extent in selected if extent.start < extent.end]
    return [*selected, Extent(0, sizes.n_init), Extent(sizes.block_start(evicted), question_start)]


def cut_passages(text: str, extents: Sequence[Extent], sources: Sequence[Source] = ()) -> list[Passage]:
    """Disjoint passages that cover the character `extents`, best first. None crosses a file or a page."""
    extents = [extent for extent in extents if extent.start < extent.end]
    widened = [
        extent._replace(start=_cut_before(text, extent.start), end=_cut_after(text, extent.end)) for extent in extents
    ]
    selected = _merge([extent for extent in widened if extent.selected])
    in_view = [part for extent in _merge([e for e in widened if not e.selected]) for part in _outside(extent, selected)]
    source_starts = [source.start for source in sources]
    passages = []
    for extent in selected + in_view:
        first, last = bisect_right(source_starts, extent.start), bisect_left(source_starts, extent.end)
        cuts = [extent.start, *source_starts[first:last], extent.end]
        for index, (start, end) in enumerate(pairwise(cuts), first - 1):
            if text[start:end].strip():
                name, page = (sources[index].name, sources[index].page) if index >= 0 else (None, None)
                peak = _peak(extents, start, end) if extent.selected else None
                passages.append(Passage(start, end, text[start:end], extent.score, extent.selected, name, page, peak))
    return sorted(passages, key=lambda passage: (not passage.selected, -passage.score, passage.start))


def _peak(blocks: Sequence[Extent], start: int, end: int) -> int | None:
    inside = [block for block in blocks if block.selected and block.start < end and start < block.end]
    best = max(inside, key=lambda block: block.score, default=None)
    return None if best is None else (max(start, best.start) + min(end, best.end)) // 2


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
