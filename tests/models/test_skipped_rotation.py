"""The patch saves the multiplication by cos = 1 and sin = 0, and leaves other models alone."""

import torch
from transformers.models.llama import modeling_llama

from infllm_plus import patch_model, unpatch_model
from tests.support.tiny import TINY, random_ids, tiny_model


def test_only_a_patched_model_skips_its_rotation(monkeypatch):
    calls, rotate_half, ids = [], modeling_llama.rotate_half, random_ids(6)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda states: calls.append(1) or rotate_half(states))

    def logits_and_rotations(model):
        calls.clear()
        return model(ids).logits, len(calls)

    model = patch_model(tiny_model(), TINY)
    (patched, skipped), (stock, rotations) = logits_and_rotations(model), logits_and_rotations(tiny_model())
    torch.testing.assert_close(patched, stock, atol=1e-4, rtol=0)
    assert (skipped, rotations, logits_and_rotations(unpatch_model(model))[1]) == (0, 4, 4)
