"""The 8-bit kernels against float32, and the choice among them."""

import pytest
import torch

from infllm_plus.int8 import choice
from infllm_plus.int8.kernels import Fbgemm, OneDnn, WeightsOnly
from infllm_plus.int8.product import Product
from infllm_plus.int8.rounding import round_weight

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs x86, which has them all")
each_kernel = pytest.mark.parametrize("kernel", [Fbgemm, OneDnn, WeightsOnly])


@pytest.fixture(autouse=True)
def seeded_and_unchosen():
    torch.manual_seed(0)
    choice.choose_kernel.cache_clear()
    yield
    choice.choose_kernel.cache_clear()


def packed(kernel, weight):
    product = Product(kernel, *round_weight(weight))
    product.kernel.pack()
    return product


def error_of(found, expected):
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@each_kernel
@pytest.mark.parametrize("rows", [(), (1,), (1, 1), (2, 3), (1, 131)])
@pytest.mark.parametrize(("outputs", "features"), [(33, 16), (50, 48), (200, 1120)])
def test_a_product_is_close_to_float32_for_rows_of_any_size(kernel, rows, outputs, features):
    weight = torch.randn(outputs, features) * torch.rand(outputs, 1)
    states = torch.randn(*rows, 2 * features)[..., ::2] * 10.0 ** torch.randint(-2, 5, (*rows, 1))
    given = states.clone()
    assert error_of(packed(kernel, weight)(states), given @ weight.T) < 0.03
    assert torch.equal(states, given)


@each_kernel
@pytest.mark.parametrize("size", [1e-12, 1e-6, 1e12])
def test_one_token_of_any_size_keeps_its_precision(kernel, size):
    weight, state = torch.randn(64, 64), size * torch.randn(1, 64)
    assert error_of(packed(kernel, weight)(state) / size, state @ weight.T / size) < 0.03


@each_kernel
def test_a_huge_channel_does_not_wipe_out_the_others(kernel):
    weight, states = torch.randn(64, 256), torch.randn(9, 256)
    states[:, 7], weight[:, 7] = 100, 0
    steps = states.abs().amax(-1, keepdim=True) / 127
    plainly_rounded = (states / steps).round() * steps @ weight.T
    expected = states @ weight.T
    assert error_of(packed(kernel, weight)(states), expected) < error_of(plainly_rounded, expected) / 2


@each_kernel
def test_a_row_does_not_depend_on_its_neighbours(kernel):
    product, states = packed(kernel, torch.randn(40, 64)), torch.randn(6, 64)
    others = torch.cat([states[:1], 1e6 * torch.randn(2, 64), torch.zeros(1, 64), torch.full((2, 64), torch.nan)])
    assert torch.equal(product(states)[0], product(others)[0])


@each_kernel
@pytest.mark.parametrize("rows", [0, 1, 2])
def test_zeros_stay_zeros_and_nan_stays_nan(kernel, rows):
    weight = torch.randn(8, 64)
    weight[3] = 0
    product = packed(kernel, weight)
    assert torch.equal(product(torch.zeros(rows, 64)), torch.zeros(rows, 8))
    assert product(torch.randn(rows, 64))[:, 3].abs().sum() < 1e-20
    assert product(torch.full((rows, 64), torch.nan)).isnan().all()


@pytest.mark.parametrize("weight", [torch.ones(4, 64), torch.eye(64), torch.randn(500, 64).sign()])
def test_neighbouring_codes_fit_a_sum_of_16_bits(weight):
    pairs = round_weight(weight)[0].int().unflatten(1, (-1, 2))
    assert 255 * max(pairs.clamp(min=0).sum(-1).max(), -pairs.clamp(max=0).sum(-1).min()) < 2**15


def test_onednn_takes_over_when_torch_drops_its_deprecated_tensors(monkeypatch):
    assert choice.choose_kernel().kernel is Fbgemm
    choice.choose_kernel.cache_clear()
    monkeypatch.delattr(torch, "_make_per_channel_quantized_tensor")
    assert choice.choose_kernel().kernel is OneDnn
    assert "FBGEMM does not run" in str(choice.choose_kernel())


def test_a_kernel_that_computes_wrongly_is_passed_over(monkeypatch):
    right = Fbgemm.multiply_one
    monkeypatch.setattr(Fbgemm, "multiply_one", lambda self, row: 1.05 * right(self, row))
    assert choice.choose_kernel().faults == ("FBGEMM differs from float32",)


def test_another_processor_gets_onednn_if_torch_has_it(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"architecture": "arm64", "neon": True})
    assert str(choice.choose_kernel()) == "oneDNN on arm64"
    choice.choose_kernel.cache_clear()
    monkeypatch.setattr(torch.ops, "onednn", object())
    assert choice.choose_kernel().kernel is WeightsOnly
