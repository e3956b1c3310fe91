"""From the blocks' scores to passages of whole sentences, for a model that reads them again."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.index.boundaries import Boundary, BoundaryBetween
from infllm_plus.memory.token_ids import TokenIds

_REACH = 2  # Blocks within which a passage's edge looks for a boundary.
# A paragraph is about one thing, so a sentence takes this share of its score from it. A long one says too little.
_PARAGRAPH_SHARE = 0.5
_LONGEST_PARAGRAPH = 320


class Segment(NamedTuple):
    """A sentence, or a block where sentences are not known."""

    start: int
    stop: int
    score: float


def choose_segments(
    scores: Tensor, sizes: Sizes, budget: int, ids: TokenIds, boundary: BoundaryBetween | None
) -> list[Segment]:
    """The best segments of the scored blocks, best first, for as long as they fit `budget` tokens."""
    ranked = torch.sort(scores, descending=True, stable=True).indices[: 2 * sizes.topk].tolist()
    blocks = [Segment(sizes.block_start(b), sizes.block_start(b + 1), float(scores[b])) for b in ranked]
    sentences = _sentences(blocks, scores, sizes, ids, boundary) if boundary else []
    return _within(budget, sentences) or _within(budget, blocks)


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


def _within(budget: int, segments: Sequence[Segment]) -> list[Segment]:
    for count, segment in enumerate(segments):
        if (budget := budget - (segment.stop - segment.start)) < 0:
            return list(segments[:count])
    return list(segments)


def _sentences(
    blocks: Sequence[Segment], scores: Tensor, sizes: Sizes, ids: TokenIds, boundary: BoundaryBetween
) -> list[Segment]:
    """The sentences that touch `blocks`, and the rest of their paragraphs, best first."""
    reach, cuts, paragraphs = _REACH * sizes.block_size, set[int](), set[tuple[int, int]]()
    kinds = _boundaries(blocks, max(reach, _LONGEST_PARAGRAPH), sizes, len(scores), ids, boundary)
    breaks = sorted(cut for cut, kind in kinds.items() if kind == Boundary.PARAGRAPH)
    for start, stop, _ in blocks:
        around = breaks[max(0, bisect_right(breaks, start) - 1) : bisect_left(breaks, stop) + 1]
        paragraphs |= {(first, last) for first, last in pairwise(around) if last - first <= _LONGEST_PARAGRAPH}
        # `max` takes the first of equals, which is the nearest.
        outwards = (range(start, start - reach - 1, -1), range(stop, stop + reach + 1))
        cuts |= {max(way, key=lambda cut: min(kinds.get(cut, 0), Boundary.SENTENCE)) for way in outwards}
    for start, stop in (*(block[:2] for block in blocks), *paragraphs):
        cuts |= {cut for cut in range(start, stop + 1) if kinds.get(cut, 0) >= Boundary.SENTENCE}

    edges, found = sorted(cuts), dict[int, Segment]()
    for start, stop, _ in blocks:
        for first, last in pairwise(edges[bisect_right(edges, start) - 1 : bisect_left(edges, stop) + 1]):
            found[first] = Segment(first, last, _mean_score(scores, sizes, first, last))
    for start, stop in paragraphs:
        shared = _PARAGRAPH_SHARE * _mean_score(scores, sizes, start, stop)
        for first, last in pairwise(edges[bisect_left(edges, start) : bisect_right(edges, stop)]):
            own = (1 - _PARAGRAPH_SHARE) * _mean_score(scores, sizes, first, last)
            found[first] = Segment(first, last, own + shared)
    return sorted(found.values(), key=lambda sentence: (-sentence.score, sentence.start))


def _boundaries(
    blocks: Sequence[Segment], reach: int, sizes: Sizes, scored: int, ids: TokenIds, boundary: BoundaryBetween
) -> dict[int, Boundary]:
    """The boundary before each token that has one, within `reach` of `blocks`. Only `scored` blocks count."""
    done, end, kinds = sizes.n_init, sizes.block_start(scored), dict[int, Boundary]()
    for start, stop, _ in sorted(blocks):
        first, last = max(done, start - reach - 1), min(end, stop + reach + 1)
        pairs = enumerate(pairwise(ids.read(first, last).tolist()), first + 1)
        kinds |= {cut: kind for cut, pair in pairs if (kind := boundary(*pair))}
        done = last - 1
    return kinds | dict.fromkeys((sizes.n_init, end), Boundary.PARAGRAPH)


def _mean_score(scores: Tensor, sizes: Sizes, start: int, stop: int) -> float:
    """Over the tokens from `start` to `stop`, each of which has its block's score."""
    touched = range((start - sizes.n_init) // sizes.block_size, -(-(stop - sizes.n_init) // sizes.block_size))
    tokens = (min(stop, sizes.block_start(b + 1)) - max(start, sizes.block_start(b)) for b in touched)
    return sum(map(mul, scores[touched.start : touched.stop].tolist(), tokens)) / (stop - start)
