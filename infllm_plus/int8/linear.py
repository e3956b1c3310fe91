"""The layer that stands in for `nn.Linear`."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.int8.kernels import Kernel
from infllm_plus.int8.packing import Packer
from infllm_plus.int8.product import Product
from infllm_plus.int8.rounding import round_weight
from infllm_plus.int8.samples import CODE_SAMPLES, code_samples, evenly_spaced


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

    The integers live inside the kernel. `weight` then holds only `_Samples`, which identify the model.
    """

    def __init__(self, like: nn.Linear, stack: Stack, place: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = like.in_features, like.out_features
        self._stack, self._place = stack, place
        for name in ("weight", "bias"):
            self.register_parameter(name, like._parameters[name])

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and param is not None and param.ndim == 2 and not param.is_meta:
            param = self._take(param)
        super().register_parameter(name, param)

    def _take(self, weight: nn.Parameter) -> nn.Parameter:
        """Quantise `weight`, and return what the layer keeps in its place."""
        check_shape("a linear layer's weight", weight.shape, (self.out_features, self.in_features))
        self._stack.fill(self._place, weight.detach())
        setattr(self, CODE_SAMPLES, code_samples(weight.detach()))
        kept: Any = nn.Parameter(evenly_spaced(weight.detach()).clone().as_subclass(_Samples), requires_grad=False)
        kept._is_hf_initialized = True  # Or transformers would fill it with random numbers.
        return kept

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            output = _WithoutGradient.apply(input, self._stack, self._place)
        else:
            output = self._stack.multiply(input, self._place)
        bias = self._parameters["bias"]
        return output if bias is None else output + bias


class TiedInt8Linear(Int8Linear):
    """A head whose `weight` is the embeddings' matrix. It rounds that again when it changes, as by a resize."""

    _rounded_from: tuple | None = None

    def _take(self, weight: nn.Parameter) -> nn.Parameter:
        state = weight.data_ptr(), weight.shape, 0 if weight.is_inference() else weight._version
        if state != self._rounded_from:
            self._stack.fill(self._place, weight.detach())
            self._rounded_from = state
        return weight

    def forward(self, input: Tensor) -> Tensor:
        self._take(cast(nn.Parameter, self.weight))
        return super().forward(input)


class _Samples(Tensor):
    """Evenly spaced values of a matrix, as a vector. Code that takes it for the matrix is told so."""

    _ARITHMETIC = frozenset({"add", "iadd", "sub", "isub", "mul", "imul", "linear", "matmul", "mm", "einsum"})

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.strip("_") in cls._ARITHMETIC:
            raise UnsupportedModelError(
                "Under `quantization: 8bit` on a CPU, a layer's weight cannot be read or changed, as is needed to "
                "merge an adapter. Do that without `quantization`, save the model, and load that copy in 8 bits."
            )
        return super().__torch_function__(func, types, args, kwargs)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return nn.Parameter(self.clone(), requires_grad=False)


def check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    """transformers 5.17 checks no shape in a model that it quantises."""
    if tuple(found) != tuple(expected):
        raise UnsupportedModelError(
            f"The checkpoint is wrongly shaped: {name} is {list(found)}, and its config.json gives {list(expected)}. "
            "Use the model's own files."
        )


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
