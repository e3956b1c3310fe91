"""A user's own block scorer in place of the built-in vote. docs/block-scorers.md is its contract."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from infllm_plus.config.scorers import find_scorer
from infllm_plus.errors import ConfigError, NotFiniteError
from infllm_plus.memory.tiers import Tiers
from infllm_plus.methods.inf_llm_plus import SpanLayer
from infllm_plus.methods.setup import Setup
from infllm_plus.methods.step import Ballot

TOKENS_IN_A_TILE = 2048


class _KeyTiles:
    """Each loop over it copies the evicted keys to the device anew, so a scorer cannot harm the store."""

    def __init__(self, tiers: Tiers, block_size: int) -> None:
        self._tiers, self._blocks = tiers, max(1, TOKENS_IN_A_TILE // block_size)

    def __iter__(self) -> Iterator[Tensor]:
        for blocks in self._tiers.store.pieces(self._blocks):
            yield self._tiers.keys_of(blocks).to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def count_scorer_votes(setup: Setup, voters: Iterable[tuple[Ballot, SpanLayer]]) -> Tensor:
    """Each evicted block's vote, on the CPU."""
    first, *others = (_layer_scores(setup, *voter) for voter in voters)
    return setup.sum_over_ranks(sum((scores.to(first.device) for scores in others), first)).amax(1).cpu()


def _layer_scores(setup: Setup, ballot: Ballot, layer: SpanLayer) -> Tensor:
    """[blocks, queries], or [blocks, 1]."""
    assert setup.config.block_scorer is not None
    number, tiers = layer.stored()
    window = tiers.keys.view()
    queries = (ballot.queries.to(window.device, torch.float32) * ballot.scale).unflatten(0, (len(window), -1))
    blocks, count = len(tiers.store), queries.shape[2]
    scores = find_scorer(setup.config.block_scorer)(queries, _KeyTiles(tiers, setup.sizes.block_size), number)

    if not isinstance(scores, Tensor) or scores.is_complex() or scores.shape not in ((blocks,), (blocks, count)):
        got = f"{scores.dtype} {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise ConfigError(
            f"block_scorer returned {got} in layer {number}. Return a real tensor of shape [blocks] or "
            f"[blocks, queries], over all tiles of the keys: here [{blocks}] or [{blocks}, {count}]."
        )
    scores = scores.detach().to(window.device, torch.float32, copy=True)
    if not scores.isfinite().all():
        if not ballot.queries.isfinite().all():
            raise NotFiniteError(f"The model computed NaN or infinity by layer {number}. Set dtype to a wider one.")
        raise NotFiniteError(
            f"block_scorer returned NaN or infinity in layer {number}. Look for a division by zero or the "
            "logarithm of zero in it, and give a block that must lose a low finite score."
        )
    return scores.reshape(blocks, -1)
