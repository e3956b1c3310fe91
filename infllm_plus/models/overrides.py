"""Attributes that the patch sets on one model's own objects, and how to take them off again."""

from collections.abc import Callable
from functools import cached_property, partial
from inspect import Signature, signature
from typing import Any, cast

from torch import nn


class Replacement:
    """Stands in for a method of `module`. Unlike a closure, it follows its module through `copy.deepcopy`."""

    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self._inner = vars(module).get(self.method)  # accelerate, for one, may have been here first.

    @property
    def stock(self) -> Callable[..., Any]:
        return self._inner or getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __signature__(self) -> Signature:
        return signature(self.stock)  # generate() reads it to learn what the model accepts.

    def by_name(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False), **kwargs) if args else kwargs

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(self.__signature__.parameters)


class Overrides:
    def __init__(self) -> None:
        self._undoings: list[Callable[[], None]] = []  # Partials, which follow their module through `copy.deepcopy`.

    def set(self, module: nn.Module, name: str, value: Any) -> None:
        self.on_undo(partial(_take_off, module, name, value, vars(module).get(name)))
        vars(module)[name] = value

    def install(self, replacement: Replacement) -> None:
        self.set(replacement.module, replacement.method, replacement)

    def on_undo(self, undoing: Callable[[], None]) -> None:
        self._undoings.append(undoing)

    def undo(self) -> None:
        while self._undoings:
            self._undoings.pop()()


def _take_off(module: nn.Module, name: str, value: Any, previous: Any) -> None:
    if vars(module).get("_old_forward") is value:  # accelerate has since wrapped ours.
        vars(module)["_old_forward"] = cast(Replacement, value).stock
    elif previous is None:
        vars(module).pop(name, None)
    else:
        vars(module)[name] = previous
