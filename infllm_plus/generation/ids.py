"""A prompt's token ids, without a copy of the document that they start with."""

from array import array
from dataclasses import dataclass

import torch

from infllm_plus.text.prompt import shared_length


@dataclass(frozen=True, eq=False)
class Ids:
    """Stands for `document[:kept] + rest`. A thousand questions about one book then hold that book once."""

    document: array
    kept: int
    rest: array

    @classmethod
    def of(cls, ids: array) -> "Ids":
        return cls(ids, len(ids), ids[:0])

    def __len__(self) -> int:
        return self.kept + len(self.rest)

    def __getitem__(self, part: slice) -> array:
        start, stop, _ = part.indices(len(self))
        rest = self.rest[max(0, start - self.kept) : max(0, stop - self.kept)]
        return self.document[start : min(stop, self.kept)] + rest

    def first(self, length: int) -> "Ids":
        return Ids(self.document, min(length, self.kept), self.rest[: max(0, length - self.kept)])

    def shared_with(self, other: "Ids") -> int:
        """The length of the longest common prefix."""
        known = min(self.kept, other.kept) if self.document is other.document else 0
        end = min(len(self), len(other))
        return known + shared_length(self[known:end], other[known:end])

    def starts_with(self, other: "Ids") -> bool:
        return len(other) <= len(self) and self.shared_with(other) == len(other)


def as_tensor(values: array) -> torch.Tensor:
    return torch.frombuffer(values, dtype=torch.int32).long()
