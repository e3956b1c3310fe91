"""The self-test must build every variant of a kernel that a model goes on to use. No kernel runs here."""

import pkgutil
from functools import cache
from importlib import import_module

import pytest
import torch

from infllm_plus import MemoryCache, patch_model
from infllm_plus.engine.patch import patch_of
from infllm_plus.ops.self_test import SelfTest
from tests.support.runs import feed, in_calls
from tests.support.tiny import random_ids, tiny_model

pytest.importorskip("triton", reason="Triton has wheels only for Linux")

SIZES = {"n_init": 8, "n_local": 64, "block_size": 12, "topk": 5, "exc_block_size": 24, "chunk_size": 600}
SIZES |= {"renew_every": 8, "best_last": True, "backend": "triton"}


@cache
def binder_of(kernel):
    """Triton's own function from a launch's arguments to what it compiles for."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    if not isinstance(kernel, JITFunction):  # The interpreter stands in for it.
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))


@pytest.fixture
def variants(monkeypatch, no_backend_remembered):
    from infllm_plus.ops import kernels
    from infllm_plus.ops.kernels.launch import Card

    def launch(kernel, grid, *arguments, **options):
        launched.add((kernel.fn.__name__, str(binder_of(kernel)(*arguments, **options)[1:])))
        for argument in arguments:
            if torch.is_tensor(argument) and argument.is_floating_point() and 0 not in argument.stride():
                argument.zero_()  # So that no NaN of unwritten memory stops the model.

    launched = set()
    # All are imported first, or a later one would keep the stub under its own name.
    for module in [import_module(f"{kernels.__name__}.{own.name}") for own in pkgutil.iter_modules(kernels.__path__)]:
        monkeypatch.setattr(module, "launch", launch, raising=False)
        monkeypatch.setattr(module, "card_of", lambda device: Card(16, 227 << 10), raising=False)
    monkeypatch.setattr(SelfTest, "_compare", lambda *_, **__: None)
    monkeypatch.setattr(SelfTest, "_compare_codes", lambda *_: None)
    return launched


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {"num_attention_heads": 32, "num_key_value_heads": 1}, {"kv_dtype": "int8"}),
        ("llama", {"num_key_value_heads": 4}, {"type": "inf-llm", "cache_strategy": "lru-s"}),
        ("llama", {}, {"type": "stream-llm"}),
        ("llama", {}, {"type": "origin"}),
        ("gemma2", {}, {}),
        ("gpt_oss", {}, {}),
        ("glm", {}, {}),
        ("smollm3", {}, {}),
        ("mpt", {"hidden_size": 96}, {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:These settings span", "ignore:This model is in bfloat16")
def test_a_model_uses_only_variants_that_the_self_test_has_run(variants, family, shape, settings):
    model = patch_model(tiny_model(family, **shape).bfloat16(), SIZES | settings)
    patch_of(model).setup.backend(torch.empty(0, 16, dtype=torch.bfloat16))
    tried, cache = set(variants), MemoryCache(model)
    variants.clear()
    feed(model, cache, random_ids(3))
    in_calls(model, random_ids(730), [700, *[1] * 14, 16], cache)
    assert len(variants) >= 3 and variants - tried == set()
