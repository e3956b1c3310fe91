import random

import pytest
import torch

from infllm_plus.engine.patch import patch_of
from infllm_plus.memory.slabs import Slabs
from infllm_plus.methods.representatives import best_blocks, similarities
from infllm_plus.ops import backends, fused, groups, lowbit, reference
from infllm_plus.ops.partial import Band, Group, Scoring
from infllm_plus.ops.rope import Rope
from tests.support.runs import assert_close, patched

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def plain_logits(queries, keys, band, scoring):
    keys = keys.double().repeat_interleave(len(queries) // len(keys), 0)
    logits = queries.double() @ keys.mT * scoring.scale
    if scoring.softcap:
        logits = (logits / scoring.softcap).tanh() * scoring.softcap
    for i in range(queries.shape[1]):
        for j in range(keys.shape[1]):
            distance = band.offset + i - j
            if distance < band.nearest or (band.window is not None and distance >= band.window):
                logits[:, i, j] = -torch.inf
            elif scoring.slopes is not None:
                logits[:, i, j] -= scoring.slopes * distance
    return logits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
def test_both_backends_equal_a_plain_softmax_on_any_band(device, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(reference, "_CPU_TILE", 1)
    for seed in range(60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        count, total, kv_heads = rng.choice([1, 2, 7, 13]), rng.choice([0, 1, 7, 30, 90]), rng.choice([1, 3])
        queries = torch.randn(kv_heads * rng.choice([1, 2]), count, 16).to(device, dtype)
        keys, values = torch.randn(2, kv_heads, 16, total).to(device, dtype).mT  # Not contiguous.
        band = Band(
            rng.choice([total - count, rng.randint(-3, total + 3)]), rng.choice([None, 3, 20]), rng.choice([0, 0, 2])
        )
        slopes = torch.rand(len(queries), device=device)
        scoring = Scoring(0.3, rng.choice([None, None, None, 1.5]), rng.choice([None, None, None, slopes]))
        logits = plain_logits(queries, keys, band, scoring)
        weights = logits.softmax(-1).nan_to_num()
        expected = weights @ values.double().repeat_interleave(len(queries) // kv_heads, 0)
        for attend in (reference.attend, fused.attend):
            output, lse = attend(queries, keys, values, band, scoring)
            assert_close(output.double(), expected, tolerance)
            assert_close(lse.double(), logits.logsumexp(-1), tolerance)
        mass = reference.received_mass(queries, keys, band, scoring, logits.logsumexp(-1).float().nan_to_num(neginf=0))
        assert_close(mass.double(), weights.sum(1), 1e-4)


@pytest.mark.parametrize("attend", [reference.attend, fused.attend])
def test_float16_stays_finite_with_logits_past_its_range(attend):
    torch.manual_seed(0)
    queries, keys, values = (400 * torch.randn(2, count, 16).half() for count in (8, 40, 40))
    band, scoring = Band(32, window=20), Scoring(1.0)
    logits = plain_logits(queries, keys, band, scoring)
    assert logits.max() > 65504
    assert_close(attend(queries, keys, values, band, scoring).output.double(), logits.softmax(-1) @ values.double(), 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("scan", "tolerance"), [(lowbit.scan_float32, 1e-4), (lowbit.scan_int8, 0.2)])
def test_a_scan_gives_each_blocks_best_product_with_the_rounded_keys(device, scan, tolerance):
    torch.manual_seed(0)
    keys, queries = torch.randn(9, 5, 32, device=device) + 0.5, torch.randn(11, 32, device=device)
    keys[3, 2] = 0.25  # No spread at all.
    low = keys.amin(-1, keepdim=True)
    step = (keys.amax(-1, keepdim=True) - low) / 15
    levels = low + step * torch.arange(16, device=device)
    nearest = levels.gather(-1, (keys[..., None] - levels[..., None, :]).abs().argmin(-1))
    assert_close(scan(queries, *lowbit.quantize(keys)), (nearest @ queries.T).amax(1), tolerance)


def test_rotation_stays_relative_ten_million_tokens_in():
    torch.manual_seed(0)
    rope, states = Rope(1e4 ** -torch.linspace(0, 1, 8)), torch.randn(1, 20, 16)
    near, far = (rope.rotate(states, rope.table(start, 20, states.device)) for start in (0, 10_000_000))
    assert_close(far @ far.mT, near @ near.mT)


@pytest.mark.parametrize("most_logits", [1, 400, groups.MOST_LOGITS])
def test_groups_share_one_plain_softmax_however_they_are_cut(most_logits, monkeypatch):
    monkeypatch.setattr(groups, "MOST_LOGITS", most_logits)
    backend = backends.torch_backend(torch.device("cpu"), torch.float32)
    for seed in range(20):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        count, kv_heads, scoring = (
            rng.choice([1, 2, 7]),
            rng.choice([1, 2, 6]),
            Scoring(0.3, rng.choice([None, None, 2])),
        )
        shapes = [
            (kv_heads, 20, Band(20 - count, rng.choice([None, 3, 12]))),
            (rng.choice([kv_heads, 6]), 8, Band(8)),
            (kv_heads, rng.choice([0, 1, 9]), Band(rng.randint(0, 9), nearest=4)),
        ]
        parts = [
            Group(torch.randn(6, count, 16), *torch.randn(2, heads, total, 16), band, scoring)
            for heads, total, band in shapes[: rng.randint(1, 3)]
        ]
        weights = torch.cat([plain_logits(part.queries, part.keys, part.band, scoring) for part in parts], -1).softmax(
            -1
        )
        values = torch.cat([part.values.repeat_interleave(6 // len(part.values), 0) for part in parts], 1)
        received = weights.sum(1).float().split([part.keys.shape[1] for part in parts], -1)
        scored = rng.choice([1, 2])
        for ops in (backend, backends.REFERENCE):
            output, masses = ops.attend_and_score(parts, scored)
            assert_close(output, weights.float() @ values, 2e-5)
            assert_close(masses, received[:scored], 2e-5)


def test_the_best_blocks_are_those_of_a_stable_sort():
    rng = random.Random(0)
    for _ in range(100):
        blocks, count, levels = rng.randint(1, 30), rng.randint(1, 8), rng.choice([2, 10, 1000])
        rows = [[float(rng.randrange(levels)) for _ in range(blocks)] for _ in range(rng.choice([1, 3]))]
        ranked = [sorted(range(blocks), key=row.__getitem__, reverse=True) for row in rows]
        assert best_blocks(torch.tensor(rows), count) == [sorted(order[:count]) for order in ranked]


def test_equal_blocks_tie_across_slabs_and_tiles():
    torch.manual_seed(0)
    entries, query = torch.randn(7, 3, 40).repeat(100, 1, 1), torch.randn(3, 40)
    slabs = Slabs(patch_of(patched("inf-llm")).setup.allocator, is_index=True)
    slabs.extend(entries)
    got = similarities(slabs, query)
    assert_close(got, torch.einsum("bhf,hf->hb", entries, query))
    assert torch.equal(got, got[:, :7].repeat(1, 100))


@pytest.mark.parametrize("count", [129, 200])
def test_a_causal_square_in_strips_equals_the_reference(count):
    queries, keys, values = torch.randn(8, count, 16, generator=torch.Generator().manual_seed(0)).split([4, 2, 2])
    found, expected = (ops.attend(queries, keys, values, Band(0), Scoring(0.25)) for ops in (fused, reference))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("count", "total"), [(1, 9), (3, 3), (8, 20)])
def test_a_few_tokens_alone_equal_the_reference(count, total):
    queries, keys, values = torch.randn(8, total, 16, generator=torch.Generator().manual_seed(0)).split([4, 2, 2])
    expected = reference.attend(queries[:, -count:], keys, values, Band(total - count), Scoring(0.25)).output
    torch.testing.assert_close(groups.attend_alone(queries[:, -count:], keys, values, 0.25), expected)
