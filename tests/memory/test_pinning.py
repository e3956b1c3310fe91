"""Pinned host memory, on the pretend card: taken ahead and off the model's thread, within the plan, and given back."""

import gc
import threading

import pytest
import torch

from infllm_plus import Document, MemoryCache, patch_model, plan_memory
from infllm_plus.memory import staging, transfers
from infllm_plus.memory.pinning import Pinner
from infllm_plus.plan import card as planned
from tests.support.pretend_card import pretend_card
from tests.support.runs import assert_close, feed, in_calls
from tests.support.tiny import TINY, random_ids, tiny_model, tiny_tokenizer

SIZES = {**TINY, "n_local": 64, "exc_block_size": 32, "block_size": 4, "chunk_size": 64}
IDS = random_ids(600)
SMALL_NUMBERS = 4096  # Bytes in which torch keeps the slots and steps that were sent to the card.

pytestmark = pytest.mark.usefixtures("no_self_test")


def model_on(device, **settings):
    return patch_model(tiny_model(vocab_size=300).to(device), SIZES | settings)


@pytest.mark.parametrize("reader", ["one call", "Document"])
def test_slabs_are_pinned_on_other_threads_a_chunk_or_more_before_they_are_written(monkeypatch, reader):
    passes, started, leads, threads = [], {}, [], set()
    start, pin, finish = Pinner.pin, Pinner._pin, transfers.Host.finish_pinning

    def noting_the_start(*arguments):
        started[future := start(*arguments)] = len(passes)
        return future

    monkeypatch.setattr(Pinner, "pin", noting_the_start)
    monkeypatch.setattr(Pinner, "_pin", lambda *arguments: threads.add(threading.current_thread()) or pin(*arguments))
    monkeypatch.setattr(
        transfers.Host,
        "finish_pinning",
        lambda host, future: leads.append((len(passes), len(passes) - started[future])) or finish(host, future),
    )
    with pretend_card():
        model = model_on("cuda")
        model.model.norm.register_forward_hook(lambda *_: passes.append(1))
        if reader == "Document":
            Document.read(model, tiny_tokenizer(), "sea " * 150, progress=False)
        else:
            model(IDS.cuda(), read_only=True)
    later = [lead for number, lead in leads if number > 2]  # Nothing is known before the first evictions.
    assert len(later) >= 8 and min(later) >= 1
    assert len(leads) == len(started), "a slab was pinned that the text did not need"
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("settings", [{}, {"pin_memory": False}, {"host_memory": "1MiB", "spill_dir": "."}], ids=str)
@pytest.mark.parametrize("ending", ["reset", "del"])
def test_pinned_memory_stays_within_the_plan_and_goes_back(monkeypatch, tmp_path, settings, ending):
    monkeypatch.chdir(tmp_path)
    for module in (staging, planned):
        monkeypatch.setattr(module, "BATCH_BYTES", 1 << 15)
    with pretend_card() as card:
        model, ids = model_on("cuda", **settings), IDS.repeat(1, 3 if "spill_dir" in settings else 1).cuda()
        plan, cache = plan_memory(model, tokens=ids.shape[1]), MemoryCache(model)
        gc.disable()
        try:
            feed(model, cache, ids, logits_to_keep=1)
            store = plan.host_bytes if settings.get("pin_memory", True) else 0
            assert bool(cache.stats().disk_bytes) == ("spill_dir" in settings)
            assert 10 * SMALL_NUMBERS < card.pinned.peak_bytes <= store + plan.staging_bytes + SMALL_NUMBERS
            if ending == "reset":
                cache.reset()
            else:
                del cache
            assert card.pinned.bytes <= SMALL_NUMBERS
        finally:
            gc.enable()


def test_a_fork_keeps_the_blocks_that_it_shares():
    with pretend_card() as card:
        model = model_on("cuda")
        cache = MemoryCache(model)
        feed(model, cache, IDS.cuda(), read_only=True)
        fork, pinned = cache.fork(), card.pinned.bytes
        cache.reset()
        assert card.pinned.bytes == pinned
        got = feed(model, fork, IDS[:, :40].cuda())
    assert_close(got.cpu(), on_the_cpu(), 1e-3)


def on_the_cpu():
    model = model_on("cpu")
    cache = MemoryCache(model)
    feed(model, cache, IDS, read_only=True)
    return feed(model, cache, IDS[:, :40])


@pytest.mark.parametrize("limit", [0, 50_000])
def test_where_the_system_refuses_to_pin_more_it_warns_once_and_gives_the_same_output(limit):
    calls = [560, *[1] * 40]
    expected = in_calls(model_on("cpu"), IDS, calls)
    with pretend_card(pin_limit=limit) as card, pytest.warns(UserWarning, match="pin no more") as caught:
        got = in_calls(model_on("cuda"), IDS.cuda(), calls)
    assert sum("pin no more" in str(warning.message) for warning in caught) == 1
    assert card.pinned.peak_bytes >= limit // 2
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)
