"""Shapes at which every op of a backend is compared with the reference."""

import torch

from infllm_plus.ops import backends
from infllm_plus.ops.partial import Band, Scoring
from infllm_plus.ops.self_test import SelfTest
from tests.device_checks import DEVICE, ON_CUDA

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
CASES = {
    "64, float16, grouped by 3": {"dtype": HALF, "head_dim": 64, "heads": 6, "queries": 50, "keys": 400},
    "128, bfloat16, sinks": {"dtype": BRAIN, "head_dim": 128, "has_sinks": True, "block_size": 80},
    "256, bfloat16, soft cap": {"dtype": BRAIN, "head_dim": 256, "softcap": 2.0, "keys": 150},
    "80, float16, ALiBi": {"dtype": HALF, "head_dim": 80, "heads": 2, "has_slopes": True, "rotated_share": 0},
    "96, float32, half interleaved": {"dtype": SINGLE, "head_dim": 96, "rotated_share": 0.5, "interleaved": True},
    "6, float32, 20 heads on one": {"dtype": SINGLE, "head_dim": 6, "heads": 20, "kv_heads": 1, "block_size": 3},
}
if ON_CUDA:
    _REAL = {"heads": 32, "kv_heads": 8, "queries": 300, "keys": 5000, "block_size": 64}
    CASES |= {
        f"{head_dim}, {dtype}, a real step": {"dtype": dtype, "head_dim": head_dim, **_REAL}
        for dtype in (HALF, BRAIN)
        for head_dim in (64, 128, 256)
    }
    CASES["256, float32"] = {"dtype": SINGLE, "head_dim": 256}


def check_ops(name, case):
    test = SelfTest(DEVICE, **CASES[case])
    if name == "triton":
        test.run(backends.triton_backend())
    elif test.head_dim % 8 == 0:  # For other sizes torch has no kernel, and `auto` passes over it.
        test.run(backends.torch_backend(DEVICE, test.dtype))


def check_float16_past_its_range():
    """The second case has logits of billions, in tiles that need no mask."""
    generator = torch.Generator().manual_seed(0)
    for size, keys, band in ((400, 40, Band(32, window=20)), (12_000, 600, Band(592))):
        states = [(size * torch.randn(2, count, 16, generator=generator)).to(DEVICE, HALF) for count in (8, keys, keys)]
        assert (states[0].float() @ states[1].float().mT).max() > 65504
        got, expected = (
            ops.attend(*states, band, Scoring(1.0)) for ops in (backends.triton_backend(), backends.REFERENCE)
        )
        torch.testing.assert_close(got.output.float(), expected.output, atol=1, rtol=0)
