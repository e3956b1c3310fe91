"""The vote: from the queries of several layers to one selection of blocks."""

from collections.abc import Iterable
from functools import reduce
from itertools import chain

import torch
from torch import Tensor

from infllm_plus.methods.inf_llm_plus import SpanLayer
from infllm_plus.methods.scorer import count_scorer_votes
from infllm_plus.methods.setup import Setup
from infllm_plus.methods.step import Ballot, Choice

# A fading query counts half when this many come after it, and a third when twice as many do.
_FADING_TOKENS = 16


def count_votes(setup: Setup, voters: Iterable[tuple[Ballot, SpanLayer]], fading: bool = False) -> Tensor:
    """Each evicted block's vote, on the CPU. `fading` is for queries of which only the latest may be the question."""
    if setup.config.block_scorer is not None:
        return count_scorer_votes(setup, voters)
    voters = list(voters)
    (first, _), layer = voters[0]
    assert layer.index is not None
    heads, count, _ = first.shape
    together, votes = layer.index.voters_at_once(heads), []
    for start in range(0, count, together):  # In rounds, so that a vote's memory does not grow with the text.
        support = _support(voters, slice(start, start + together))
        if fading:
            ages = count - 1 - start - torch.arange(support.shape[1], device=support.device)
            support /= 1 + ages / _FADING_TOKENS
        # The maximum, since in a sum the document's last lines would drown the question.
        votes.append(setup.sum_over_ranks(support).amax(1).cpu())
    return reduce(torch.maximum, votes)


def _support(voters: Iterable[tuple[Ballot, SpanLayer]], some: slice) -> Tensor:
    """[blocks, those queries], summed over layers and heads."""
    support: Tensor | None = None
    for (queries, scale), layer in voters:
        for products in layer.block_products(queries[:, some]):
            # Squaring lets a head that is sure outweigh many that are not.
            share = products.mul_(scale).softmax(0).square_().sum(1)
            support = share if support is None else support.add_(share.to(support.device))
    assert support is not None
    return support


def choose_blocks(votes: Tensor, topk: int) -> Choice:
    """In order of vote, the earlier on a tie, take a block and then its neighbours, up to `topk`."""
    taken: dict[int, None] = {}
    for best in torch.sort(votes, descending=True, stable=True).indices[:topk].tolist():
        taken.update(dict.fromkeys(block for block in (best, best - 1, best + 1) if 0 <= block < len(votes)))
    blocks = sorted(list(taken)[:topk])
    return Choice(tuple(blocks), tuple(votes[blocks].tolist()))


def put_best_last(choice: Choice) -> Choice:
    """Order the runs of adjacent blocks by their highest vote, since a model trusts most what stands nearest."""
    runs: list[list[tuple[int, float]]] = []
    for block, vote in zip(*choice, strict=True):
        if not runs or runs[-1][-1][0] != block - 1:
            runs.append([])
        runs[-1].append((block, vote))
    runs.sort(key=lambda run: max(vote for _, vote in run))
    return Choice(*zip(*chain.from_iterable(runs), strict=True))
