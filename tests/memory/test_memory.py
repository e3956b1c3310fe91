"""The tiers: what is held where, and what is copied."""

import gc
import mmap
import random
import sys
import weakref
from pathlib import Path

import pytest
import torch

from infllm_plus import MemoryCache
from infllm_plus.memory.allocator import Allocator
from infllm_plus.memory.slabs import Slabs
from infllm_plus.memory.slots import SlotTable
from infllm_plus.memory.transfers import Host
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from tests.support.runs import feed, in_calls, patched
from tests.support.tiny import random_ids

BLOCK_BYTES = 2 * 2 * 8 * 16 * 4  # Keys and values, KV heads, tokens, features, float32.


def stats_after(model, tokens):
    cache = MemoryCache(model)
    feed(model, cache, random_ids(tokens), logits_to_keep=1)
    return cache.stats()


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm", "stream-llm", "infinite-lm"])
def test_device_bytes_less_the_index_do_not_grow(kind):
    short, long = (stats_after(patched(kind), 32 * times) for times in (4, 40))
    assert short.device_bytes - short.index_bytes == long.device_bytes - long.index_bytes > 0
    stored = 2 * BLOCK_BYTES * ((1280 - 36) // 8) if kind.startswith("inf-llm") else 0
    assert stored <= long.host_bytes <= 1.5 * stored
    assert long.tokens == 1280


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_with_the_index_on_the_host_nothing_on_the_device_grows(kind):
    short, long = (stats_after(patched(kind, faiss=True), tokens) for tokens in (128, 1280))
    assert short.device_bytes == long.device_bytes
    assert short.index_bytes < long.index_bytes


def test_branching_at_every_turn_wastes_room_only_in_the_first_slab():
    model = patched()
    cache = MemoryCache(model)
    for turn in range(30):
        cache = cache.fork()
        feed(model, cache, random_ids(8, seed=turn), read_only=True)
    assert cache.stats().host_bytes == 2 * BLOCK_BYTES * ((240 - 36) // 8 + 7)


def test_only_the_layers_of_retrieval_heads_have_an_index():
    one, two = (stats_after(patched(retrieval_heads=heads), 400).index_bytes for heads in (["0.0"], ["0.0", "1.0"]))
    assert two == 2 * one > 0


def test_the_block_cache_has_max_cached_block_slots():
    small, large = (stats_after(patched(max_cached_block=slots), 400).device_bytes for slots in (3, 10))
    assert large - small == 2 * 7 * BLOCK_BYTES


def test_a_short_prompt_takes_little():
    model = patched(n_local=4096, topk=400, exc_block_size=512, distance_scale=0.01)
    stats = stats_after(model, 10)
    assert stats.device_bytes < 100_000
    assert stats.host_bytes == stats.index_bytes == 0


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_a_cache_with_room_copies_each_block_once(kind):
    model = patched(kind, max_cached_block=64, renew_every=4, renew_queries=2)
    cache = MemoryCache(model)
    with cache.trace() as trace:
        in_calls(model, random_ids(240), [200, *[1] * 40], cache)
    layers_for_each = 2 if kind == "inf-llm-plus" else 1
    distinct = {(entry.layer, span) for entry in trace for span in entry.ranges}
    stats = cache.stats()
    assert stats.misses == layers_for_each * len(distinct)
    assert stats.hits > 0


def test_between_selections_nothing_is_fetched():
    model = patched(renew_every=0)
    cache = MemoryCache(model)
    feed(model, cache, random_ids(200), read_only=True)
    assert cache.stats().misses == 0
    feed(model, cache, random_ids(8))
    in_calls(model, random_ids(40), [1] * 40, cache)
    assert (cache.stats().hits, cache.stats().misses) == (0, 2 * 3)


@pytest.mark.parametrize(("strategy", "victim"), [("fifo", 0), ("lru", 1), ("lru-s", 2)])
def test_each_strategy_drops_its_own_victim(strategy, victim):
    table = SlotTable(3, strategy, score_decay=0.5)
    slots, _ = table.place([0, 1, 2])
    table.credit([0, 1, 2], [0.0, 1.0, 0.4])
    assert table.place([0]) == ([slots[0]], [])
    table.credit([0], [0.3])
    assert table.place([7]) == ([slots[victim]], [7])


def test_slabs_behave_as_independent_lists_under_forks_and_truncation():
    rng, branches = random.Random(0), [(Slabs(Allocator(Host(False, False))), [])]
    for turn in range(400):
        slabs, expected = rng.choice(branches)
        action = rng.random()
        if action < 0.1:
            branches.append((slabs.fork(), list(expected)))
        elif action < 0.2:
            del expected[rng.randint(0, len(expected)) :]
            slabs.truncate(len(expected))
        else:
            new = [100 * turn + n for n in range(rng.randint(1, 20))]
            slabs.extend(torch.tensor(new))
            expected += new
    for slabs, expected in branches:
        assert [int(slabs[n]) for n in range(len(slabs))] == expected
        assert [n for piece in slabs.pieces(5) for n in piece.tolist()] == expected


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_a_finished_sequence_frees_its_memory_without_the_collector(kind):
    model = patched(kind)
    gc.disable()
    try:
        output = model.generate(random_ids(200), max_new_tokens=40, return_dict_in_generate=True)
        tensors = [weakref.ref(held.tensor) for held in output[CACHE_ARGUMENT]._state.sequences[0].method.held()]
        del output
        assert tensors
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_a_large_slab_lies_outside_the_heap_and_goes_back_to_the_system():
    def mapping_at(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= address < stop:
                return line
        return None

    torch.empty(1 << 24, dtype=torch.uint8)  # Once this is freed, glibc serves all smaller requests from its heap.
    with torch.inference_mode():
        slab = Allocator(Host(False, False)).new_slab((256, 1024), torch.zeros(1), is_index=False)
    address = slab.tensor.fill_(1).data_ptr()
    assert address % mmap.PAGESIZE == 0 and "[heap]" not in mapping_at(address)
    del slab
    assert mapping_at(address) is None
