"""The vote: from the queries of several layers to a score for each block."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from infllm_plus.methods.inf_llm_plus import SpanLayer
from infllm_plus.methods.scorer import count_scorer_votes
from infllm_plus.methods.setup import Setup
from infllm_plus.methods.step import Ballot

# A fading query counts half when this many come after it, and a third when twice as many do.
_FADING_TOKENS = 16


class Count(NamedTuple):
    """Both are on the CPU. `agreement` is counted only on request, and never by a user's block scorer."""

    votes: Tensor  # For each evicted block, what its keenest query gave it.
    agreement: Tensor | None = None  # For those and the window's, what all queries gave it or a neighbour.


def count_votes(
    setup: Setup,
    voters: Iterable[tuple[Ballot, SpanLayer]],
    before: int,
    fading: bool = False,
    are_initial: bool = False,
    with_agreement: bool = False,
) -> Count:
    """The window competes up to the token `before`.

    `fading` is for queries of which only the latest may be the question. Those that `are_initial` would find
    themselves among the initial tokens, which then do not compete.
    """
    if setup.config.block_scorer is not None:
        return Count(count_scorer_votes(setup, voters))
    voters = list(voters)
    (first, _), layer = voters[0]
    assert layer.index is not None
    heads, queries, _ = first.shape
    together, votes, agreements = layer.index.voters_at_once(heads, setup.sizes), [], []
    for at in range(0, queries, together):  # In rounds, so that a vote's memory does not grow with the text.
        support = setup.sum_over_ranks(_support(setup, voters, slice(at, at + together), before, are_initial))
        ages = queries - 1 - at - torch.arange(support.shape[1], device=support.device)
        weights = 1 / (1 + ages / _FADING_TOKENS) if fading else 1
        # The maximum, since in a sum the document's last lines would drown the question.
        votes.append((support * weights)[: layer.index.blocks].amax(1).cpu())
        if with_agreement:  # For that reason they fade twice in this sum.
            if fading:  # An instruction that is given before and after the text would agree with itself.
                support[: setup.sizes.initial_blocks] = 0
            agreements.append(max_pool1d(support.mul_(weights**2).T, 3, stride=1, padding=1).sum(0).cpu())
    return Count(reduce(torch.maximum, votes), reduce(torch.add, agreements) if with_agreement else None)


def _support(
    setup: Setup, voters: Iterable[tuple[Ballot, SpanLayer]], some: slice, before: int, are_initial: bool
) -> Tensor:
    """[evicted blocks and the window's, those queries], summed over layers and heads."""
    support: Tensor | None = None
    for (queries, scale), layer in voters:
        for products in layer.block_products(queries[:, some], before):
            kept = len(products) - setup.sizes.initial_blocks
            rivals = products[:kept] if are_initial else products
            # Squaring lets a head that is sure outweigh many that are not.
            share = rivals.mul_(scale).softmax(0)[:kept].square_().sum(1)
            support = share if support is None else support.add_(share.to(support.device))
    assert support is not None
    return support
