"""Selecting by the initial queries, for a question that precedes the text."""

import random

import pytest

from infllm_plus import CacheError, ConfigError, MemoryCache, load_config, patch_model
from tests.support.naive import NaiveModel
from tests.support.runs import assert_close, feed, in_calls, patched
from tests.support.tiny import TINY, random_ids, tiny_model

SETTINGS = {"question_first": True, "n_init": 13, "topk": 5}


@pytest.mark.parametrize("seed", range(8))
def test_it_matches_the_naive_implementation_however_the_initial_tokens_arrive(seed):
    rng = random.Random(seed)
    settings = {**SETTINGS, "n_init": rng.choice([3, 13, 40]), "best_last": bool(seed % 2), "renew_every": 8}
    naive, model = NaiveModel(tiny_model(), **{**TINY, **settings}), patched(chunk_size=rng.randint(1, 50), **settings)
    cache = MemoryCache(model)
    for call, length in enumerate([rng.randint(2, 9), 1, rng.randint(2, 9), 170, *[1] * 10, 20]):
        ids = random_ids(length, seed=100 * seed + call)
        assert_close(feed(model, cache, ids), naive.call(ids), 2e-4)


def test_it_changes_the_selection_only_when_the_start_of_the_question_is_unknown():
    def selected(question_first, **options):
        model = patched(**{**SETTINGS, "question_first": question_first})
        with (cache := MemoryCache(model)).trace() as trace:
            model.generate(random_ids(250), cache=cache, max_new_tokens=1, **options)
        return trace[0].ranges

    assert selected(True) != selected(False)
    assert selected(True, question_tokens=8) == selected(False, question_tokens=8)


def test_the_initial_queries_survive_a_fork_an_export_and_a_crop():
    model, ids = patched(**SETTINGS), random_ids(200)
    expected, cache, cropped = model(ids).logits[:, 160:], MemoryCache(model), MemoryCache(model)
    feed(model, cache, ids[:, :160], read_only=True)
    feed(model, cropped, ids[:, :8], read_only=True)
    feed(model, cropped, random_ids(30, seed=5), read_only=True)
    cropped.crop(-30)
    feed(model, cropped, ids[:, 8:160], read_only=True)
    for each in (cache.fork(), MemoryCache.import_state(model, *cache.export_state()), cropped):
        assert_close(feed(model, each, ids[:, 160:]), expected)


def test_a_text_that_was_read_without_it_is_refused():
    reader, model, ids = patched(**{**SETTINGS, "question_first": False}), patched(**SETTINGS), random_ids(200)
    feed(reader, cache := MemoryCache(reader), ids[:, :160], read_only=True)
    imported = MemoryCache.import_state(model, *cache.export_state())
    with pytest.raises(CacheError, match="Read the text again with question_first"):
        feed(model, imported, ids[:, 160:])
    options = {"max_new_tokens": 3, "question_tokens": 8}  # The cache is unharmed.
    assert model.generate(ids, cache=imported, **options).equal(reader.generate(ids, cache=cache, **options))


def test_an_export_keeps_the_positions_of_initial_queries_with_a_gap():
    model, ids = patched(**SETTINGS), random_ids(200)
    feed(model, cache := MemoryCache(model), ids[:, :1])
    feed(model, cache, ids[:, 1:100], read_only=True)
    imported, other = MemoryCache.import_state(model, *cache.export_state()), random_ids(190, seed=3)
    for each in (cache, imported):
        each.crop(-92)
    assert_close(feed(model, imported, other), feed(model, cache, other))
    assert imported._state.sequences[0].method.selector.initial_queries.of_layer(1).shape[1] == 12


def test_a_rope_that_changes_with_the_length_does_not_make_the_calls_matter():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = patch_model(tiny_model(num_hidden_layers=1, rope_parameters=rope), {**TINY, **SETTINGS})
    ids = random_ids(256)
    assert_close(*(in_calls(model, ids, [first, 256 - first])[:, -8:] for first in (16, 64)))


def test_it_needs_initial_tokens():
    with pytest.raises(ConfigError, match="Raise n_init"):
        load_config(question_first=True, n_init=0)
