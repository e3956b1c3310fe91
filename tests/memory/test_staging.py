"""The staging buffer, with a stand-in for a CUDA stream. tests/support/device_runs.py has the real thing."""

import random
from types import SimpleNamespace

import torch

from infllm_plus.memory import staging


def test_every_piece_arrives_in_order_and_few_wait(monkeypatch):
    monkeypatch.setattr(staging, "BATCH_BYTES", 64)
    monkeypatch.setattr(staging, "allocate", lambda shape, dtype, *_, **__: torch.empty(shape, dtype=dtype))
    carrier = staging.StagingBuffer(SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None)))
    rng, slab, expected = random.Random(0), torch.zeros(50, 4), torch.zeros(50, 4)
    for number in range(300):
        entry = rng.randrange(50)  # After a crop, an entry is written again.
        carrier.send(slab[entry], torch.full((4,), float(number)))
        expected[entry] = number
        assert len(carrier._under_way) < staging.MOST_BATCHES
        if rng.random() < 0.1:
            carrier.drain()
            assert torch.equal(slab, expected)
