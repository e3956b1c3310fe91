"""Each attention type against the golden files, the unpatched model and the naive implementation."""

import functools
import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from infllm_plus import MemoryCache, patch_model
from infllm_plus.index import keys as index
from infllm_plus.methods import selector
from infllm_plus.search import scoring
from infllm_plus.search.blocks import Choice, find_top_block, put_best_last
from tests.support.naive import NaiveModel
from tests.support.runs import assert_close, feed, in_calls, naive_in_calls, patched
from tests.support.tiny import TINY, TYPES, random_ids, tiny_model

# Logits from the InfLLM authors' attention code (thunlp/InfLLM, commit 12b7079) on a random Llama. One mask in it was
# corrected, so that it counts the keys at the window's edge once.
GOLDEN = Path(__file__).parents[1] / "data" / "golden"
CASES = json.loads((GOLDEN / "cases.json").read_text())


@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_matches_the_authors_code(name, backend):
    tensors = load_file(GOLDEN / "cases.safetensors")
    model = patch_model(AutoModelForCausalLM.from_pretrained(GOLDEN / "model"), CASES[name]["config"], backend=backend)
    logits = in_calls(model, tensors[f"{name}.input_ids"].view(1, -1), CASES[name]["calls"])
    assert_close(logits, tensors[f"{name}.logits"].view(logits.shape), 1e-3)


@pytest.mark.parametrize("calls", [[68], [1] * 68, [30, 1, 1, 36], [60, *[1] * 8]])
def test_default_equals_the_unpatched_model_until_more_than_topk_blocks_are_evicted(calls):
    ids = random_ids(68)  # The fourth block is evicted after the last of these.
    assert_close(in_calls(patched(), ids, calls), tiny_model()(ids).logits)


def test_default_departs_from_the_unpatched_model_with_the_next_token():
    ids = random_ids(69)
    assert (in_calls(patched(), ids, [68, 1]) - tiny_model()(ids).logits)[:, -1].abs().max() > 1e-2


def test_origin_equals_the_unpatched_model_past_the_trained_window():
    ids = random_ids(300)
    assert_close(in_calls(patched("origin", chunk_size=37), ids, [150, 1, 149]), tiny_model()(ids).logits)


def random_settings(rng):
    n_local, block_size, topk = rng.randint(2, 24), rng.randint(1, 9), rng.randint(0, 4)
    renew_every = rng.randint(0, 9)
    return {
        "n_init": rng.choice([0, 1, 5, 30]),
        "n_local": n_local,
        "block_size": block_size,
        "topk": topk,
        "exc_block_size": rng.randint(1, n_local),
        "repr_topk": rng.randint(1, block_size),
        "perhead": rng.random() < 0.3,
        "renew_every": renew_every,
        "renew_queries": rng.randint(1, max(1, renew_every)),
        "base": rng.choice([None, 500.0]),
        "distance_scale": rng.choice([1.0, 0.5]),
    }


@pytest.mark.parametrize("seed", range(48))
def test_any_sizes_and_calls_match_the_naive_implementation(seed):
    rng = random.Random(seed)
    settings = {"type": TYPES[seed % 4] if seed % 8 < 4 else TYPES[seed % 2], **random_settings(rng)}
    settings |= {"type": "inf-llm-plus"} if seed >= 40 else {"renew_early": False, "best_last": False}
    naive = NaiveModel(tiny_model(), **settings)
    model = patch_model(
        tiny_model(),
        settings,
        chunk_size=rng.randint(1, 50),
        max_cached_block=max(1, settings["topk"] + rng.randint(0, 3)),
        cache_strategy=rng.choice(["lru", "fifo", "lru-s"]),
        faiss=rng.random() < 0.5,
    )
    cache = MemoryCache(model)
    for call in range(12):
        ids = random_ids(rng.choice([1, 1, 2, rng.randint(3, 40)]), seed=100 * seed + call)
        options = rng.choice([{}, {}, {"read_only": True}, {"score_from": rng.randint(0, ids.shape[1])}])
        assert_close(feed(model, cache, ids, **options), naive.call(ids, **options), 2e-4)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm", "stream-llm"])
def test_every_length_across_the_window_and_block_edges(kind):
    settings = {"type": kind, "n_init": 2, "n_local": 8, "block_size": 3, "topk": 2, "exc_block_size": 4}
    model = patch_model(tiny_model(), settings)
    for length in range(1, 32):
        ids = random_ids(length + 1, seed=length)
        expected = naive_in_calls(NaiveModel(tiny_model(), **settings), ids, [length, 1])
        assert_close(in_calls(model, ids, [length, 1]), expected)


def read_and_decode(model):
    return in_calls(model, random_ids(220), [130, 1, 1, 48, *[1] * 40])


@functools.cache
def logits_by_default(kind):
    return read_and_decode(patched(kind))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(
    "settings",
    [
        {"max_cached_block": 3, "cache_strategy": "fifo"},
        {"max_cached_block": 4, "cache_strategy": "lru-s"},
        {"max_cached_block": 100},
        {"chunk_size": 1},
        {"chunk_size": 27},
        {"backend": "reference"},
    ],
    ids=str,
)
def test_settings_for_speed_do_not_change_the_output(kind, settings):
    assert_close(read_and_decode(patched(kind, **settings)), logits_by_default(kind))


@pytest.mark.parametrize(
    ("changes", "renewals"),
    [
        ({"renew_early": False, "best_last": False}, [206, 212, 218, 224]),
        ({"renew_early": False, "best_last": True, "topk": 8}, [206, 212, 218, 224]),
        ({"renew_early": True, "best_last": True}, [202, 204, 208, 214, 220, 226]),
        ({"renew_early": True, "renew_every": 32, "renew_queries": 8}, [202, 204, 208, 216]),
        ({"renew_early": True, "renew_every": 0}, []),
    ],
    ids=str,
)
def test_questions_and_renewals_select_what_the_naive_implementation_selects(changes, renewals):
    settings = {**TINY, "topk": 5, "renew_every": 6, "renew_queries": 3, "retrieval_layers": (0, 1), **changes}
    ids, calls = random_ids(230), [200, *[1] * 30]
    naive, model = NaiveModel(tiny_model(), type="inf-llm-plus", **settings), patched(**settings)
    cache = MemoryCache(model)
    with cache.trace() as trace:
        assert_close(in_calls(model, ids, calls, cache), naive_in_calls(naive, ids, calls))
    assert [entry.position for entry in trace] == [192, *renewals]
    blocks = [[(start - 4) // 8 for start, _ in entry.ranges] for entry in trace]
    assert blocks == [sorted(selected) for _, selected in naive.selections]


@pytest.mark.parametrize("seed", [*range(10), 16, 27, 31, 34])  # In the last four, a run goes on in the window.
def test_a_repositioned_passage_stands_where_the_naive_implementation_puts_it(seed, monkeypatch):
    rng, moves, place = random.Random(seed), [], selector.put_best_last

    def watched(*arguments):
        moves.append((choice := place(*arguments)).reposition)
        return choice

    monkeypatch.setattr(selector, "put_best_last", watched)
    settings = {**random_settings(rng), "topk": rng.randint(2, 7), "best_last": True}
    naive, model = NaiveModel(tiny_model(), **settings), patched(chunk_size=rng.randint(1, 50), **settings)
    cache = MemoryCache(model)
    for turn, length in enumerate([200, 40, 30, 60]):
        ids = random_ids(length, seed=100 * seed + turn)
        prompt = length - rng.randint(0, 28)  # Long answers push the new place of the run out of the window.
        assert_close(feed(model, cache, ids, score_from=prompt), naive.call(ids, score_from=prompt), 2e-4)
    assert any(moves)


@pytest.mark.parametrize("length", [185, 192, 193, 195, 200, 215])
def test_a_crop_around_a_repositioning_leaves_no_trace_of_it(length):
    model, ids = patched(topk=6, best_last=True, renew_every=6, renew_queries=3), random_ids(240, seed=7)
    cache, naive = MemoryCache(model), NaiveModel(tiny_model(), **{**TINY, "topk": 6, "best_last": True})
    expected = feed(model, cache, ids, score_from=200)
    naive.call(ids[:, :200])
    assert naive.top_block is not None
    cache.crop(length - 240)
    if length > 192:  # The selection is kept. From 196 to 199 a lone token would see one block fewer than its step did.
        assert_close(feed(model, cache, ids[:, length:], score_from=0)[:, :1], expected[:, length : length + 1])
    else:
        fresh = MemoryCache(model)
        feed(model, fresh, ids[:, :192], read_only=True)
        fresh.crop(length - 192)
        assert_close(*(feed(model, each, ids[:, length:], read_only=True) for each in (cache, fresh)))


def test_the_best_run_of_blocks_goes_last_and_each_run_keeps_its_order():
    choice = Choice((1, 2, 3, 7, 9, 10), (0.0, 9.0, 0.1, 2.0, 1.0, 0.5))
    assert put_best_last(choice, None) == ((9, 10, 7, 1, 2, 3), (1.0, 0.5, 2.0, 0.0, 9.0, 0.1), None)


@pytest.mark.parametrize(
    ("agreement", "evicted", "blocks", "reposition"),
    [
        pytest.param({9: 2, 7: 1}, 20, (7, 1, 2, 3, 9, 10), (2, 500), id="repositioned"),
        pytest.param({9: 2, 7: 1}, 11, (7, 1, 2, 3, 9, 10), None, id="goes on in the window"),
        pytest.param({9: 2, 21: 3}, 20, (9, 10, 7, 1, 2, 3), None, id="the window wins"),
    ],
)
def test_the_top_block_takes_its_run_to_the_question(agreement, evicted, blocks, reposition):
    choice = Choice((1, 2, 3, 7, 9, 10), (0.0, 9.0, 0.1, 2.0, 1.0, 0.5))
    agreement = torch.tensor([agreement.get(block, 0) for block in range(24)])
    placed = put_best_last(choice, find_top_block(agreement, choice.blocks, evicted, 500))
    assert (placed.blocks, placed.reposition) == (blocks, reposition)


@pytest.mark.parametrize(("question_tokens", "top_block"), [(None, 10), (8, 0)])
def test_an_instruction_that_overflows_the_initial_tokens_is_not_taken_for_the_answer(
    monkeypatch, question_tokens, top_block
):
    def drawn_to_the_start(*arguments):
        scores = scoring.score_blocks(*arguments)
        scores.blocks.zero_()[[0, 10]] = torch.tensor([5.0, 1.0])
        return scores

    monkeypatch.setattr(selector, "score_blocks", drawn_to_the_start)
    model = patched(topk=6, best_last=True)
    cache = MemoryCache(model)
    model.generate(random_ids(200), cache=cache, max_new_tokens=1, question_tokens=question_tokens)
    state = cache._state.sequences[0].method.selector.state
    assert {0, 10} <= set(state.choice.blocks)
    assert state.top_block.block == top_block


@pytest.mark.parametrize("kind", TYPES)
def test_the_causal_mode_equals_decoding_and_never_looks_ahead(kind):
    model, ids = patched(kind, renew_every=10), random_ids(190)
    scored = feed(model, None, ids, score_from=150)
    assert_close(scored, in_calls(model, ids, [150, *[1] * 40]))
    for changed in (150, 163, 189):
        other = ids.clone()
        other[0, changed] = 2
        assert torch.equal(feed(model, None, other, score_from=150)[:, : changed - 190], scored[:, : changed - 190])


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_stay_near_float32(kind, dtype):
    ids = random_ids(60)
    logits = patched(kind).to(dtype)(ids).logits.float()
    exact = patched(kind)(ids).logits
    assert (logits - exact).norm() < 0.06 * exact.norm()


@pytest.mark.parametrize("kind", TYPES)
def test_unused_memory_is_never_read(kind, monkeypatch):
    ids, calls = random_ids(200), [150, 20, *[1] * 30]
    expected = in_calls(patched(kind), ids, calls)
    empty = torch.empty

    def poisoned(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 99)

    model = patched(kind)
    monkeypatch.setattr(torch, "empty", poisoned)
    assert torch.equal(in_calls(model, ids, calls), expected)


def test_scoring_in_rounds_changes_nothing(monkeypatch):
    ids, calls, settings = random_ids(210), [200, *[1] * 10], {"renew_every": 4, "renew_queries": 4}
    expected, sizes, scan = in_calls(patched(**settings), ids, calls), [], index.KeyIndex.logits

    def watched(*arguments):
        sizes.append((logits := scan(*arguments)).numel())
        return logits

    monkeypatch.setattr(scoring, "_MOST_LOGITS", 130)
    monkeypatch.setattr(index.KeyIndex, "logits", watched)
    assert_close(in_calls(patched(**settings), ids, calls), expected)
    assert 100 < max(sizes) <= 130
