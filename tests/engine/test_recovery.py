"""Running out of memory inside a call."""

import pytest
import torch

from infllm_plus import CacheError, MemoryBudgetError, MemoryCache
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from tests.support.runs import assert_close, feed, in_calls, patched
from tests.support.tiny import random_ids

ERRORS = [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]


def limited(module, most_tokens, error=ERRORS[0]):
    def check(_, inputs):
        if inputs[0].shape[1] > most_tokens:
            raise error

    return module.register_forward_pre_hook(check)


@pytest.mark.parametrize(("kind", "layer", "error"), [("inf-llm-plus", 0, 0), ("inf-llm-plus", 1, 1), ("origin", 1, 0)])
def test_a_chunk_that_runs_out_of_memory_is_retried_smaller_with_the_same_output(kind, layer, error):
    model, ids, calls = patched(kind, chunk_size=128), random_ids(420, rows=2), [70, 300, *[1] * 10, 40]
    expected, cache = in_calls(model, ids, calls), MemoryCache(model)
    first = feed(model, cache, ids[:, :70])
    with limited(model.model.layers[layer].mlp, 20, ERRORS[error]), pytest.warns(match="chunks of") as caught:
        rest = in_calls(model, ids[:, 70:], calls[1:], cache)
    assert_close(torch.cat([first, rest], 1), expected)
    assert len(caught) == 3  # The smaller chunk is remembered.


@pytest.mark.parametrize(("settings", "most_tokens"), [({}, 100), ({"question_first": True, "n_local": 64}, 16)])
@pytest.mark.filterwarnings("ignore:A chunk ran out")
def test_the_first_chunk_can_be_retried(settings, most_tokens):
    model, ids = patched(**settings), random_ids(200)
    expected = model(ids).logits
    with limited(model.model.layers[1].mlp, most_tokens), pytest.warns(match="chunks of"):
        assert_close(model(ids).logits, expected)


@pytest.mark.parametrize(("settings", "most_tokens"), [({}, 4), ({"type": "inf-llm"}, 20), ({"kv_dtype": "int8"}, 20)])
@pytest.mark.filterwarnings("ignore:A chunk ran out")
def test_what_cannot_be_retried_exactly_raises_with_the_plan_and_the_cache_refuses(settings, most_tokens):
    model = patched(**settings)
    cache = MemoryCache(model)
    feed(model, cache, random_ids(100))
    spare = cache.fork()
    with limited(model.model.layers[1].mlp, most_tokens), pytest.raises(MemoryBudgetError, match="block cache"):
        feed(model, cache, random_ids(100))
    with pytest.raises(CacheError, match="half updated"):
        feed(model, cache, random_ids(5))
    assert feed(model, spare, random_ids(5)).isfinite().all()


def test_a_failure_in_the_head_does_not_let_the_tokens_be_fed_twice():
    model = patched()
    cache = MemoryCache(model)
    with limited(model.lm_head, 4), pytest.raises(MemoryBudgetError, match="logits_to_keep"):
        feed(model, cache, random_ids(50))
    with pytest.raises(CacheError, match="half updated"):
        feed(model, cache, random_ids(50), logits_to_keep=1)


def test_other_errors_pass_through():
    model = patched()
    with limited(model.model.layers[0].mlp, 4, RuntimeError("shapes")), pytest.raises(RuntimeError, match="^shapes$"):
        model(random_ids(50))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_probe_pass_of_a_long_question_can_be_retried(family):
    model, ids = patched(family=family), random_ids(200)
    options = {"max_new_tokens": 3, "question_tokens": 32, "output_logits": True, "return_dict_in_generate": True}
    cache = MemoryCache(model)
    feed(model, cache, ids[:, :168], read_only=True)
    expected = model.generate(ids, **{CACHE_ARGUMENT: cache.fork()}, **options).logits
    with limited(model.model.layers[1].mlp, 20), pytest.warns(match="chunks of"):
        assert_close(model.generate(ids, **{CACHE_ARGUMENT: cache}, **options).logits, expected)
