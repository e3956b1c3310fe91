"""A user's own block scorer in place of the built-in one. docs/block-scorers.md is its contract."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from infllm_plus.config.scorers import find_scorer
from infllm_plus.errors import ConfigError, NotFiniteError
from infllm_plus.index.heads import Queries
from infllm_plus.index.retriever import Retriever, Searchable

TOKENS_IN_A_TILE = 2048


class _KeyTiles:
    """Each loop over it copies the evicted keys to the device anew, so a scorer cannot harm the store."""

    def __init__(self, layer: Searchable, block_size: int) -> None:
        self._layer, self._blocks = layer, max(1, TOKENS_IN_A_TILE // block_size)

    def __iter__(self) -> Iterator[Tensor]:
        for keys in self._layer.evicted_keys(self._blocks):
            yield keys.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def ask_scorer(
    retriever: Retriever, queries: Mapping[int, Queries], layers: Mapping[int, Searchable], blocks: int
) -> Tensor:
    """The score of each of the evicted `blocks`, on the CPU."""
    first, *others = (
        _scores(retriever, number, queries[number], layers[number], blocks) for number in retriever.layers
    )
    return retriever.sum_over_ranks(sum((scores.to(first.device) for scores in others), first)).amax(1).cpu()


def _scores(retriever: Retriever, number: int, queries: Queries, layer: Searchable, blocks: int) -> Tensor:
    """[blocks, queries], or [blocks, 1]."""
    assert retriever.config.block_scorer is not None
    rope, sizes, like = retriever.ropes[number], retriever.sizes, layer.window_keys(0)
    far = rope.rotate(queries.states.to(like.device), rope.table_against_unrotated(sizes.n_local - 1, like.device))
    grouped, count = (far.float() * queries.scale).unflatten(0, (len(like), -1)), far.shape[1]
    scores = find_scorer(retriever.config.block_scorer)(grouped, _KeyTiles(layer, sizes.block_size), number)

    if not isinstance(scores, Tensor) or scores.is_complex() or scores.shape not in ((blocks,), (blocks, count)):
        got = f"{scores.dtype} {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise ConfigError(
            f"block_scorer returned {got} in layer {number}. Return a real tensor of shape [blocks] or "
            f"[blocks, queries], over all tiles of the keys: here [{blocks}] or [{blocks}, {count}]."
        )
    scores = scores.detach().to(like.device, torch.float32, copy=True)
    if not scores.isfinite().all():
        if not far.isfinite().all():
            raise NotFiniteError(f"The model computed NaN or infinity by layer {number}. Set dtype to a wider one.")
        raise NotFiniteError(
            f"block_scorer returned NaN or infinity in layer {number}. Look for a division by zero or the "
            "logarithm of zero in it, and give a block that must lose a low finite score."
        )
    return scores.reshape(blocks, -1)
