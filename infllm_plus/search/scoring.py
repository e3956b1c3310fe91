"""From a question's queries to a score for each block. docs/method.md gives the formula and its reasons."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from infllm_plus.config import Config
from infllm_plus.index.heads import Head, Queries, context_queries, word_queries
from infllm_plus.index.keys import as_blocks
from infllm_plus.index.retriever import Indexed, Retriever

_CONTEXT_WEIGHT = 0.5  # Of the context heads' evidence, beside the word heads' 1.
_ANSWER_WEIGHT = 0.3  # Of the answer's scores in a renewal, beside the question's 1.
# A block's probability starts to count as evidence at this many times its even share.
_EVIDENCE_THRESHOLD = 20
_POOLED_BLOCKS = (3, 7)
# What a block inherits from the one before it and the one after it. An answer mostly follows the question's words.
_FROM_PREVIOUS, _FROM_NEXT = 0.5, 0.25
# Each round goes through the whole index. This many logits let a usual question scan ten million tokens in one.
_MOST_LOGITS = 1 << 24
_BUDGET_FOR_A_LOGIT = 256  # A round may hold one logit for each this many bytes of device_memory.

Centres = Mapping[Head, Tensor]  # For each word head, the question's mean query: [head_dim].


class Scores(NamedTuple):
    blocks: Tensor  # On the CPU: the evicted blocks, then those of the window. In standard deviations above the mean.
    centres: Centres


def queries_at_once(config: Config, blocks: int) -> int:
    """A selection goes through its queries in rounds, so that its memory does not grow with the text."""
    most = _MOST_LOGITS
    if isinstance(config.device_memory, int):
        most = min(most, config.device_memory // _BUDGET_FOR_A_LOGIT)
    return max(1, most // blocks)


def score_blocks(
    retriever: Retriever,
    queries: Mapping[int, Queries],
    layers: Mapping[int, Indexed],
    before: int,
    weights: Tensor | None = None,
    centres: Centres | None = None,
) -> Scores:
    """Score the evicted blocks, and the window up to the token `before`.

    `weights` say how likely each query is to belong to the question, if that is not known. An answer's few tokens
    would give poor `centres` of their own, so a renewal passes the question's.
    """
    scan, like = _Scan(retriever, queries, layers, before), next(iter(queries.values())).states
    weights = like.new_ones(like.shape[1], dtype=torch.float32) if weights is None else weights
    shares, words = weights / weights.sum(), {head: x for head, x in scan.states.items() if head.is_word_head}
    centres = centres or {head: shares.to(x.device) @ x.float() for head, x in words.items()}
    scores = _CONTEXT_WEIGHT * scan.context_evidence(weights) + scan.word_evidence(weights, centres)
    return Scores(scores.cpu(), centres)


def add_answer_scores(answer: Tensor, question: Tensor) -> Tensor:
    """A renewal's scores, written into `answer`. Blocks that the answer has pushed out have no score by `question`."""
    answer.mul_(_ANSWER_WEIGHT)[: len(question)].add_(question)
    return answer


class _Scan:
    """One set of queries against the blocks before the token `before`. A window's keys count as further blocks.

    Evidence is [blocks], in standard deviations above the mean. `weights`, [tokens], say how much each query counts.
    """

    def __init__(
        self, retriever: Retriever, queries: Mapping[int, Queries], layers: Mapping[int, Indexed], before: int
    ) -> None:
        self._retriever, self._queries, self._layers, sizes = retriever, queries, layers, retriever.sizes
        self._blocks, self.device = sizes.begun_blocks(before), next(iter(queries.values())).states.device
        self.states: dict[Head, Tensor] = {}  # The queries of this rank's heads: [tokens, head_dim].
        self._windows = {}
        for number in queries:
            if heads := retriever.heads_in(number):
                layer, keys = layers[number], layers[number].window_keys(before)
                self.states |= {head: queries[number].states[place].to(keys.device) for head, place in heads.items()}
                self._windows[number] = list(layer.index().encode(as_blocks(keys, sizes.block_size), layer.backend))

    def word_evidence(self, weights: Tensor, centres: Centres) -> Tensor:
        ropes, heads = self._retriever.ropes, [head for head in self._retriever.heads or () if head.is_word_head]
        own = {
            head: word_queries(states, centres[head], ropes[head.layer], self._queries[head.layer].scale)
            for head, states in self.states.items()
            if head.is_word_head
        }
        return self._evidence(own, len(heads), weights)

    def context_evidence(self, weights: Tensor) -> Tensor:
        ropes, heads = self._retriever.ropes, [head for head in self._retriever.heads or () if not head.is_word_head]
        trained = self._retriever.trained_window
        own = {
            head: context_queries(states, ropes[head.layer], self._queries[head.layer].scale, trained)
            for head, states in self.states.items()
            if not head.is_word_head
        }
        return self._evidence(own, len(heads), weights)

    def _evidence(self, own: Mapping[Head, Tensor], heads: int, weights: Tensor) -> Tensor:
        """`own` are this rank's scaled and rotated queries, and `heads` counts the heads of all ranks."""
        total = weights.new_zeros(self._blocks)
        for some in self._rounds(weights) if heads else ():
            logits = weights.new_zeros(self._blocks, len(weights[some]))
            for head, queries in own.items():
                layer, rounded = self._layers[head.layer], queries[some].to(self.states[head].dtype)
                logits += layer.index().logits(head, rounded, self._windows[head.layer], layer.backend).to(total)
            logits = self._retriever.sum_over_ranks(logits).div_(heads)
            found = logits.T.softmax(1).mul_(self._blocks / _EVIDENCE_THRESHOLD).log1p_()
            # A block gains from the tokens that its neighbours answer, since a passage spans several blocks.
            pooled = found.clone()
            for width in _POOLED_BLOCKS:
                pooled += max_pool1d(found, width, stride=1, padding=width // 2)
            total += (weights[some, None] * pooled).sum(0)
        total = total + _FROM_PREVIOUS * pad(total[:-1], (1, 0)) + _FROM_NEXT * pad(total[1:], (0, 1))
        deviation, mean = torch.std_mean(total, correction=0)
        return (total - mean) / deviation.clamp_min(1e-6)

    def _rounds(self, weights: Tensor) -> Iterator[slice]:
        together = queries_at_once(self._retriever.config, self._blocks)
        return (slice(first, first + together) for first in range(0, len(weights), together))
