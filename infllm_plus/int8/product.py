"""x W^T, with both rotated and rounded to 8 bits."""

import math

from torch import Tensor

from infllm_plus.int8.kernels import Kernel
from infllm_plus.int8.rounding import LARGEST_CODE, SMALLEST_PEAK, group_size, hadamard, rotate, row_peaks


class Product:
    """Each token has a scale of its own, so its result does not depend on the other tokens of a pass."""

    def __init__(self, kernel: type[Kernel], codes: Tensor, scales: Tensor) -> None:
        self._kernel = kernel(codes, scales)
        self._outputs, self._features = codes.shape
        self._rotation = hadamard(group_size(self._features))

    def __call__(self, states: Tensor) -> Tensor:
        """float32 [..., in] to float32 [..., out]."""
        count = states.numel()
        if not count:
            return states.new_empty(*states.shape[:-1], self._outputs)
        rotated = rotate(states, self._rotation)
        if count == self._features:  # The kernel can apply one token's scale itself, which saves most of the calls.
            peak = rotated.abs().max().item()
            if SMALLEST_PEAK < peak < math.inf:
                return self._kernel.multiply(rotated.view_as(states), peak / LARGEST_CODE)
        rows = rotated.view(-1, self._features)
        peaks = row_peaks(rows)
        output = self._kernel.multiply(rows.div_(peaks), 1 / LARGEST_CODE)
        return output.mul_(peaks).view(*states.shape[:-1], self._outputs)

    def __deepcopy__(self, memo: dict) -> "Product":
        return self  # It never changes, so copies of a model can share it.
