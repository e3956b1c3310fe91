"""Budgets hold, and never change the output."""

import errno
import os
import pickle
import re
import subprocess
import sys
from copy import deepcopy

import pytest
import torch

from infllm_plus import ConfigError, Document, MemoryBudgetError, MemoryCache, load_config, patch_model, plan_memory
from infllm_plus.engine import admission
from infllm_plus.engine.patch import patch_of
from infllm_plus.hf import run
from infllm_plus.memory import spill
from infllm_plus.plan import machine
from infllm_plus.plan.usage import fit
from tests.support.peaks import PeakMemory
from tests.support.runs import assert_close, feed, in_calls, patched
from tests.support.tiny import TINY, random_ids, tiny_model, tiny_tokenizer


def answer(model, cache, tokens=900):
    feed(model, cache, random_ids(tokens), logits_to_keep=1)
    return in_calls(model, random_ids(40, seed=1), [1] * 40, cache)


def needs(model, tokens):
    """All but the index."""
    plan = plan_memory(model, tokens=tokens)
    return plan.device_bytes - plan.items["index"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("24GiB", 24 * 2**30),
        ("24 GB", 24 * 10**9),
        ("1.5g", 3 * 2**29),
        (5e9, 5 * 10**9),
        (0.3, 0.3),
        ("30%", 0.3),
        (1, 1.0),
    ],
)
def test_sizes_are_read_as_people_write_them(written, meant):
    config = load_config(load_config(device_memory=written))
    assert (config.device_memory, type(config.device_memory)) == (meant, type(meant))


@pytest.mark.parametrize("key", ["device_memory", "host_memory"])
@pytest.mark.parametrize("value", [0, -1, "-4GiB", "0GB", "lots", 24, 1.5, "nan", "1e999GB", True, "4 GiBs", [1]])
def test_a_bad_size_is_refused_by_its_key(key, value):
    with pytest.raises(ConfigError, match=key):
        load_config({key: value})


def test_an_unusable_spill_dir_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    for name in ("file", "absent"):
        with pytest.raises(ConfigError, match="spill_dir"):
            patched(spill_dir=tmp_path / name)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_an_index_on_the_host_and_blocks_on_disk_give_the_same_output(kind, tmp_path):
    free = patched(kind, chunk_size=8)
    window = plan_memory(free, tokens=1004).cache_bytes - plan_memory(free, tokens=1004).index_bytes
    budgets = {"device_memory": needs(free, 900) + window + 12_000, "host_memory": "100KiB", "spill_dir": tmp_path}
    tight = patched(kind, chunk_size=8, **budgets)
    plan, cache = plan_memory(tight, tokens=940), MemoryCache(tight)
    assert torch.equal(answer(tight, cache), answer(free, MemoryCache(free)))
    stats = cache.stats()
    assert stats.device_bytes - window > 0
    assert stats.host_bytes <= 100 * 1024 < stats.disk_bytes
    assert stats.host_bytes + stats.disk_bytes > plan_memory(free, tokens=940).host_bytes + 8000
    assert sum(vars(stats)[tier] for tier in ("device_bytes", "host_bytes", "disk_bytes")) == pytest.approx(
        plan.cache_bytes + plan.host_bytes + plan.disk_bytes, rel=0.05
    )
    assert not os.listdir(tmp_path)


def test_the_index_gives_way_to_more_rows_and_forks_see_it_move():
    free = patched(chunk_size=8)
    window = plan_memory(free, tokens=900).cache_bytes - plan_memory(free, tokens=900).index_bytes
    tight, logits = patched(chunk_size=8, device_memory=needs(free, 900) + 3 * window), []
    for model in (free, tight):
        cache = MemoryCache(model)
        feed(model, cache, random_ids(900), logits_to_keep=1)
        assert cache.stats().device_bytes == window + cache.stats().index_bytes
        branch = cache.fork()
        branch.batch_repeat_interleave(3)
        logits.append(feed(model, branch, random_ids(8, rows=3), logits_to_keep=1))
    assert cache.stats().device_bytes < window + cache.stats().index_bytes
    assert torch.equal(*logits)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm", "origin"])
def test_a_tight_budget_shrinks_the_chunk_and_the_peak_stays_under_it(kind):
    budget = needs(patched(kind, chunk_size=100), 500)
    model, ids = patched(kind, device_memory=budget), random_ids(500)
    plan = plan_memory(model, tokens=500)
    assert plan.config.chunk_size < 100
    with PeakMemory(model) as memory:
        logits = model(ids, logits_to_keep=1).logits
    assert memory.peak - plan.host_bytes <= budget
    assert_close(logits, patched(kind)(ids, logits_to_keep=1).logits)


def test_only_unset_sizes_shrink():
    budget = needs(patched(chunk_size=8, max_cached_block=3), 200)
    assert patch_of(patched(device_memory=budget)).sizes.max_cached_block == 3
    patched(device_memory=budget)(random_ids(200), logits_to_keep=1)
    with pytest.raises(MemoryBudgetError, match="Set chunk_size: 8 and max_cached_block: 3"):
        patched(device_memory=budget, chunk_size=64, max_cached_block=9)(random_ids(200), logits_to_keep=1)


def test_device_bytes_stay_under_the_budget_for_a_million_tokens():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes = {"n_init": 0, "n_local": 256, "block_size": 256, "topk": 1, "exc_block_size": 256, "chunk_size": 4096}
    model = tiny_model(**shape, num_hidden_layers=1, max_position_embeddings=2048)
    budget, ids = 14 * 2**20, random_ids(2**16)
    cache = MemoryCache(patch_model(model, sizes, device_memory=budget))
    for piece in range(1, 17):  # A selection scans the whole text, so there is one each time that it has doubled.
        feed(model, cache, ids, logits_to_keep=1, read_only=piece not in (1, 2, 4, 8, 16))
        assert cache.stats().device_bytes <= budget
    stats = cache.stats()
    assert stats.tokens == 2**20
    assert stats.device_bytes < stats.index_bytes / 2


def test_a_selection_among_80k_tokens_fits_8_mib():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    sizes = {"n_init": 4, "n_local": 128, "block_size": 8, "topk": 3, "exc_block_size": 128}
    model, ids = patch_model(tiny_model(**shape), sizes, device_memory="8MiB"), random_ids(80_000)
    feed(model, cache := MemoryCache(model), ids[:, :-128], logits_to_keep=1, read_only=True)
    with PeakMemory(model) as memory, cache.trace() as trace:
        feed(model, cache, ids[:, -128:], logits_to_keep=1)
    assert trace and memory.peak + cache.stats().device_bytes <= 8 * 2**20


def test_a_prompt_that_cannot_fit_is_refused_unread_and_the_cache_goes_on():
    model, free = patched(host_memory="200KiB"), patched()
    cache = MemoryCache(model)
    with model.model.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("It was read.")):
        for read in (lambda ids: model.generate(ids, max_new_tokens=1), lambda ids: feed(model, cache, ids)):
            with pytest.raises(MemoryBudgetError, match=r"(?s)host_memory.*longest context.*spill_dir"):
                read(random_ids(5000))
    assert torch.equal(feed(model, cache, random_ids(200)), free(random_ids(200)).logits)


def test_a_document_is_checked_whole_before_it_is_read():
    tokenizer = tiny_tokenizer()
    model = patch_model(tiny_model(vocab_size=len(tokenizer)), TINY, host_memory="200KiB", chunk_size=64)
    model.model.register_forward_pre_hook(lambda *_: pytest.fail("It was read."))
    with pytest.raises(MemoryBudgetError, match="host_memory"):
        Document.read(model, tokenizer, "word " * 1000)


def test_caches_share_the_budget_and_give_it_back():
    model = patched(host_memory="210KiB")
    first = MemoryCache(model)
    feed(model, first, random_ids(300))
    with pytest.raises(MemoryBudgetError, match="host_memory"):
        model(random_ids(300))
    first.reset()
    model(random_ids(300))


def test_decoding_past_the_budget_stops_with_the_cause():
    with pytest.raises(MemoryBudgetError, match="host_memory"):
        patched(host_memory="80KiB").generate(random_ids(20), min_new_tokens=300, max_new_tokens=300)


def test_logits_for_every_position_count():
    model = patch_model(tiny_model(vocab_size=20_000), TINY, device_memory="16MiB")
    with pytest.raises(MemoryBudgetError, match="logits_to_keep=1"):
        model(random_ids(300))


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"logits_to_keep": torch.tensor([0, 150, -1])}, [0, 150, 299]),
        ({"logits_to_keep": torch.arange(300) % 150 == 0}, [0, 150]),
        ({"logits_to_keep": 1, "output_hidden_states": True}, [299]),
    ],
)
def test_only_the_logits_that_are_kept_count(options, columns):
    model, ids = patch_model(tiny_model(vocab_size=20_000), TINY, device_memory="16MiB"), random_ids(300)
    expected = patch_model(tiny_model(vocab_size=20_000), TINY)(ids).logits[:, columns]
    assert_close(model(ids, **options).logits, expected)
    with pytest.raises(MemoryBudgetError, match="logits_to_keep=1"):
        model(ids, logits_to_keep=torch.arange(300))


def test_unset_budgets_come_from_what_is_free(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "host_memory", lambda: machine.Memory(free=600_000, total=10**6))
    with pytest.raises(MemoryBudgetError, match="free host memory"):
        patched()(random_ids(2000), logits_to_keep=1)
    model = patched(spill_dir=tmp_path)
    cache = MemoryCache(model)
    feed(model, cache, random_ids(2000), logits_to_keep=1)
    assert cache.stats().disk_bytes > 500_000


@pytest.mark.parametrize("total", [10**6, 10**7, 10**9])
@pytest.mark.parametrize("free", [50_000, 300_000, 600_000])
@pytest.mark.parametrize("device_memory", [None, "1GiB"])
def test_freeing_the_host_memory_that_a_refusal_names_is_just_enough(monkeypatch, free, total, device_memory):
    model = patched(device_memory=device_memory)

    def read_with(free):
        monkeypatch.setattr(machine, "host_memory", lambda: machine.Memory(free, total))
        model(random_ids(2000), logits_to_keep=1)

    with pytest.raises(MemoryBudgetError) as refusal:
        read_with(free)
    advised = load_config(host_memory=re.search("Free another (.+) of host memory", str(refusal.value))[1]).host_memory
    with pytest.raises(MemoryBudgetError):
        read_with(free + advised * 4 // 5)
    read_with(free + advised)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "prefix"),
    [
        ("0::/jobs/mine", "jobs", "memory.max", "memory.current", ""),
        ("0::/", ".", "memory.max", "memory.current", ""),
        ("3:cpu:/\n4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_containers_limit_counts(tmp_path, membership, folder, limit, usage, prefix):
    group, counters = f"sys/fs/cgroup/{folder}", f"anon 5\n{prefix}inactive_file 1000\n"
    files = {f"{group}/{limit}": "9000", f"{group}/{usage}": "5000", f"{group}/memory.stat": counters}
    for name, text in {"proc/self/cgroup": membership, "sys/fs/cgroup/jobs/mine/memory.max": "max", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n" * (name != f"{group}/memory.stat"))
    assert machine.host_memory(tmp_path) == (5000, 9000)


def test_a_full_disk_is_a_clear_error(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = patched(host_memory="50KiB", spill_dir=tmp_path)
    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(MemoryBudgetError, match=r"spill_dir.*No space left"):
        model(random_ids(400))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_spill_files_are_private_hold_no_descriptor_and_die_with_a_killed_process(tmp_path):
    script = f"""
import os, torch
from infllm_plus.memory.spill import allocate_on_disk
slabs = [allocate_on_disk({str(tmp_path)!r}, (4096,), torch.uint8).fill_(1) for _ in range(200)]
maps = [line for line in open("/proc/self/maps") if {str(tmp_path)!r} in line]
print(sum("(deleted)" in line for line in maps), len(os.listdir("/proc/self/fd")) < 50, flush=True)
os.kill(os.getpid(), 9)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, os.listdir(tmp_path)) == (-9, "200 True\n", [])


def test_the_longest_context_of_the_plan_can_be_generated_to_its_end():
    model = patched(host_memory="80KiB")
    longest = plan_memory(model, tokens=1).longest_context
    assert model.generate(random_ids(longest - 20), min_new_tokens=20, max_new_tokens=20).shape == (1, longest)


def test_a_question_is_checked_before_its_document_is_forked(monkeypatch):
    tokenizer = tiny_tokenizer()
    model = patch_model(tiny_model(vocab_size=len(tokenizer)), TINY, device_memory="1MiB")
    document = Document.read(model, tokenizer, "word " * 40, progress=False)
    document.ask("Why?", 2)
    monkeypatch.setattr(MemoryCache, "fork", lambda _: pytest.fail("It was forked."))
    with pytest.raises(MemoryBudgetError, match="fewer rows or beams"):
        document.ask("Why?", 2, num_beams=12)


def test_a_pickled_model_takes_no_cache_along():
    model = patched(host_memory="210KiB")
    cache = MemoryCache(model)
    expected = feed(model, cache, random_ids(300))
    assert torch.equal(pickle.loads(pickle.dumps(model))(random_ids(300)).logits, expected)


def test_the_index_keeps_to_what_is_there_when_the_budget_promises_more(monkeypatch):
    model = patched(device_memory="1GiB")
    monkeypatch.setattr(machine, "device_memory", lambda _: machine.Memory(free=1000, total=10**6))
    cache = MemoryCache(model)
    feed(model, cache, random_ids(400), logits_to_keep=1)
    assert not any(held.on_device for held in cache._state.sequences[0].method.held() if held.is_index)
    assert cache.stats().index_bytes > 0


def test_a_host_budget_that_the_machine_cannot_keep_warns_before_reading(monkeypatch, recwarn):
    model = patched(host_memory="1GiB")
    monkeypatch.setattr(machine, "device_memory", lambda _: machine.Memory(2**30, 2**30))
    monkeypatch.setattr(machine, "host_memory", lambda: machine.Memory(free=100_000, total=10**6))
    model(random_ids(100), logits_to_keep=1)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="not the memory that is free"):
        model(random_ids(400), logits_to_keep=1)


def test_a_spill_dir_that_has_gone_stops_only_the_jobs_that_need_it(tmp_path):
    model = patched(host_memory="50KiB", spill_dir=tmp_path)
    tmp_path.rmdir()
    model(random_ids(20))
    with pytest.raises(MemoryBudgetError, match="spill_dir has only 0 B"):
        model(random_ids(400))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_a_spill_dir_that_lies_in_memory_warns(kind, tmp_path, monkeypatch, recwarn):
    device, mounts = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    own = f"30 1 {os.major(device)}:{os.minor(device)} / /tmp rw shared:2 - {kind} none rw\n"
    mounts.write_text(f"29 1 999:9 / /dev/shm rw - tmpfs tmpfs rw\n{own}")
    monkeypatch.setattr(spill, "_MOUNTS", mounts)
    patched(spill_dir=tmp_path)
    assert any("is a tmpfs" in str(warning.message) for warning in recwarn) == (kind == "tmpfs")


@pytest.fixture(scope="module", params=[1, 4], ids="{} KV heads".format)
def many_blocks(request):
    """A model, its settings, and the exported state of 20,000 tokens in blocks of one."""
    reading = {"block_size": 1, "topk": 4, "n_init": 0, "n_local": 128, "exc_block_size": 128, "faiss": True}
    model = tiny_model(num_hidden_layers=1, num_key_value_heads=request.param, max_position_embeddings=512)
    feed(model, text := MemoryCache(patch_model(model, reading)), random_ids(20_000), logits_to_keep=1, read_only=True)
    return model, reading, text.export_state()


@pytest.mark.parametrize(
    ("settings", "question"), [({}, 8), ({}, 128), ({"renew_every": 64, "renew_queries": 64}, None)]
)
def test_the_budget_covers_a_selection_that_outweighs_all_else(many_blocks, settings, question):
    """The blocks are many, so that the numbers for each of them decide the peak."""
    (model, reading, state), ids = deepcopy(many_blocks), random_ids(20_000 + (question or 1))
    cache = MemoryCache.import_state(patch_model(model, reading, **settings), *state)
    planned, earlier = [], (held.tensor for held in cache._state.sequences[0].method.held())
    with pytest.MonkeyPatch.context() as patcher, PeakMemory(model, earlier) as memory:
        patcher.setattr(admission, "fit", lambda *job: planned.append(fit(*job)) or planned[-1])
        patcher.setattr(run, "_TOKENS_ADMITTED_AHEAD", 0)  # As when a budget is tight.
        tokens = 2 if question else 70
        model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, question_tokens=question, cache=cache)
    stats = cache.stats()
    assert 10**6 < memory.peak - stats.host_bytes <= max(usage.fullest.total for usage in planned)
