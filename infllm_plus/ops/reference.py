"""Attention in plain float32, tile by tile. It runs anywhere, and every other backend is checked against it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from infllm_plus.ops.partial import Band, Partial, Scoring, merge, nothing_seen

# Logits in one tile: few enough to stay in a CPU's cache, many enough to keep a GPU busy.
_CPU_TILE = 1 << 19
_ACCELERATOR_TILE = 1 << 25


def attend(queries: Tensor, keys: Tensor, values: Tensor, band: Band, scoring: Scoring) -> Partial:
    result = nothing_seen(queries)
    for tile, logits in _logit_tiles(queries, keys, band, scoring):
        lse = logits.logsumexp(-1)
        weights = logits.sub_(lse.nan_to_num(neginf=0.0)[..., None]).exp_()
        output = weights.view(keys.shape[0], -1, weights.shape[-1]) @ values[:, tile].float()
        result = merge(result, Partial(output.view(queries.shape), lse))
    return result


def received_mass(queries: Tensor, keys: Tensor, band: Band, scoring: Scoring, lse: Tensor) -> Tensor:
    """The probability that each key received, summed over queries: [heads, keys]. `lse` covers the whole softmax."""
    mass = lse.new_zeros(queries.shape[0], keys.shape[1])
    for tile, logits in _logit_tiles(queries, keys, band, scoring):
        mass[:, tile] = logits.sub_(lse[..., None]).exp_().sum(1)
    return mass


def probabilities(queries: Tensor, keys: Tensor, band: Band, scoring: Scoring) -> Tensor:
    """The whole attention matrix, [heads, queries, keys], for a few queries. Under sinks a row sums to less than 1."""
    logits = queries.new_full((*queries.shape[:2], keys.shape[1]), -torch.inf, dtype=torch.float32)
    for tile, own in _logit_tiles(queries, keys, band, scoring):
        logits[..., tile] = own
    lse = logits.logsumexp(-1, keepdim=True)
    return logits.sub_(lse if scoring.sinks is None else lse.logaddexp(scoring.sinks.float()[:, None, None])).exp_()


def numbers_in_a_tile(on_cpu: bool) -> int:
    return _CPU_TILE if on_cpu else _ACCELERATOR_TILE


def tile_width(queries: int, on_cpu: bool) -> int:
    """The keys in one tile, for that many queries over all heads."""
    return max(64, numbers_in_a_tile(on_cpu) // queries)


def _logit_tiles(queries: Tensor, keys: Tensor, band: Band, scoring: Scoring) -> Iterator[tuple[slice, Tensor]]:
    heads, count, head_dim = queries.shape
    grouped = (queries.float() * scoring.scale).reshape(keys.shape[0], -1, head_dim)
    width = tile_width(heads * count, queries.is_cpu)
    seen = band.seen_by_any(count, keys.shape[1])
    for first in seen[::width]:
        size = min(width, seen.stop - first)
        tile, tile_band = slice(first, first + size), band.shifted(-first)
        logits = (grouped @ keys[:, tile].float().mT).view(heads, count, size)
        if scoring.softcap is not None:
            logits.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
        if scoring.slopes is not None:
            logits -= scoring.slopes[:, None, None] * tile_band.distances(count, size, logits.device)
        if len(tile_band.seen_by_all(count, size)) < size:
            logits.masked_fill_(tile_band.hidden(count, size, logits.device), -torch.inf)
        yield tile, logits
