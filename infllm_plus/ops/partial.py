"""What an attention op takes and gives, and how the results for several groups of keys combine."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Band(NamedTuple):
    """Which keys a query sees. Query `i` stands at key index `offset + i`, and sees `nearest <= distance < window`."""

    offset: int
    window: int | None = None
    nearest: int = 0

    def seen_by_any(self, queries: int, keys: int) -> range:
        first = 0 if self.window is None else max(0, self.offset - self.window + 1)
        return range(first, min(keys, self.offset + queries - self.nearest))

    def seen_by_all(self, queries: int, keys: int) -> range:
        first = 0 if self.window is None else max(0, self.offset + queries - self.window)
        return range(first, min(keys, self.offset + 1 - self.nearest))

    def shifted(self, by: int) -> "Band":
        return Band(self.offset + by, self.window, self.nearest)

    def distances(self, queries: int, keys: int, device: torch.device) -> Tensor:
        positions = torch.arange(self.offset, self.offset + queries, device=device)
        return positions[:, None] - torch.arange(keys, device=device)

    def hidden(self, queries: int, keys: int, device: torch.device) -> Tensor:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(self.offset - self.nearest)
        return (seen if self.window is None else seen.triu_(self.offset - self.window + 1)).logical_not_()


class Scoring(NamedTuple):
    """How a layer turns dot products into logits. `slopes` (ALiBi) and `sinks` hold one value for each query head."""

    scale: float
    softcap: float | None = None
    slopes: Tensor | None = None
    sinks: Tensor | None = None

    def repeated(self, rows: int) -> "Scoring":
        """For the heads of several rows, one row after another."""
        slopes, sinks = (own if own is None or rows == 1 else own.repeat(rows) for own in (self.slopes, self.sinks))
        return self._replace(slopes=slopes, sinks=sinks)


class Partial(NamedTuple):
    """Attention over one group of keys. A query that sees none has output 0 and log-sum-exp minus infinity."""

    output: Tensor  # [heads, queries, head_dim]
    lse: Tensor  # [heads, queries], in float32.


Attend = Callable[[Tensor, Tensor, Tensor, Band, Scoring], Partial]  # Queries, keys and values come first.


class Group(NamedTuple):
    """Keys that share a softmax with other groups, and the queries, which each group may rotate differently."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    band: Band
    scoring: Scoring
    bias: Tensor | None = None  # Added to all of a query's logits: [heads, queries or 1]. Only ALiBi needs it.


class Attended(NamedTuple):
    """Attention over all groups. `masses` holds what the keys of each scored group received: [heads, keys]."""

    output: Tensor
    masses: list[Tensor]


def nothing_seen(queries: Tensor) -> Partial:
    return Partial(torch.zeros_like(queries), queries.new_full(queries.shape[:2], -torch.inf, dtype=torch.float32))


def merge(first: Partial, *others: Partial) -> Partial:
    """The result of one softmax over all the groups."""
    output, lse = first
    for other in others:
        share = torch.sigmoid(other.lse - lse).nan_to_num_(0.0)
        output = torch.lerp(output.float(), other.output.float(), share[..., None])
        lse = torch.logaddexp(lse, other.lse)
    return Partial(output, lse)


def with_sinks(partial: Partial, scoring: Scoring) -> Partial:
    """Add the sinks, which take probability and give no value. Call it once, after all merging."""
    if scoring.sinks is None:
        return partial
    sinks = scoring.sinks.float()[:, None]
    return Partial(partial.output * torch.sigmoid(partial.lse - sinks)[..., None], torch.logaddexp(partial.lse, sinks))
