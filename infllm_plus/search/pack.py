"""From the blocks' scores to whole sentences, best first, within a budget of tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.index.boundaries import Boundary, BoundaryBetween
from infllm_plus.index.index import Index
from infllm_plus.memory.token_ids import TokenIds

_REACH = 2  # Blocks within which a sentence's edge is looked for.
# A paragraph is about one thing, so a sentence takes this share of its score from it. A long one says too little.
_PARAGRAPH_SHARE = 0.5
_LONGEST_PARAGRAPH = 320


class Segment(NamedTuple):
    """The tokens from `start` to `stop`: a sentence, or a block where sentences are not known."""

    start: int
    stop: int
    score: float


class _Blocks(NamedTuple):
    """The blocks that cover the tokens `within`. The initial tokens lie in no block, and count as part of the first."""

    scores: Tensor
    sizes: Sizes
    within: range

    def segment(self, block: int) -> Segment:
        start = max(self.within.start, self.sizes.block_start(block) if block else 0)
        return Segment(start, min(self.within.stop, self.sizes.block_start(block + 1)), float(self.scores[block]))

    def best(self, count: int) -> list[Segment]:
        first = self.sizes.whole_blocks(self.within.start)
        ranked = torch.sort(self.scores[first:], descending=True, stable=True).indices[:count]
        return [self.segment(first + block) for block in ranked.tolist()]

    def mean_score(self, start: int, stop: int) -> float:
        """Over the tokens from `start` to `stop`, each of which has its block's score."""
        touched = map(self.segment, range(self.sizes.whole_blocks(start), max(1, self.sizes.begun_blocks(stop))))
        return sum(own.score * (min(stop, own.stop) - max(start, own.start)) for own in touched) / (stop - start)


def pack(index: Index, scores: Tensor, within: range, tokens: int, boundary: BoundaryBetween | None) -> list[Segment]:
    """The best segments among the tokens `within`, for as long as they fit `tokens`. `scores` are [blocks].

    If the best sentence alone is too long, they are blocks. If the best block is too, it is cut short.
    """
    sizes = index.retriever.sizes
    blocks = _Blocks(scores, sizes, within)
    best = blocks.best(2 * max(sizes.topk, tokens // sizes.block_size))
    sentences = _sentences(best, blocks, index.ids, boundary) if boundary else []
    return _fitting(sentences, tokens) or _fitting(best, tokens) or [best[0]._replace(stop=best[0].start + tokens)]


def join_segments(segments: Sequence[Segment], best_last: bool) -> list[range]:
    """Adjacent segments make one passage. A model trusts most what stands nearest, so the best may come last."""
    passages: list[Segment] = []
    for segment in sorted(segments):
        if passages and passages[-1].stop == segment.start:
            segment = Segment(passages[-1].start, segment.stop, max(passages.pop().score, segment.score))
        passages.append(segment)
    if best_last:
        passages.sort(key=lambda passage: passage.score)
    return [range(start, stop) for start, stop, _ in passages]


def _fitting(segments: Sequence[Segment], tokens: int) -> list[Segment]:
    for count, segment in enumerate(segments):
        if (tokens := tokens - (segment.stop - segment.start)) < 0:
            return list(segments[:count])
    return list(segments)


def _sentences(best: Sequence[Segment], blocks: _Blocks, ids: TokenIds, boundary: BoundaryBetween) -> list[Segment]:
    """The sentences that touch the `best` blocks, and the rest of their paragraphs, best first."""
    reach, cuts, paragraphs = _REACH * blocks.sizes.block_size, set[int](), set[tuple[int, int]]()
    kinds = _boundaries(best, max(reach, _LONGEST_PARAGRAPH), blocks.within, ids, boundary)
    breaks = sorted(cut for cut, kind in kinds.items() if kind == Boundary.PARAGRAPH)
    for start, stop, _ in best:
        around = breaks[max(0, bisect_right(breaks, start) - 1) : bisect_left(breaks, stop) + 1]
        paragraphs |= {(first, last) for first, last in pairwise(around) if last - first <= _LONGEST_PARAGRAPH}
        # `max` takes the first of equals, which is the nearest.
        outwards = (range(start, start - reach - 1, -1), range(stop, stop + reach + 1))
        cuts |= {max(way, key=lambda cut: min(kinds.get(cut, 0), Boundary.SENTENCE)) for way in outwards}
    for start, stop in (*(block[:2] for block in best), *paragraphs):
        cuts |= {cut for cut in range(start, stop + 1) if kinds.get(cut, 0) >= Boundary.SENTENCE}

    edges, found = sorted(cuts), dict[int, Segment]()
    for start, stop, _ in best:
        for first, last in pairwise(edges[bisect_right(edges, start) - 1 : bisect_left(edges, stop) + 1]):
            found[first] = Segment(first, last, blocks.mean_score(first, last))
    for start, stop in paragraphs:
        shared = _PARAGRAPH_SHARE * blocks.mean_score(start, stop)
        for first, last in pairwise(edges[bisect_left(edges, start) : bisect_right(edges, stop)]):
            found[first] = Segment(first, last, (1 - _PARAGRAPH_SHARE) * blocks.mean_score(first, last) + shared)
    return sorted(found.values(), key=lambda sentence: (-sentence.score, sentence.start))


def _boundaries(
    blocks: Sequence[Segment], reach: int, within: range, ids: TokenIds, boundary: BoundaryBetween
) -> dict[int, Boundary]:
    """The boundary before each token that has one, up to `reach` tokens from any of `blocks`."""
    done, kinds = within.start, dict[int, Boundary]()
    for start, stop, _ in sorted(blocks):
        first, last = max(done, start - reach - 1), min(within.stop, stop + reach + 1)
        pairs = enumerate(pairwise(ids.read(first, last).tolist()), first + 1)
        kinds |= {cut: kind for cut, pair in pairs if (kind := boundary(*pair))}
        done = last - 1
    return kinds | dict.fromkeys((within.start, within.stop), Boundary.PARAGRAPH)
