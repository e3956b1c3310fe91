"""Which of a model's layers go to 8 bits."""

from collections import Counter
from typing import Any

from torch import nn

from infllm_plus.int8.kernels import Kernel
from infllm_plus.int8.linear import Int8Linear, Stack, TiedInt8Linear
from infllm_plus.int8.packing import Packer
from infllm_plus.int8.rounding import SMALLEST_GROUP, group_size

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_ROUTERS = ("gate", "router", "shared_expert_gate")  # They are tiny, and rounding would change which experts run.


def suits(name: str, module: nn.Module) -> bool:
    """A subclass of `nn.Linear` may compute something else, so it stays as it is."""
    return type(module) is nn.Linear and group_size(module.in_features) >= SMALLEST_GROUP and not _is_router(name)


def tied_modules(model: Any) -> set[str]:
    return {name.removesuffix(".weight") for pair in model.all_tied_weights_keys.items() for name in pair}


def unquantized_share(model: nn.Module) -> tuple[float, list[str]]:
    """After `replace_linears`: the share of multiplied weights left in floating point, and their layers' names."""
    total, left = 0, Counter[str]()
    for name, module in model.named_modules():
        if isinstance(module, Int8Linear):
            total += module.in_features * module.out_features
        elif not isinstance(module, nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d) and not _is_router(name):
            size = sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim > 1)
            left[name.rpartition(".")[2]] += size
    return left.total() / max(1, total + left.total()), sorted(+left)


def replace_linears(model: Any, kernel: type[Kernel], packer: Packer) -> None:
    """Put an `Int8Linear` in the place of each layer that suits it. Call it before the weights are loaded."""
    tied = tied_modules(model)
    for prefix, parent in list(model.named_modules()):
        path = f"{prefix}." if prefix else ""
        linears = {name: child for name, child in parent.named_children() if suits(path + name, child)}
        for names in _stacks(linears):
            stack = Stack(kernel, packer, [linears[name].out_features for name in names])
            for place, name in enumerate(names):
                layer_class = TiedInt8Linear if path + name in tied else Int8Linear
                setattr(parent, name, layer_class(linears[name], stack, place))


def _is_router(name: str) -> bool:
    return any(part in _ROUTERS for part in name.split("."))


def _stacks(linears: dict[str, nn.Linear]) -> list[tuple[str, ...]]:
    stacks: list[tuple[str, ...]] = [
        names
        for names in _SAME_INPUT
        if set(names) <= linears.keys() and len({linears[name].in_features for name in names}) == 1
    ]
    return stacks + [(name,) for name in linears if not any(name in names for names in stacks)]
