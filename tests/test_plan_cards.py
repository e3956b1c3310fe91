"""What a plan counts for a GPU, against the code that takes it. No card is needed."""

from dataclasses import replace

import pytest
import torch

from infllm_plus import plan_memory
from infllm_plus.hf import admission
from infllm_plus.hf.patch import patch_of
from infllm_plus.plan import machine
from infllm_plus.plan.card import split_bytes
from infllm_plus.plan.shape import Workload
from tests.runs import patched
from tests.tiny import TINY, tiny_config

MIB = 2**20


def on_a_card(tokens="64k", host_memory="64GiB", **settings):
    shape = {"hidden_size": 1024, "num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
    sizes = {"n_local": 4096, "block_size": 64, "topk": 48, "exc_block_size": 256}
    budgets = {"device_memory": "24GiB", "host_memory": host_memory}
    return plan_memory(tiny_config(**shape), sizes, tokens=tokens, **budgets, **settings)


def test_fetched_blocks_are_staged_inside_the_hosts_budget():
    batch = 48 * 2 * 2 * 64 * 128 * 2
    assert on_a_card(pin_memory=False).staging_bytes == batch
    assert on_a_card(tokens=100).staging_bytes == on_a_card(type="stream-llm").staging_bytes == 0
    plan = on_a_card()
    assert plan.staging_bytes == 4 * 4 * MIB
    assert on_a_card(host_memory=plan.host_bytes + plan.staging_bytes).fits
    short = on_a_card(host_memory=plan.host_bytes)
    assert not short.fits
    assert on_a_card(host_memory=short.remedies[0].removeprefix("Allow ").removesuffix(" of host_memory.")).fits


def test_a_graph_has_a_pool_and_a_second_workspace_and_a_cpu_has_neither():
    without_kernels = on_a_card(backend="torch", cuda_graphs=True)
    assert on_a_card().items["workspace"] == without_kernels.items["workspace"] == 32 * MIB
    assert on_a_card(cuda_graphs=True).items["workspace"] > 86 * MIB
    on_the_cpu = plan_memory(tiny_config(), TINY, tokens=500, device_map="cpu")
    assert ("workspace" in on_the_cpu.items, on_the_cpu.staging_bytes) == (False, 0)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_logit_tiles_are_counted_unless_triton_is_certain(kind):
    triton, auto = (on_a_card(type=kind, backend=name).items["activations"] for name in ("triton", "auto"))
    assert triton < 64 * MIB < auto


@pytest.mark.parametrize("processors", [108, 132, 188])
def test_split_results_are_within_the_plan(processors):
    pytest.importorskip("triton")
    from infllm_plus.ops.kernels.launch import SMALLEST_TILE, Card, attention_tiling, tiles
    from infllm_plus.ops.kernels.splits import count_splits, empty_parts

    card, shape = Card(processors, 1 << 17), replace(admission.shape_of(patch_of(patched())), heads=32, features=128)
    for kv_heads in (1, 8, 32):
        for tokens in (1, 3, 16, 100, 256):
            rows, queries = tokens * 32 // kv_heads, torch.empty(32, tokens, 128, device="meta")
            splits = count_splits(
                card, tiles(rows, attention_tiling(card, rows <= SMALLEST_TILE, 128, 2).rows) * kv_heads
            )
            assert sum(part.nbytes for part in empty_parts(queries, splits)) <= split_bytes(shape, tokens)


def test_the_pinned_memory_of_a_deleted_cache_is_not_held_against_the_next(monkeypatch):
    patch, free = patch_of(patched()), [1000]
    shape = admission.shape_of(patch)
    shape = replace(shape, shares=(shape.shares[0]._replace(device=torch.device("cuda", 0)),))
    monkeypatch.setattr(admission, "shape_of", lambda _: shape)
    monkeypatch.setattr(admission, "with_backend", lambda shape, _: shape)
    monkeypatch.setattr(machine, "device_memory", lambda _: machine.Memory(2**32, 2**32))
    monkeypatch.setattr(machine, "host_memory", lambda: machine.Memory(free[-1], 2**32))
    monkeypatch.setattr(machine, "release_pinned_memory", lambda: free.append(2**31))
    for _ in range(2):
        assert admission.admit(patch, patch.setup, Workload(((0, 5000),)))
    assert len(free) == 2
