"""Attention stays finite in float16, and a NaN from elsewhere is traced."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infllm_plus import CacheError, MemoryCache, NotFiniteError, patch_model
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from tests.support.runs import calibrated, feed, in_calls, patched
from tests.support.tiny import TINY, TYPES, random_ids, tiny_model


@pytest.fixture
def unused_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("kind", "family"), [*((kind, "llama") for kind in TYPES), (TYPES[0], "mpt"), (TYPES[1], "mpt")]
)
def test_finite_whatever_unused_memory_holds_with_masked_rows_and_huge_logits(kind, family, unused_memory_is_nan):
    model = tiny_model(family)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            weight *= 300  # Products of about a million.
        elif "Wqkv" in name:
            weight[: 2 * weight.shape[1]] *= 300
    cache = MemoryCache(patch_model(model.half(), TINY, type=kind))
    mask = torch.ones(2, 150, dtype=torch.long)
    mask[1] = 0
    assert feed(model, cache, random_ids(150, rows=2), attention_mask=mask).isfinite().all()
    assert in_calls(model, random_ids(30, rows=2), [1] * 10 + [20], cache).isfinite().all()


def overflowing(module, at_call=0):
    """One number of one token becomes infinite, once."""
    calls = iter(range(10**6))

    def spoil(_, inputs, output):
        if next(calls) == at_call:
            output[0, 0, 5] = torch.inf

    return module.register_forward_hook(spoil)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm", "stream-llm"])
def test_a_nan_in_a_prompt_is_traced_to_its_first_layer(kind):
    model = calibrated(patch_model(tiny_model(num_hidden_layers=4).half(), TINY, type=kind))
    layers = model.model.layers
    places = {
        "the embeddings": model.model.embed_tokens,
        "layer 0": layers[0].mlp,
        "layer 1": layers[1].self_attn.v_proj,
        "layer 2": layers[2].self_attn.o_proj,
        "layer 3": layers[3].mlp,
        "the head": model.lm_head,
    }
    for place, module in places.items():
        with overflowing(module), pytest.raises(NotFiniteError, match=f"first in {place}.*65,504.*bfloat16"):
            model.generate(random_ids(200), max_new_tokens=2, do_sample=True)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "origin"])
@pytest.mark.parametrize("do_sample", [False, True])
def test_a_nan_in_decoding_is_traced_too(kind, do_sample):
    model = calibrated(patch_model(tiny_model(num_hidden_layers=4), TINY, type=kind))
    cache = MemoryCache(model)
    with overflowing(model.model.layers[1].mlp, at_call=6), pytest.raises(NotFiniteError, match="first in layer 1\\."):
        model.generate(random_ids(100), max_new_tokens=12, do_sample=do_sample, **{CACHE_ARGUMENT: cache})
    with pytest.raises(CacheError):
        feed(model, cache, random_ids(1))


def test_a_decoding_step_reads_nothing_back_from_the_device():
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten._local_scalar_dense.default
            return op(*args, **kwargs or {})

    model = patched(renew_every=0)
    cache = MemoryCache(model)
    in_calls(model, random_ids(101), [100, 1], cache)
    with NoReading():
        in_calls(model, random_ids(20), [1] * 20, cache)
        with pytest.raises(AssertionError):
            feed(model, cache, random_ids(2))


def test_failed_sampling_is_traced_to_the_head():
    model, growth = patch_model(tiny_model().half(), TINY), iter([1, 1, 1, 3000])
    model.lm_head.weight.mul_(100)
    model.model.norm.register_forward_hook(lambda _, __, states: states * (next(growth) if states.shape[1] == 1 else 1))
    with pytest.raises(NotFiniteError, match="first in the head.*65,504"):
        model.generate(random_ids(48), max_new_tokens=9, do_sample=True)
