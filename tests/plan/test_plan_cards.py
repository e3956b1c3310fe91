"""What a plan counts for a GPU, against the code that takes it. No card is needed."""

import math
from dataclasses import replace

import pytest
import torch

from infllm_plus import MemoryCache, patch_model, plan_memory
from infllm_plus.engine import admission
from infllm_plus.engine.patch import patch_of
from infllm_plus.plan import machine
from infllm_plus.plan.card import split_bytes
from tests.support.pretend_card import pretend_card
from tests.support.runs import feed, patched
from tests.support.tiny import TINY, random_ids, tiny_config, tiny_model

MIB, GIB = 2**20, 2**30


def on_a_card(tokens="64k", host_memory="64GiB", **settings):
    shape = {"hidden_size": 1024, "num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
    sizes = {"n_local": 4096, "block_size": 64, "topk": 48, "exc_block_size": 256}
    budgets = {"device_memory": "24GiB", "host_memory": host_memory}
    return plan_memory(tiny_config(**shape), sizes, tokens=tokens, **budgets, **settings)


@pytest.mark.parametrize("is_saved", [True, False], ids=["fetched from a save", "staged to unpinned slabs"])
def test_the_pinned_memory_through_which_blocks_pass_is_planned(is_saved):
    settings = TINY | {"topk": 6, "chunk_size": 64, "backend": "torch", "pin_memory": is_saved}
    model, ids = patch_model(tiny_model(head_dim=128), settings), random_ids(296)
    feed(model, cache := MemoryCache(model), ids[:, :292], read_only=True)
    with pretend_card() as card:
        model = patch_model(tiny_model(head_dim=128).cuda(), settings)
        cache = MemoryCache.import_state(model, *cache.export_state()) if is_saved else MemoryCache(model)
        feed(model, cache, ids[:, cache.get_seq_length() :].cuda())
        # This card copies at once, so it holds one batch where a real one may hold four.
        assert card.pinned.peak_bytes <= plan_memory(model, tokens=296).staging_bytes <= 4 * card.pinned.peak_bytes
        cache.reset()  # Gives the pinned memory back while there is a card.


def test_fetched_blocks_are_staged_inside_the_hosts_budget():
    assert on_a_card(tokens=100).staging_bytes == on_a_card(type="stream-llm").staging_bytes == 0
    plan = on_a_card()
    assert on_a_card(host_memory=plan.host_bytes + plan.staging_bytes).fits
    short = on_a_card(host_memory=plan.host_bytes)
    assert not short.fits
    assert on_a_card(host_memory=short.remedies[0].removeprefix("Allow ").removesuffix(" of host_memory.")).fits


def test_a_graph_has_a_pool_and_a_second_workspace_and_a_cpu_has_neither():
    """Only a real card can show their sizes."""
    plain, graphed = on_a_card(), on_a_card(cuda_graphs=True)
    assert on_a_card(backend="torch", cuda_graphs=True).items["workspace"] == plain.items["workspace"] > 0
    assert graphed.device_bytes - plain.device_bytes > plain.items["workspace"]
    on_the_cpu = plan_memory(tiny_config(), TINY, tokens=500, device_map="cpu")
    assert ("workspace" in on_the_cpu.items, on_the_cpu.staging_bytes) == (False, 0)


@pytest.mark.parametrize(("kind", "tokens"), [("inf-llm-plus", "256k"), ("inf-llm", "64k")])
def test_logit_tiles_are_counted_unless_triton_is_certain(kind, tokens):
    """The default type's only tiles are those of the index, whose slabs reach a tile's size only in a long text."""
    triton, auto = (on_a_card(tokens, type=kind, backend=name).items["activations"] for name in ("triton", "auto"))
    assert triton < 64 * MIB < auto


@pytest.mark.parametrize("processors", [108, 132, 188])
def test_split_results_are_within_the_plan(processors):
    pytest.importorskip("triton")
    from infllm_plus.ops.kernels.launch import SMALLEST_TILE, Card, attention_tiling, tiles
    from infllm_plus.ops.kernels.splits import count_splits, empty_parts

    card, shape = Card(processors, 1 << 17), replace(admission.shape_of(patch_of(patched())), heads=32, head_dim=128)
    for kv_heads in (1, 8, 32):
        for tokens in (1, 3, 16, 100, 256):
            rows, queries = tokens * 32 // kv_heads, torch.empty(32, tokens, 128, device="meta")
            splits = count_splits(
                card, tiles(rows, attention_tiling(card, rows <= SMALLEST_TILE, 128, 2).rows) * kv_heads
            )
            assert sum(part.nbytes for part in empty_parts(queries, splits)) <= split_bytes(shape, tokens)


@pytest.mark.parametrize("processors", [40, 82, 108, 132])
def test_splitting_the_keys_leaves_few_processors_idle(processors):
    pytest.importorskip("triton")
    from infllm_plus.ops.kernels.launch import Card
    from infllm_plus.ops.kernels.splits import count_splits

    for programs in (8, 16, 32, 64):  # Llama-3-8B has 8 for a decoded token, and 64 for a step of 256.
        busy = programs * count_splits(Card(processors, 1 << 17), programs)
        assert busy / (math.ceil(busy / processors) * processors) > 0.75, programs


@pytest.mark.parametrize(("implementation", "tokens"), [("batched_mm", 24), ("grouped_mm", 1)])
def test_the_copies_of_experts_are_planned_for(implementation, tokens):
    """transformers decodes with batched_mm on a card, whichever implementation the model was loaded with."""
    settings = {"hidden_size": 128, "intermediate_size": 1024, "experts_implementation": implementation}
    with pretend_card() as card:
        model = patch_model(tiny_model("mixtral", **settings).cuda(), TINY)
        plan, ids = plan_memory(model, tokens=tokens), random_ids(tokens).cuda()
        model.set_experts_implementation("batched_mm")
        model(ids)  # The first call tries the backend.
        card.peak_bytes = before = card.allocated_bytes
        model(ids)
        assert 0.8 < plan.items["activations"] / (card.peak_bytes - before) < 1.25


@pytest.mark.parametrize("is_integrated", [False, True])
def test_unified_memory_is_counted_once(monkeypatch, is_integrated):
    monkeypatch.setattr(machine, "host_memory", lambda: machine.Memory(GIB, GIB))
    with pretend_card(memory=GIB, is_integrated=is_integrated):
        plan = plan_memory(tiny_config(vocab_size=2**21), TINY, tokens=500, dtype="float16")
    assert plan.fits and plan.items["weights"] > GIB // 2
    assert (plan.device_bytes + plan.host_budget <= GIB) == is_integrated


def test_apples_gpu_gets_no_more_than_metal_allows(monkeypatch):
    monkeypatch.setattr(machine, "host_memory", lambda: machine.Memory(12 * GIB, 16 * GIB))
    for name, size in {"recommended_max": 10 * GIB, "current_allocated": GIB, "driver_allocated": 2 * GIB}.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
    assert machine.is_unified(torch.device("mps"))
    assert machine.device_memory(torch.device("mps")) == (9 * GIB, 10 * GIB)
