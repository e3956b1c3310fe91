"""The last step of a search: from the sentences' scores to the best of them within a budget of tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from infllm_plus.index.words import Words

_TRIED_FOR_THE_REST = 8  # Once a sentence is too long for what is left of the budget, this many more are tried.


class Segment(NamedTuple):
    """The tokens from `start` to `stop`: a sentence, or the part of one that was searched."""

    start: int
    stop: int
    score: float


def best_sentences(words: Words, scores: np.ndarray, tokens: int) -> np.ndarray:
    """The numbers of those that fit `tokens`, best first and the earlier on a tie. A score of 0 is never taken."""
    found = np.flatnonzero((scores > 0) & (words.lengths > 0))
    ranked = found[np.argsort(-scores[found], kind="stable")]
    taken = fitting(words.lengths[ranked[: tokens + _TRIED_FOR_THE_REST]].tolist(), tokens)
    return ranked[taken] if taken else ranked[:1]


def fitting(lengths: Sequence[int], tokens: int) -> list[int]:
    """Which of the ranked `lengths` to take: the first for as long as they fit, and of the next few any that do."""
    taken, count = list[int](), bisect_right(list(accumulate(lengths)), tokens)
    for number, length in enumerate(lengths[: count + _TRIED_FOR_THE_REST] if count else ()):
        if length <= tokens:
            taken.append(number)
            tokens -= length
    return taken


def pack(words: Words, scores: np.ndarray, tokens: int) -> list[Segment]:
    """Best first. If the best sentence alone is too long, it is cut short."""
    best = best_sentences(words, scores, tokens) if tokens > 0 else np.empty(0, int)
    starts = words.edges[best]
    stops = starts + words.lengths[best].clip(max=min(tokens, int(words.edges[-1])))  # A budget may overflow int64.
    return list(map(Segment, starts.tolist(), stops.tolist(), scores[best].tolist()))


def merge_segments(asked: Sequence[Segment], answered: Sequence[Segment], tokens: int) -> list[Segment]:
    """A renewal's segments within `tokens`: those found for the answer, and the question's best in the room left.

    The answer's rank just below the question's, so that the best passage keeps its place nearest to the question.
    """
    scale = asked[-1].score / (2 * answered[0].score) if asked and answered else 1.0
    new = [own for own in answered if not any(own.start < o.stop and o.start < own.stop for o in asked)]
    segments = [*(own._replace(score=own.score * scale) for own in new), *asked]
    totals = accumulate(own.stop - own.start for own in segments)
    return [own for own, total in zip(segments, totals, strict=True) if total <= tokens]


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
