"""Forks, crops, batches and misuse of a MemoryCache."""

import copy
import random

import pytest
import torch
from transformers import DynamicCache

from infllm_plus import CacheError, InputError, MemoryCache, patch_model, unpatch_model
from tests.support.runs import assert_close, feed, in_calls, patched
from tests.support.tiny import TINY, TYPES, random_ids


def filled(model, tokens=150, **options):
    cache = MemoryCache(model)
    feed(model, cache, random_ids(tokens), **options)
    return cache


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("branch", [MemoryCache.fork, copy.deepcopy])
def test_branches_do_not_affect_each_other(kind, branch):
    model, calls = patched(kind, renew_every=9), [1] * 12 + [48]
    parent = filled(model)
    child = branch(parent)
    ours, theirs = random_ids(60, seed=1), random_ids(60, seed=2)
    got = [in_calls(model, ours, calls, child), in_calls(model, theirs, calls, parent), feed(model, child, theirs)]
    solo = filled(model)
    assert torch.equal(got[0], in_calls(model, ours, calls, solo))
    assert torch.equal(got[1], in_calls(model, theirs, calls, filled(model)))
    assert torch.equal(got[2], feed(model, solo, theirs))


def test_a_fork_shares_the_stored_blocks_and_the_index():
    cache = filled(patched(), 600)

    def shared_parts(branch):
        return [
            held.tensor.data_ptr()
            for held in branch._state.sequences[0].method.held()
            if held.is_index or not held.on_device
        ]

    assert shared_parts(cache.fork()) == shared_parts(cache) != []


@pytest.mark.parametrize("seed", range(18))
def test_a_crop_equals_the_original_run_up_to_there(seed):
    rng = random.Random(seed)
    renewing = {"renew_every": 7, "renew_queries": 4, "renew_early": seed >= 12}
    model = patched("origin" if seed == 0 else "inf-llm-plus", n_init=seed % 3 * 4, **renewing)
    cache, snapshots = MemoryCache(model), []
    for call, count in enumerate([rng.randint(1, 30), 1, 90, *[1] * 20, 25, *[1] * 10]):
        snapshots.append(cache.fork())
        feed(model, cache, random_ids(count, seed=call))
    ids, calls = random_ids(40, seed=99), [1] * 15 + [25]
    for snapshot in [snapshots[-1], *rng.sample(snapshots[3:], 2), snapshots[seed % 3]]:
        cropped = cache.fork()
        cropped.crop(snapshot.get_seq_length() - cache.get_seq_length())
        assert_close(in_calls(model, ids, calls, cropped), in_calls(model, ids, calls, snapshot.fork()), 2e-5)


@pytest.mark.parametrize("kind", ["stream-llm", "infinite-lm", "inf-llm"])
def test_a_crop_that_cannot_be_exact_is_refused_and_changes_nothing(kind):
    model = patched(kind)
    cache, ids = filled(model), random_ids(10, seed=1)
    with pytest.raises(CacheError, match=r"Cannot crop.*fork"):
        cache.crop(-60)
    cache.crop(0)
    assert torch.equal(feed(model, cache, ids), feed(model, filled(model), ids))


def test_a_window_takes_back_a_few_tokens():
    model, ids = patched("stream-llm"), random_ids(10, seed=1)
    cache = filled(model)
    feed(model, cache, random_ids(30, seed=2))
    cache.crop(150)
    assert_close(feed(model, cache, ids), feed(model, filled(model), ids))


@pytest.mark.parametrize("kind", TYPES)
def test_each_padded_row_equals_its_solo_run(kind):
    model = patched(kind, chunk_size=40, renew_every=8)
    calls = [[170, 1, 45, 170], [1, 1, 1, 1], [3, 30, 0, 12], *[[1, 1, 1, 1]] * 10]
    cache, solos, mask = MemoryCache(model), [MemoryCache(model) for _ in range(4)], torch.ones(4, 0, dtype=torch.long)
    for call, lengths in enumerate(calls):
        ids = random_ids(max(lengths), seed=call, rows=4)
        new = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
        new[1] = new[1].flip(0)  # This row is padded on the right.
        mask = torch.cat([mask, new], 1)
        logits = feed(model, cache, ids, attention_mask=mask)
        for row, solo in enumerate(solos):
            if lengths[row]:
                ours, alone = logits[row, new[row, -logits.shape[1] :]], feed(model, solo, ids[row, new[row]][None])[0]
                assert_close(ours, alone[len(alone) - len(ours) :])


def test_a_crop_counts_columns_and_each_row_loses_only_its_own_tokens():
    model = patched()
    ids, mask = random_ids(130, rows=2), torch.ones(2, 130, dtype=torch.long)
    mask[0, :20] = mask[1, 100:115] = 0
    whole, part = MemoryCache(model), MemoryCache(model)
    for cache in (whole, part):
        feed(model, cache, ids[:, :100], attention_mask=mask[:, :100])
    feed(model, whole, ids[:, 100:], attention_mask=mask)
    whole.crop(-30)
    assert_close(feed(model, whole, ids[:, :5]), feed(model, part, ids[:, :5]))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("tokens", [3, 50, 200])
def test_an_exported_text_goes_on_as_the_original(kind, tokens):
    model, ids, calls = patched(kind, "gemma2"), random_ids(60, seed=1), [1, 40, *[1] * 19]
    cache = filled(model, tokens, read_only=True)
    restored = MemoryCache.import_state(model, *cache.export_state())
    assert_close(in_calls(model, ids, calls, restored), in_calls(model, ids, calls, cache))


def test_an_export_is_not_changed_by_what_the_cache_does_next():
    model = patched()
    cache = filled(model, 200, read_only=True)
    tensors, _ = cache.export_state()
    expected = copy.deepcopy(tensors)
    cache.crop(-20)
    feed(model, cache, random_ids(80, seed=1))
    assert_close(tensors, expected, 0)


def test_a_cache_filled_in_inference_mode_goes_on_outside_it():
    model, ids = patched("inf-llm"), random_ids(20, seed=1)
    with torch.inference_mode():
        cache = filled(model)
    assert torch.equal(feed(model, cache, ids), feed(model, filled(model), ids))


def test_an_interrupt_between_layers_makes_the_cache_refuse_until_reset():
    model = patched()
    cache = filled(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        feed(model, cache, random_ids(5))
    for use in (lambda: feed(model, cache, random_ids(5)), cache.fork, lambda: cache.crop(-1)):
        with pytest.raises(CacheError, match="half updated"):
            use()
    cache.reset()
    assert torch.equal(feed(model, cache, random_ids(5)), model(random_ids(5)).logits)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 5, 155)}, InputError, "4D"),
        ({"attention_mask": torch.ones(1, 77)}, InputError, "155"),
        ({"attention_mask": (torch.arange(155) > 3)[None]}, InputError, "differs"),
        ({"attention_mask": torch.zeros(1, 5)}, InputError, "empty"),
        ({"position_ids": torch.arange(5)[None]}, InputError, "position_ids"),
        ({"output_attentions": True}, InputError, "trace"),
        ({"score_form": 2}, InputError, "score_form"),
        ({"is_causal": False}, InputError, "is_causal"),
        ({"score_from": 6}, InputError, "0 to 5"),
        ({"ids": random_ids(0)}, InputError, "empty"),
        ({"ids": random_ids(5)[0]}, InputError, "2D"),
        ({"ids": random_ids(5, rows=2)}, CacheError, "1 rows"),
    ],
)
def test_a_bad_call_names_its_cause_and_leaves_the_cache_as_it_was(options, error, message):
    model, ids = patched(), random_ids(5, seed=1)
    cache = filled(model)
    with pytest.raises(error, match=message):
        feed(model, cache, **{"ids": ids, **options})
    assert torch.equal(feed(model, cache, ids), feed(model, filled(model), ids))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: patched(), "another model"),
        (copy.deepcopy, "another model"),
        (lambda model: patch_model(model, TINY, topk=2), "other settings"),
        (lambda model: model.to(torch.bfloat16), "Move the model back"),
        (unpatch_model, "not patched"),
    ],
)
def test_a_cache_is_refused_by_a_model_that_did_not_fill_it(change, message):
    model = patched()
    cache = filled(model)
    with pytest.raises(CacheError, match=message):
        feed(change(model), cache, random_ids(5))


def test_a_cache_filled_under_autocast_is_refused_outside_it():
    model = patched()
    with torch.autocast("cpu", torch.bfloat16):
        cache = filled(model)
    with pytest.raises(CacheError, match="autocast"):
        feed(model, cache, random_ids(5))


def test_a_foreign_cache_is_refused():
    with pytest.raises(CacheError, match=r"DynamicCache.*MemoryCache"):
        feed(patched(), DynamicCache(), random_ids(5))
