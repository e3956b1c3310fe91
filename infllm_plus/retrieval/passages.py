"""From the blocks' scores to passages of whole sentences, for a model that reads them again."""

from collections.abc import Sequence
from itertools import pairwise
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.boundaries import Boundary, BoundaryBetween
from infllm_plus.config import Sizes
from infllm_plus.memory.token_ids import TokenIds

_REACH = 2  # Blocks within which a passage's edge looks for a boundary.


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
    """The sentences that touch `blocks`, best first. Each has the mean score of its tokens."""
    size, end, cuts = sizes.block_size, sizes.block_start(len(scores)), set[int]()
    for start, stop, _ in blocks:
        first, last = max(sizes.n_init, start - _REACH * size), min(end, stop + _REACH * size)
        kinds = dict(enumerate((boundary(*pair) for pair in pairwise(ids.read(first, last).tolist())), first + 1))
        kinds |= {edge: Boundary.SENTENCE for edge in (first, last) if edge in (sizes.n_init, end)}
        cuts |= {cut for cut in range(start, stop) if kinds.get(cut) == Boundary.SENTENCE}
        # `max` takes the first of equals, which is the nearest.
        outwards = (range(start, first - 1, -1), range(stop, last + 1))
        cuts |= {max(way, key=lambda cut: kinds.get(cut, 0)) for way in outwards}
    wanted, sentences = {(start - sizes.n_init) // size for start, _, _ in blocks}, []
    for start, stop in pairwise(sorted(cuts)):
        touched = range((start - sizes.n_init) // size, -(-(stop - sizes.n_init) // size))
        if len(touched) <= 2 * _REACH + 1 and not wanted.isdisjoint(touched):
            tokens = (min(stop, sizes.block_start(b + 1)) - max(start, sizes.block_start(b)) for b in touched)
            total = sum(map(mul, scores[touched.start : touched.stop].tolist(), tokens))
            sentences.append(Segment(start, stop, total / (stop - start)))
    return sorted(sentences, key=lambda sentence: -sentence.score)
