"""torch's integer matrix products, behind one interface."""

import warnings
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from infllm_plus.int8.rounding import LARGEST_CODE, row_peaks

ZERO_POINT = 128  # The kernels take unsigned inputs, so -127 to 127 are stored as 1 to 255.


class Kernel(ABC):
    """One matrix, from its int8 `codes` [out, in] and its `scales` [out]."""

    name: ClassVar[str]

    @abstractmethod
    def __init__(self, codes: Tensor, scales: Tensor) -> None: ...

    @abstractmethod
    def pack(self) -> None:
        """Put the codes into the library's own layout. Call it once, in any thread, before the first product."""

    @abstractmethod
    def multiply_steps(self, rows: Tensor, step: float) -> Tensor:
        """Round float32 `rows` [..., in] to multiples of `step`, at most 127 of them, and multiply: [..., out]."""

    def multiply(self, rows: Tensor) -> Tensor:
        """Each row gets a scale of its own, so that it does not depend on the others. `rows` is overwritten."""
        peaks = row_peaks(rows)
        return self.multiply_steps(rows.div_(peaks), 1 / LARGEST_CODE).mul_(peaks)

    def multiply_one(self, row: Tensor) -> Tensor:
        """For a decoded token, where each call of torch costs more than its arithmetic."""
        return self.multiply(row)


class Fbgemm(Kernel):
    """The quickest for a few rows. It picks AVX2, AVX-512 or VNNI itself.

    Packing takes a kind of tensor that torch has deprecated. Without it, this fails its check and oneDNN takes over.
    """

    name = "FBGEMM"

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*quantized tensor creation functions")
            zeros = torch.zeros_like(scales, dtype=torch.long)
            self._weight = torch._make_per_channel_quantized_tensor(codes, scales.double(), zeros, 0)
        # `op` is the operator itself. Its Python wrapper searches the arguments of each call for tracing's stand-ins.
        self._with_step = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default.op
        self._with_own_step = torch.ops.quantized.linear_dynamic.default.op

    def pack(self) -> None:
        self._weight = torch.ops.quantized.linear_prepack(self._weight, None)

    def multiply_steps(self, rows: Tensor, step: float) -> Tensor:
        return self._with_step(rows, step, ZERO_POINT, self._weight)

    def multiply_one(self, row: Tensor) -> Tensor:
        try:
            return self._with_own_step(row, self._weight)
        except RuntimeError:  # It refuses a row of NaN, which must reach the logits to be reported there.
            return self.multiply(row)


class OneDnn(Kernel):
    """What torch.compile uses for 8 bits. Each call costs more than FBGEMM's, which shows when decoding."""

    name = "oneDNN"

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self._codes, self._scales, self._zeros = codes, scales, torch.zeros_like(scales, dtype=torch.long)

    def pack(self) -> None:
        self._codes = torch.ops.onednn.qlinear_prepack(self._codes, None)

    def multiply_steps(self, rows: Tensor, step: float) -> Tensor:
        codes = rows.mul(1 / step).round_().add_(ZERO_POINT).to(torch.uint8)
        weight = self._codes, self._scales, self._zeros
        return torch.ops.onednn.qlinear_pointwise.default(
            codes, step, ZERO_POINT, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )


class WeightsOnly(Kernel):
    """For Apple's processors and others with no integer product in torch. Only the weights are 8 bits.

    A few rows take torch's NEON kernel, which reads a quarter of float32's bytes. A prompt takes the float32 product.
    """

    name = "torch's weights-only kernel"
    _FEW_ROWS, _OUTPUTS_AT_ONCE = 8, 2048

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self._codes, self._scales = codes, scales

    def pack(self) -> None:
        """The codes serve as they are."""

    def multiply_steps(self, rows: Tensor, step: float) -> Tensor:
        return self.multiply(rows.div(step).round_().mul_(step))

    def multiply(self, rows: Tensor) -> Tensor:
        flat = rows.flatten(0, -2)
        if len(flat) <= self._FEW_ROWS:
            return torch._weight_int8pack_mm(flat, self._codes, self._scales).view(*rows.shape[:-1], -1)
        parts = [rows @ codes.float().T for codes in self._codes.split(self._OUTPUTS_AT_ONCE)]
        return torch.cat(parts, -1).mul_(self._scales)
