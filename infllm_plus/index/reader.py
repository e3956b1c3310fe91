"""How indexing, calibration and a search run the model. engine/reader.py does it; this file says what they may ask."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from infllm_plus.index.heads import Queries
from infllm_plus.ops import reference
from infllm_plus.ops.partial import Band, Scoring
from infllm_plus.ops.rope import Rope

EMBEDDINGS_AT_ONCE = 2048


class States(NamedTuple):
    """What one layer computed for one row, unrotated. Under tensor parallelism it has only this rank's heads."""

    queries: Tensor  # [heads, tokens, head_dim]
    keys: Tensor  # [KV heads, prefix + tokens, head_dim]: those of any prefix, and then the row's own.
    rope: Rope
    scoring: Scoring
    window: int | None  # The layer's own sliding window.

    def last(self, tokens: int) -> Queries:
        """The queries and keys of the row's last `tokens`."""
        return Queries(self.queries[:, -tokens:], self.scoring.scale, self.keys[:, -tokens:])

    def attention(self) -> Tensor:
        """The probability that each head gives from each of the row's tokens to each key: [heads, tokens, keys]."""
        rope, count, total, device = self.rope, self.queries.shape[1], self.keys.shape[1], self.keys.device
        queries = rope.rotate(self.queries, rope.table(total - count, count, device))
        keys = rope.rotate(self.keys, rope.table(0, total, device))
        return reference.probabilities(queries, keys, Band(total - count, self.window), self.scoring)


class Reader(Protocol):
    """Each call is one pass through the model, as far as the last of `layers`, and nothing is kept after it.

    `rows` are token ids on the CPU, each [tokens]. They may differ in length, and do not see each other.
    A pass should hold no more than `most_tokens`, unless a single row is longer.
    """

    @property
    def most_tokens(self) -> int: ...

    def read(
        self, rows: Sequence[Tensor], layers: Collection[int], prefix: Tensor | None = None
    ) -> list[dict[int, States]]:
        """For each row, the states of each of `layers`. Every row follows the ids of `prefix`, which is read once."""

    def read_keys(self, rows: Sequence[Tensor], layers: Collection[int]) -> dict[int, Tensor]:
        """Only the keys, with the rows end to end: [KV heads, tokens, head_dim]. It does not wait for the device."""

    def similar_tokens(self, tokens: Sequence[int], count: int) -> list[dict[int, float]]:
        """For each of `tokens`, the `count` whose input embeddings are most like its own, with their cosines."""
