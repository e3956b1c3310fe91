"""The layer that stands in for `nn.Linear`."""

from typing import Any

import torch
from torch import Tensor, nn

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.int8.kernels import Kernel
from infllm_plus.int8.packing import Packer
from infllm_plus.int8.product import Product
from infllm_plus.int8.rounding import round_weight
from infllm_plus.int8.samples import bitsandbytes_samples, evenly_spaced


class Stack:
    """The weights of layers that read the same input, such as q, k and v, as one matrix.

    The first layer to be called multiplies for all. The others pick up their columns, if they bring the same tensor.
    """

    def __init__(self, kernel: type[Kernel], packer: Packer, widths: list[int]) -> None:
        self._kernel, self._packer, self._widths = kernel, packer, widths
        self._rounded: dict[int, tuple[Tensor, Tensor]] = {}
        self._product: Product | None = None
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # For each layer, an input and its output.

    def fill(self, place: int, weight: Tensor) -> None:
        if self._product is not None and len(self._widths) > 1:
            raise UnsupportedModelError(
                "This layer's 8-bit weight cannot be replaced. Change the model without `quantization`, save it, "
                "and load that copy in 8 bits."
            )
        self._rounded[place] = round_weight(weight)
        if len(self._rounded) == len(self._widths):
            codes, scales = zip(*(self._rounded.pop(place) for place in sorted(self._rounded)), strict=True)
            self._product = Product(self._kernel, torch.cat(codes), torch.cat(scales))
            self._packer.pack(self._product.kernel)

    def multiply(self, states: Tensor, place: int) -> Tensor:
        if len(self._widths) == 1:
            return self._multiply(states)
        waiting = self._waiting.pop(place, None)
        if waiting is not None and waiting[0] is states:
            return waiting[1]
        outputs = self._multiply(states).split_with_sizes(self._widths, -1)
        self._waiting = {other: (states, output) for other, output in enumerate(outputs) if other != place}
        return outputs[place]

    def _multiply(self, states: Tensor) -> Tensor:
        assert self._product is not None
        if states.dtype is torch.float32 and states.is_cpu and not torch.is_autocast_enabled("cpu"):
            return self._product(states)
        if not states.is_cpu:
            raise UnsupportedModelError(
                f"This model was quantised for a CPU, and cannot move to {states.device}. Load it again, with "
                f"device_map='{states.device}'."
            )
        with torch.autocast("cpu", enabled=False):
            return self._product(states.float()).to(states.dtype)


class Int8Linear(nn.Linear):
    """Assigning a matrix to `weight` quantises it. That is how transformers' loader fills the layer.

    The integers live inside the kernel. `weight` then holds only evenly spaced values of the matrix, as a vector: they
    identify the model, and code that multiplies by `weight` itself fails on the shape. A tied head keeps the
    embeddings' matrix, which is in memory anyway.
    """

    def __init__(self, like: nn.Linear, stack: Stack, place: int = 0, is_tied: bool = False) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = like.in_features, like.out_features
        self._stack, self._place, self._is_tied = stack, place, is_tied
        self.bitsandbytes_samples: Tensor | None = None
        self.register_parameter("weight", like.weight)
        self.register_parameter("bias", like.bias)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        is_new = name == "weight" and param is not self._parameters.get(name)
        if is_new and param is not None and param.ndim == 2 and not param.is_meta:
            self._stack.fill(self._place, param.detach())
            if not self._is_tied:
                self.bitsandbytes_samples = bitsandbytes_samples(param.detach())
                param = nn.Parameter(evenly_spaced(param.detach()).clone(), requires_grad=False)
                param._is_hf_initialized = True  # type: ignore[attr-defined]
        super().register_parameter(name, param)

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            output = _WithoutGradient.apply(input, self._stack, self._place)
        else:
            output = self._stack.multiply(input, self._place)
        bias = self._parameters["bias"]
        return output if bias is None else output + bias


def packed_bytes(layer: nn.Linear) -> int:
    """What a kernel holds for `layer`: a byte for each weight, and a scale, a zero point and a sum for each row."""
    return layer.out_features * (layer.in_features + 12)


class _WithoutGradient(torch.autograd.Function):
    """Rounding has no gradient. Without this, backward() would skip these layers and give wrong ones."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, stack: Stack, place: int) -> Tensor:
        return stack.multiply(states, place).clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise UnsupportedModelError(
            "Gradients cannot pass through `quantization: 8bit` on a CPU. To train, load the model without it."
        )
