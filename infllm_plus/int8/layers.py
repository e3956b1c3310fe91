"""Which of a model's layers go to 8 bits."""

from typing import Any

from torch import nn

from infllm_plus.int8.kernels import Kernel
from infllm_plus.int8.linear import Int8Linear, Stack
from infllm_plus.int8.rounding import SMALLEST_GROUP, group_size

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_ROUTERS = ("gate", "router", "shared_expert_gate")  # They are tiny, and rounding would change which experts run.


def suits(name: str, module: nn.Module) -> bool:
    """A subclass of `nn.Linear` may compute something else, so it stays as it is."""
    is_router = any(part in _ROUTERS for part in name.split("."))
    return type(module) is nn.Linear and group_size(module.in_features) >= SMALLEST_GROUP and not is_router


def tied_modules(model: Any) -> set[str]:
    return {name.removesuffix(".weight") for pair in model.all_tied_weights_keys.items() for name in pair}


def replace_linears(model: Any, kernel: type[Kernel]) -> None:
    """Put an `Int8Linear` in the place of each layer that suits it. The weights may be loaded before or after."""
    tied = tied_modules(model)
    for prefix, parent in list(model.named_modules()):
        path = f"{prefix}." if prefix else ""
        linears = {name: child for name, child in parent.named_children() if suits(path + name, child)}
        for names in _stacks(linears):
            stack = Stack(kernel, [linears[name].out_features for name in names])
            for place, name in enumerate(names):
                setattr(parent, name, Int8Linear(linears[name], stack, place, is_tied=path + name in tied))


def _stacks(linears: dict[str, nn.Linear]) -> list[tuple[str, ...]]:
    stacks: list[tuple[str, ...]] = [
        names
        for names in _SAME_INPUT
        if set(names) <= linears.keys() and len({linears[name].in_features for name in names}) == 1
    ]
    return stacks + [(name,) for name in linears if not any(name in names for names in stacks)]
