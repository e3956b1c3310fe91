"""A chunk's steps are attended to together. That must cost few ops and waits, and change nothing."""

import random

import pytest
import torch

from benchmark.host import added_operations
from infllm_plus import MemoryCache, NotFiniteError, patch_model
from infllm_plus.ops import backends
from infllm_plus.ops.partial import Scoring
from infllm_plus.ops.steps import Stair, Stairs
from tests.support.pretend_card import pretend_card
from tests.support.runs import assert_close, feed, in_calls, patched
from tests.support.tiny import TINY, random_ids, tiny_model


def one_query_at_a_time(queries, keys, values, stairs, scale):
    group, earlier, outputs = len(queries) // len(keys), keys.shape[1] - queries.shape[1], []
    for number, (first_query, stop_query, first_key) in enumerate(stairs.steps):
        states = torch.stack([keys, values])[:, :, first_key:]
        if stairs.initial is not None:
            initial = stairs.initial.chunk(len(stairs.steps), 2)[number]
            states = torch.cat([initial, states[:, :, initial.shape[2] :]], 2)
        for query in range(first_query, stop_query):
            seen = states[:, :, : earlier + query + 1 - first_key][:, :, -(stairs.window or 10**6) :]
            own_keys, own_values = seen.repeat_interleave(group, 1)
            outputs.append((queries[:, query, None] @ own_keys.mT * scale).softmax(-1) @ own_values)
    return torch.cat(outputs, 1)


@pytest.mark.parametrize("backend", [backends.REFERENCE, backends.torch_backend(torch.device("cpu"), torch.float32)])
def test_attention_over_a_chunk_equals_that_of_each_query_alone(backend):
    for seed in range(60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        earlier, initial, steps, count, first_key = rng.choice([0, 4, 20]), rng.choice([0, 1, 3]), [], 0, 0
        for _ in range(rng.randint(1, 5)):
            first_key = rng.randint(first_key, max(first_key, earlier + count - initial - 1))
            steps.append(Stair(count, count := count + rng.randint(4, 9), first_key))
        queries, (keys, values) = torch.randn(rng.choice([2, 6]), count, 8), torch.randn(2, 2, earlier + count, 8)
        replacing = torch.randn(2, 2, len(steps) * initial, 8) if initial else None
        stairs = Stairs(tuple(steps), torch.tensor(steps), rng.choice([None, None, 5, 100]), replacing)
        expected = one_query_at_a_time(queries, keys, values, stairs, 0.3)
        assert_close(backend.attend_steps(queries, keys, values, stairs, Scoring(0.3)).output, expected)


@pytest.mark.parametrize("seed", range(24))
def test_a_chunk_gives_and_keeps_what_its_steps_would_one_by_one(seed):
    rng = random.Random(seed)
    step, family = rng.randint(2, 9), rng.choice(["llama", "gemma2", "gpt_oss", "mpt", "smollm3"])
    settings = {"n_init": rng.choice([0, 3, 12]), "n_local": rng.randint(step, 24), "block_size": rng.randint(2, 9)}
    settings |= {"topk": rng.choice([0, 1, 4]), "exc_block_size": step, "kv_dtype": rng.choice([None, "bfloat16"])}
    kind, ids = rng.choice(["inf-llm-plus", "inf-llm-plus", "stream-llm", "infinite-lm"]), random_ids(130, seed)
    results = []
    for chunk_size in (step, rng.choice([20, 50, 500])):
        model = patched(kind, family, **settings, chunk_size=chunk_size)
        cache = MemoryCache(model)
        results.append((in_calls(model, ids, [90, 1, 1, 38], cache), cache.stats()))
    # A last bit can move a stored number to the next bfloat16.
    assert_close(results[1][0], results[0][0], 5e-3 if settings["kv_dtype"] else 1e-4)
    assert results[1][1] == results[0][1]


def test_a_layer_adds_few_operations_to_a_chunk_of_llama3s_sizes():
    assert 50 < added_operations() <= 250


@pytest.mark.parametrize("kind", ["inf-llm-plus", "stream-llm", "origin"])
def test_reading_waits_for_the_card_once_in_sixteen_chunks(kind, no_self_test):
    def waits(chunks):
        cache = MemoryCache(model)
        card.waits.clear()
        feed(model, cache, ids[:, : 16 * chunks], read_only=True, logits_to_keep=1)
        return len(card.waits)

    with pretend_card() as card:
        model, ids = patch_model(tiny_model().cuda(), TINY, type=kind, chunk_size=16), random_ids(16 * 33).cuda()
        waits(33)  # The first call chooses the backend, and finds the retrieval heads.
        assert waits(1) == waits(15) == waits(33) - 2


@pytest.mark.parametrize(("position", "options"), [(20, {}), (95, {}), (20, {"read_only": True})])
def test_on_a_card_a_nan_in_any_chunk_is_still_traced_to_its_layer(position, options, no_self_test):
    with pretend_card():
        model, ids = patch_model(tiny_model().cuda(), TINY, chunk_size=16), random_ids(100).clamp(max=90)
        ids[0, position], seen = 91, []
        model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        model.model.layers[0].mlp.register_forward_hook(
            lambda _, inputs, output: output.masked_fill((seen[-1] == 91)[..., None], torch.nan)
        )
        with pytest.raises(NotFiniteError, match="first in layer 0"):
            model(ids.cuda(), logits_to_keep=1, **options)
