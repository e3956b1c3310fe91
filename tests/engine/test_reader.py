"""The reader, against the attention that the unpatched model reports."""

import pytest
import torch

from infllm_plus.engine.patch import require_patch
from infllm_plus.engine.reader import ModelReader
from tests.support.runs import assert_close, patched
from tests.support.tiny import random_ids, tiny_model

FAMILIES = ["llama", "gemma2", "gpt_oss", "llama4_text", "qwen3_5_text", "lfm2", "deepseek_v3", "mpt"]


@pytest.mark.parametrize("prefix", [0, 30])
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_attend_as_they_would_alone_after_the_prefix(family, prefix):
    patch, plain = require_patch(patched("reread", family)), tiny_model(family, attn_implementation="eager")
    shared, rows = random_ids(prefix)[0], [random_ids(length, seed)[0] for seed, length in enumerate([25, 25, 1, 9], 1)]
    read = ModelReader(patch, 1024).read(rows, [1], shared)
    keys = ModelReader(patch, 1024).read_keys([torch.cat([shared, row]) for row in rows], [1])[1]
    for row, states in zip(rows, read, strict=True):
        attentions = plain(torch.cat([shared, row])[None], output_attentions=True).attentions
        assert_close(states[1].attention(), attentions[-1][0, :, prefix:])
    assert_close(keys, torch.cat([states[1].keys for states in read], 1))


def test_one_pass_reads_the_prefix_once_and_stops_at_the_last_wanted_layer():
    model, widths = patched("reread"), []
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    model.model.layers[0].mlp.register_forward_hook(lambda *_: pytest.fail("A layer ran in vain."))
    ModelReader(require_patch(model), 1024).read([random_ids(5)[0], random_ids(3)[0]], [0], random_ids(40)[0])
    assert widths == [48]
