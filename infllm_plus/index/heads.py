"""Retrieval heads, their two kinds, and choosing them from the results of calibration."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.ops.rope import Rope

WORD_HEADS = 2
CONTEXT_HEADS = 3
MOST_HEADS = WORD_HEADS + CONTEXT_HEADS
NULL_QUERIES = 64
# A head whose strength is under this share of the best one's only adds noise.
_WEAKEST_SHARE = 0.2
_LONGEST_AVERAGED_DISTANCE = 4096


class Queries(NamedTuple):
    """One layer's retrieval queries, unrotated, and the factor that turns their products with keys into logits."""

    states: Tensor  # [heads, tokens, head_dim]
    scale: float
    keys: Tensor | None = None  # [KV heads, tokens, head_dim], for finding where a question starts among these tokens.


def join_queries(parts: Iterable[Queries]) -> Queries:
    *earlier, last = parts  # After a crop, the earlier ones may be on the host.
    if not earlier:
        return last
    return Queries(torch.cat([*(part.states.to(last.states.device) for part in earlier), last.states], 1), last.scale)


@dataclass(frozen=True)
class Head:
    """A query head that helps to select blocks.

    A *word head* matches the question's words wherever they stand. A *context head* matches what a passage is about,
    but also favours some blocks whatever is asked. Its `null_queries`, [NULL_QUERIES, head_dim], ask for nothing,
    and so measure that bias. They are already scaled and rotated.
    """

    layer: int
    number: int
    null_queries: Tensor | None = field(default=None, compare=False, repr=False)
    _placed: dict[object, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def null_queries_like(self, keys: Tensor) -> Tensor:
        """[1, NULL_QUERIES, head_dim]. They are copied once, since a copy makes the host wait for the device."""
        if (place := (keys.device, keys.dtype)) not in self._placed and self.null_queries is not None:
            self._placed[place] = self.null_queries.to(*place)[None]
        return self._placed[place]

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.number}"

    @property
    def is_word_head(self) -> bool:
        return self.null_queries is None


class HeadGrade(NamedTuple):
    """How well a head did in calibration: the probability that it gave the right block, as each kind of head."""

    layer: int
    number: int
    as_word_head: float
    as_context_head: float

    @property
    def is_word_head(self) -> bool:
        return self.as_word_head > self.as_context_head

    @property
    def strength(self) -> float:
        return max(self.as_word_head, self.as_context_head)


def best_heads(grades: Sequence[HeadGrade], times: int = 1) -> list[HeadGrade]:
    """The heads to select with, or `times` as many."""
    weakest = _WEAKEST_SHARE * max(grade.strength for grade in grades)
    useful = [grade for grade in grades if grade.strength >= weakest]
    words, contexts = ([grade for grade in useful if grade.is_word_head == kind] for kind in (True, False))
    # Of those that gain most from losing their mean query, take the earliest. Later ones mostly copy what follows
    # a word, and do worse on real questions.
    words = sorted(words, key=lambda grade: grade.as_context_head - grade.as_word_head)[: 3 * WORD_HEADS * times]
    words.sort(key=lambda grade: grade.layer)
    # A context head loses rank for also doing well as a word head, since the word heads cover that already.
    contexts.sort(key=lambda grade: grade.as_word_head / 3 - grade.as_context_head)
    return sorted(words[: WORD_HEADS * times] + contexts[: CONTEXT_HEADS * times])


def word_queries(states: Tensor, centre: Tensor, rope: Rope, scale: float) -> Tensor:
    """`(states - centre) * scale`, [..., tokens, head_dim]. The mean query only says how far back to look."""
    return rope.rotate((states.float() - centre) * scale, rope.table_against_unrotated(0, states.device))


def context_queries(states: Tensor, rope: Rope, scale: float, trained_window: int) -> Tensor:
    """The mean of `states` rotated to every distance. It keeps the low-frequency channels, which carry content."""
    distances = max(1, min(_LONGEST_AVERAGED_DISTANCE, trained_window // 2))
    return rope.rotate(states.float() * scale, rope.mean_table_against_unrotated(distances, states.device))
