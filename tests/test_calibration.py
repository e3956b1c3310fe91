import pytest
import torch
import yaml

from infllm_plus import InputError, MemoryCache, load_config, patch_model
from infllm_plus.calibration import score_layers
from infllm_plus.cli import main
from infllm_plus.facts import default_haystack
from infllm_plus.hf.cache import open_cache
from infllm_plus.hf.patch import patch_of
from tests.naive import NaiveModel
from tests.runs import assert_close, feed, patched
from tests.tiny import TINY, random_ids, save_tiny_checkpoint, tiny_model, tiny_tokenizer

SIZES = {"n_init": 4, "n_local": 192, "block_size": 16, "topk": 3, "exc_block_size": 160}


def byte_model():
    return patch_model(tiny_model(vocab_size=259, max_position_embeddings=512), SIZES, retrieval_layers=[1])


def test_each_layers_votes_are_those_that_it_would_cast_alone():
    model, ids, votes = patched(retrieval_layers=[0, 1]), random_ids(200), {}
    cache, state = open_cache(MemoryCache(model), patch_of(model), model.model)
    state.report_layer_votes = votes.__setitem__
    feed(model, cache, ids)
    for layer in (0, 1):
        naive = NaiveModel(tiny_model(), **TINY, retrieval_layers=(layer,))
        naive.call(ids)
        assert_close(votes[layer], naive.votes[0].float())


def test_a_blind_layer_ranks_last_and_the_settings_come_back():
    model = byte_model()
    torch.nn.init.zeros_(model.model.layers[0].self_attn.q_proj.weight)
    scores = score_layers(model, tiny_tokenizer(), default_haystack()[:1200], facts=4)
    assert 0 < scores[0] < scores[1] <= 1
    assert patch_of(model).config.retrieval_layers == (1,)


def test_a_short_text_is_refused():
    with pytest.raises(InputError, match="too short"):
        score_layers(byte_model(), tiny_tokenizer(), default_haystack()[:200], facts=2)


def test_the_command_prints_a_config(tmp_path, capsys):
    folder = save_tiny_checkpoint(tmp_path, max_position_embeddings=512)
    settings = [f"--set={key}={value}" for key, value in SIZES.items()]
    assert main(["calibrate", "--model", str(folder), *settings, "--facts", "3", "--layers", "1"]) == 0
    assert load_config(yaml.safe_load(capsys.readouterr().out)).retrieval_layers in ((0,), (1,))
