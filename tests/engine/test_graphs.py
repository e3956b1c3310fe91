"""When a CUDA graph may stand in for the decoder. tests/support/device_runs.py records and replays real ones."""

import pytest
import torch
from torch import nn

from infllm_plus.engine.graphs import fingerprint, obstacle
from tests.support.runs import patched
from tests.support.tiny import random_ids


class Doubling(nn.Module):
    def forward(self, states):
        return 2 * states


def new_weight(mlp):
    mlp.up_proj.weight.data = torch.randn_like(mlp.up_proj.weight)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (new_weight, None),
        (lambda mlp: mlp.register_forward_hook(lambda *_: None), "hook"),
        (lambda mlp: mlp.register_forward_pre_hook(lambda *_: None), "hook"),
        (lambda mlp: setattr(mlp, "act_fn", Doubling()), "adapter"),
        (lambda mlp: setattr(mlp, "forward", lambda states: states), "hook"),
        (lambda mlp: mlp.train(), "training"),
    ],
)
def test_a_change_to_the_model_is_noticed(change, cause):
    model = patched()
    model(random_ids(5), output_hidden_states=True)  # transformers leaves hooks of its own, which do no harm.
    modules = list(model.model.modules())
    before = fingerprint(modules)
    assert obstacle(model.model) is None and fingerprint(modules) == before
    change(model.model.layers[1].mlp)
    assert fingerprint(modules) != before
    assert obstacle(model.model) is None if cause is None else cause in obstacle(model.model)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_experts_are_never_recorded(family):
    assert "experts" in obstacle(patched(family=family).model)
