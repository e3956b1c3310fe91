"""Which kernel this processor gets. torch's 8-bit operators are private, so each must first pass a check."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.int8.kernels import Fbgemm, Kernel, OneDnn, WeightsOnly
from infllm_plus.int8.product import Product
from infllm_plus.int8.rounding import LARGEST_CODE, round_weight

# The first that a processor has is named, so the best come first.
_X86 = {"avx512_vnni": "AVX-512 VNNI", "avx512_bw": "AVX-512", "avx2": "AVX2"}
_TOLERANCE = 0.03  # Of the output's norm. Rounding to 8 bits costs about 0.013.
# oneDNN falls back on plain loops where it has no code for a processor. They are hundreds of times slower.
_SLOWEST = 10


class Choice(NamedTuple):
    kernel: type[Kernel] | None
    instructions: str
    faults: tuple[str, ...]  # Why each kernel that was tried before it failed.

    def __str__(self) -> str:
        found = f"{self.kernel.name} on {self.instructions}" if self.kernel else f"no kernel for {self.instructions}"
        return f"{found} ({'; '.join(self.faults)})" if self.faults else found


@cache
def choose_kernel() -> Choice:
    instructions, kernels = _candidates()
    faults: list[str] = []
    for kernel in kernels:
        if (fault := find_fault(kernel)) is None:
            return Choice(kernel, instructions, tuple(faults))
        faults.append(f"{kernel.name} {fault}")
    return Choice(None, instructions, tuple(faults))


def _candidates() -> tuple[str, list[type[Kernel]]]:
    features = torch.cpu.get_capabilities()
    if instructions := next((name for feature, name in _X86.items() if features.get(feature)), None):
        return instructions, [Fbgemm, OneDnn]
    return str(features.get("architecture", "this processor")), [OneDnn, WeightsOnly]


def find_fault(kernel: type[Kernel]) -> str | None:
    """What is wrong with `kernel` on this machine, in a few words, or None."""
    generator = torch.Generator().manual_seed(0)
    weight, states = torch.randn(2, 256, 256, generator=generator, dtype=torch.float32, device="cpu")
    try:
        with torch.autocast("cpu", enabled=False):
            product = Product(kernel, *round_weight(weight))
            product.kernel.pack()
            for rows in (states[:1], 1e-6 * states[:1], states[:7], states):
                expected = rows @ weight.T
                if not (product(rows) - expected).norm() <= _TOLERANCE * expected.norm():
                    return "differs from float32"
            if _overflows(kernel):
                return "overflows"
            if _seconds(lambda: product(states)) > _SLOWEST * _seconds(lambda: states @ weight.T):
                return "is far slower than float32"
    except (AttributeError, RuntimeError, TypeError) as error:
        return f"does not run: {str(error).partition(chr(10))[0]}"
    return None


def _overflows(kernel: type[Kernel]) -> bool:
    """Multiply the largest inputs by the largest pairs of codes that `round_weight` makes."""
    codes = torch.tensor([[127, 1], [-64, -64]], dtype=torch.int8, device="cpu").repeat(16, 32)
    rows = codes.new_full((8, codes.shape[1]), LARGEST_CODE, dtype=torch.float32)
    matrix = kernel(codes, rows.new_ones(len(codes)))
    matrix.pack()
    return not torch.equal(matrix.multiply_steps(rows, 1.0), rows @ codes.float().T)


def _seconds(work: Callable[[], Tensor]) -> float:
    """The least of five runs, in this thread's own time, so that a busy machine does not change the choice."""
    times = []
    for _ in range(5):
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return max(min(times), 1e-3)  # Some clocks are too coarse for less.
