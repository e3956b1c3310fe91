"""The tokens that the whole model has in view under `reread`, and the model's own cache of them."""

from collections.abc import Iterator
from copy import copy, deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.memory.token_ids import TokenIds


class View(NamedTuple):
    """The tokens of `lead`, and then all from the position `window` on, at consecutive positions."""

    lead: tuple[range, ...] = ()
    window: int = 0

    def length(self, position: int) -> int:
        """With the tokens before `position`."""
        return sum(map(len, self.lead)) + position - self.window

    def ids(self, ids: TokenIds, position: int) -> Tensor:
        return torch.cat([ids.read(part.start, part.stop) for part in (*self.lead, range(self.window, position))])


class ViewCache:
    """`stock` holds the first `length` tokens of `view`. It can always be dropped, and made again from the ids."""

    def __init__(self, view: View | None = None) -> None:
        self.view, self.length = view, 0
        self.stock: Any = None

    def take(self) -> tuple[Any, int]:
        """Hand the stock cache to a pass. If that fails halfway, none that is half updated is left here."""
        taken, self.stock, self.length = (self.stock, self.length), None, 0
        return taken

    def can_crop(self, length: int) -> bool:
        """Sliding and recurrent layers have forgotten what they would need."""
        return length >= self.length or all(type(layer).__name__ == "DynamicLayer" for layer in self.stock.layers)

    def crop(self, length: int) -> None:
        if not (length and self.can_crop(length)):
            self.take()
        elif length < self.length:
            self.stock.crop(length - self.length)
            self.length = length

    def fork(self) -> "ViewCache":
        twin = copy(self)
        twin.stock = deepcopy(self.stock)
        return twin

    def held(self) -> Iterator[Held]:
        for layer in self.stock.layers if self.stock is not None else ():
            for value in vars(layer).values():
                parts = value.values() if isinstance(value, dict) else [value]
                yield from (Held(part, on_device=True) for part in parts if isinstance(part, Tensor) and part.ndim)
