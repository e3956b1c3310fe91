"""torch's integer matrix products, behind one interface. All compute the same sums."""

import warnings
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

ZERO_POINT = 128  # The kernels take unsigned inputs, so -127 to 127 are stored as 1 to 255.


class Kernel(ABC):
    """One matrix, from its int8 `codes` [out, in] and its `scales` [out], in the layout that a library wants."""

    name: ClassVar[str]

    @abstractmethod
    def __init__(self, codes: Tensor, scales: Tensor) -> None: ...

    @abstractmethod
    def multiply(self, rows: Tensor, step: float) -> Tensor:
        """Round float32 `rows` [..., in] to multiples of `step`, at most 127 of them, and multiply: [..., out]."""


class Fbgemm(Kernel):
    """The quickest for a few rows. It picks AVX2, AVX-512 or VNNI itself.

    Packing takes a kind of tensor that torch has deprecated. Without it, this fails its check and oneDNN takes over.
    """

    name = "FBGEMM"

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*quantized tensor creation functions")
            zeros = torch.zeros_like(scales, dtype=torch.long)
            weight = torch._make_per_channel_quantized_tensor(codes, scales.double(), zeros, 0)
        self._packed = torch.ops.quantized.linear_prepack(weight, None)
        self._product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default

    def multiply(self, rows: Tensor, step: float) -> Tensor:
        return self._product(rows, step, ZERO_POINT, self._packed)


class OneDnn(Kernel):
    """What torch.compile uses for 8 bits. Each call costs more than FBGEMM's, which shows when decoding."""

    name = "oneDNN"

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        packed = torch.ops.onednn.qlinear_prepack(codes, None)
        self._weight = packed, scales.contiguous(), torch.zeros_like(scales, dtype=torch.long)

    def multiply(self, rows: Tensor, step: float) -> Tensor:
        codes = rows.mul(1 / step).round_().add_(ZERO_POINT).to(torch.uint8)
        return torch.ops.onednn.qlinear_pointwise.default(
            codes, step, ZERO_POINT, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
