"""With its rotation switched off, a layer still multiplies by cos = 1 and sin = 0: 16 calls of torch that do nothing.

So the patch runs the attention module's own forward with one global name, `apply_rotary_pos_emb`, bound to a function
that returns its inputs. The module's class and file stay as they are.
"""

from collections.abc import Callable
from functools import cache
from inspect import signature
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from infllm_plus.models.overrides import Overrides, Replacement

_NAME = "apply_rotary_pos_emb"
# Their wrappers only rename the stock cache's keyword, or route the rotation to a kernel from the Hub.
_HARMLESS_WRAPPERS = ("transformers.utils.deprecation", "kernels.")


def skip_rotation(module: nn.Module, overrides: Overrides) -> None:
    """A module that is written in another way, or that has a forward of its own, is left alone."""
    if "forward" not in vars(module) and (forward := _without_rotation(type(module).forward)):
        overrides.install(_Unrotated(module, forward))


class _Unrotated(Replacement):
    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__(module)
        self._forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(self.module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_forward": None}  # A function is copied by its name, which is the stock forward's.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _forward=_without_rotation(type(state["module"]).forward))


@cache
def _without_rotation(forward: Any) -> Callable[..., Any] | None:
    while hasattr(forward, "__wrapped__") and forward.__globals__["__name__"].startswith(_HARMLESS_WRAPPERS):
        forward = forward.__wrapped__
    if not isinstance(forward, FunctionType) or _NAME not in forward.__code__.co_names:
        return None
    rotate = forward.__globals__.get(_NAME)
    parameters = tuple(signature(getattr(rotate, "forward", rotate)).parameters) if rotate else ()
    if parameters[:4] != ("q", "k", "cos", "sin"):
        return None
    names = forward.__globals__ | {_NAME: _as_they_are}
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _as_they_are(q: Tensor, k: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return q, k
