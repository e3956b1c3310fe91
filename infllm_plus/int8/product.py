"""x W^T, with both rotated and rounded to 8 bits."""

from torch import Tensor

from infllm_plus.int8.kernels import Kernel
from infllm_plus.int8.rounding import group_size, hadamard

# FBGEMM takes no step below 6e-5 when it scales a row itself, and early layers have smaller states than that suits.
# So inputs are multiplied by this, and the weights' scales divided. A power of two changes no digit.
_GAIN = 2.0**30


class Product:
    """`codes` and `scales` are those of `round_weight`. Call `kernel.pack()` before the first product."""

    def __init__(self, kernel: type[Kernel], codes: Tensor, scales: Tensor) -> None:
        self.kernel = kernel(codes, scales / _GAIN)
        self._outputs, self._features = codes.shape
        self._group = group_size(self._features)
        self._rotation = hadamard(self._group, _GAIN)

    def __call__(self, states: Tensor) -> Tensor:
        """float32 [..., in] to float32 [..., out]."""
        count = states.numel()
        if not count:
            return states.new_empty(*states.shape[:-1], self._outputs)
        rotated = states.reshape(-1, self._group).mm(self._rotation)
        if states.ndim == 1:
            return self.kernel.multiply_one(rotated.view(1, -1))[0]
        if count == self._features:
            return self.kernel.multiply_one(rotated.view_as(states))
        return self.kernel.multiply(rotated.view_as(states))

    def __deepcopy__(self, memo: dict) -> "Product":
        return self  # It never changes, so copies of a model can share it.
