"""From a question's queries to a score for each block. docs/method.md gives the formula and its reasons."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from infllm_plus.config import Config
from infllm_plus.index.heads import Head, Queries, context_queries, word_queries
from infllm_plus.index.retriever import Indexed, Retriever
from infllm_plus.search.question import question_weights

_CONTEXT_WEIGHT = 0.5
# A block's probability starts to count as evidence at this many times its even share.
_EVIDENCE_THRESHOLD = 20
_POOLED_BLOCKS = (3, 7)
# What a block inherits from the one before it and the one after it. An answer mostly follows the question's words.
_FROM_PREVIOUS, _FROM_NEXT = 0.5, 0.25
# The best block of a second hop gets this share of the best score, so the question's own finds stay ahead of it.
_HOP_SHARE = 0.6
_MOST_LOGITS = 1 << 20
# Each round unpacks the whole index, which is slow on a CPU. There, a usual question scans ten million tokens in one.
_CPU_FACTOR = 16
_BUDGET_FOR_A_LOGIT = 256  # A round may hold one logit for each this many bytes of device_memory.

Centres = Mapping[Head, Tensor]  # For each word head, the question's mean query: [head_dim].


class Scores(NamedTuple):
    blocks: Tensor  # On the CPU: the evicted blocks, then those of the window. In standard deviations above the mean.
    centres: Centres


def queries_at_once(config: Config, blocks: int, on_cpu: bool) -> int:
    """A selection goes through its queries in rounds, so that its memory does not grow with the text."""
    most = _MOST_LOGITS * (_CPU_FACTOR if on_cpu else 1)
    if isinstance(config.device_memory, int):
        most = min(most, config.device_memory // _BUDGET_FOR_A_LOGIT)
    return max(1, most // blocks)


def score_blocks(
    retriever: Retriever,
    queries: Mapping[int, Queries],
    layers: Mapping[int, Indexed],
    before: int,
    start_is_known: bool = True,
    centres: Centres | None = None,
) -> Scores:
    """Score the evicted blocks, and the window up to the token `before`.

    Unless the question's start is known, only the last of the `queries` may belong to it. An answer's few tokens
    would give poor `centres` of their own, so a renewal passes the question's.
    """
    scan, like = _Scan(retriever, queries, layers, before), next(iter(queries.values())).states
    weights = (
        like.new_ones(like.shape[1], dtype=torch.float32) if start_is_known else question_weights(retriever, queries)
    )
    shares, words = weights / weights.sum(), {head: x for head, x in scan.states.items() if head.is_word_head}
    means = centres or {head: shares.to(x.device) @ x.float() for head, x in words.items()}

    def for_context(head: Head) -> Tensor:
        rope, scale = retriever.ropes[head.layer], queries[head.layer].scale
        return context_queries(scan.states[head], rope, scale, retriever.trained_window)

    def for_words(head: Head) -> Tensor:
        return word_queries(scan.states[head], means[head], retriever.ropes[head.layer], queries[head.layer].scale)

    scores = _CONTEXT_WEIGHT * scan.evidence(for_context, weights, of_word_heads=False)
    return Scores((scores + scan.evidence(for_words, weights, of_word_heads=True)).cpu(), means)


def add_second_hop(
    retriever: Retriever,
    queries: Mapping[int, Queries],
    layers: Mapping[int, Indexed],
    scores: Tensor,
    is_new: Tensor,
    source: range,
) -> Tensor:
    """`scores`, raised for the blocks that share rare words with the passage that `queries` come from.

    `is_new`, [tokens], marks the passage's tokens that the question lacks. The blocks of `source` lie in or beside the
    passage, and would match it best of all, so they are left out.
    """
    scan = _Scan(retriever, queries, layers, retriever.sizes.block_start(len(scores)))

    def for_words(head: Head) -> Tensor:
        states = scan.states[head]
        return word_queries(states, states.float().mean(0), retriever.ropes[head.layer], queries[head.layer].scale)

    weights = is_new.to(next(iter(queries.values())).states.device, torch.float32)
    # Squaring favours one name that occurs in few places over many common words.
    linked = scan.evidence(for_words, weights, of_word_heads=True, left_out=source, power=2).cpu()
    raised = linked * (_HOP_SHARE * scores.max() / linked.max().clamp_min(1e-6))
    return scores.where(linked <= 0, scores.maximum(raised))


class _Scan:
    """One selection's view of the indexes, with the window encoded as further blocks."""

    def __init__(
        self, retriever: Retriever, queries: Mapping[int, Queries], layers: Mapping[int, Indexed], before: int
    ) -> None:
        self._retriever, self._layers, sizes = retriever, layers, retriever.sizes
        self._blocks = -(-(before - sizes.n_init) // sizes.block_size)
        self.states: dict[Head, Tensor] = {}  # This rank's heads: [tokens, head_dim].
        self._windows = {}
        for number in queries:
            if heads := retriever.heads_in(number):
                layer, keys = layers[number], layers[number].window_keys(before)
                self.states |= {head: queries[number].states[place].to(keys.device) for head, place in heads.items()}
                self._windows[number] = list(layer.index().encode(_as_blocks(keys, sizes.block_size), layer.backend))

    def evidence(
        self,
        prepare: Callable[[Head], Tensor],
        weights: Tensor,
        of_word_heads: bool,
        left_out: range = range(0),
        power: int = 1,
    ) -> Tensor:
        """The standardised evidence of one kind of head, [blocks], with a weight for each query."""
        total = weights.new_zeros(self._blocks)
        heads = [head for head in self._retriever.heads or () if head.is_word_head == of_word_heads]
        own = {head: prepare(head).to(self.states[head].dtype) for head in heads if head in self.states}
        for some in self._rounds(weights) if heads else ():
            logits = weights.new_zeros(self._blocks, len(weights[some]))
            for head, queries in own.items():
                layer = self._layers[head.layer]
                logits += layer.index().logits(head, queries[some], self._windows[head.layer], layer.backend).to(total)
            logits = self._retriever.sum_over_ranks(logits).div_(len(heads))
            logits[left_out.start : left_out.stop].fill_(torch.finfo(logits.dtype).min)
            found = logits.T.softmax(1).mul_(self._blocks / _EVIDENCE_THRESHOLD).log1p_().pow_(power)
            # A block gains from the tokens that its neighbours answer, since a passage spans several blocks.
            pooled = found.clone()
            for width in _POOLED_BLOCKS:
                pooled += max_pool1d(found, width, stride=1, padding=width // 2)
            total += (weights[some, None] * pooled).sum(0)
        total = total + _FROM_PREVIOUS * pad(total[:-1], (1, 0)) + _FROM_NEXT * pad(total[1:], (0, 1))
        deviation, mean = torch.std_mean(total, correction=0)
        return (total - mean) / deviation.clamp_min(1e-6)

    def _rounds(self, weights: Tensor) -> Iterator[slice]:
        together = queries_at_once(self._retriever.config, self._blocks, weights.is_cpu)
        return (slice(first, first + together) for first in range(0, len(weights), together))


def _as_blocks(keys: Tensor, size: int) -> Tensor:
    """[blocks, KV heads, size, head_dim]. A short last block repeats its last key, which changes no maximum."""
    blocks = -(-keys.shape[1] // size)
    filling = keys[:, -1:].repeat(1, blocks * size - keys.shape[1], 1)
    return torch.cat([keys, filling], 1).unflatten(1, (blocks, size)).transpose(0, 1)
