import pytest
import torch
import yaml

from infllm_plus import InputError, load_config, patch_model
from infllm_plus.calibration import score_layers
from infllm_plus.cli import main
from infllm_plus.engine.patch import patch_of
from infllm_plus.models.setups import describe_setup
from infllm_plus.question_sets.facts import default_haystack
from tests.support.tiny import TINY, save_tiny_checkpoint, tiny_model, tiny_tokenizer

SIZES = {"n_init": 4, "n_local": 192, "block_size": 16, "topk": 3, "exc_block_size": 160}


def byte_model():
    return patch_model(tiny_model(vocab_size=259, max_position_embeddings=512), SIZES, retrieval_layers=[1])


def test_a_blind_layer_ranks_last_and_the_settings_come_back():
    model = byte_model()
    torch.nn.init.zeros_(model.model.layers[0].self_attn.q_proj.weight)
    scores = score_layers(model, tiny_tokenizer(), default_haystack()[:1200], facts=4)
    assert 0 < scores[0] < scores[1] <= 1
    assert patch_of(model).config.retrieval_layers == (1,)


def test_reread_ranks_the_layers_that_it_reads_as_the_default_type_does():
    model, arguments = byte_model(), (tiny_tokenizer(), default_haystack()[:900], 1)
    expected = score_layers(model, *arguments)[0]
    assert score_layers(patch_model(model, SIZES, type="reread", read_layers=1), *arguments) == {0: expected}
    assert patch_of(model).config.type == "reread"


def test_a_short_text_is_refused():
    with pytest.raises(InputError, match="too short"):
        score_layers(byte_model(), tiny_tokenizer(), default_haystack()[:200], facts=2)


def test_the_command_prints_a_config(tmp_path, capsys):
    folder = save_tiny_checkpoint(tmp_path, max_position_embeddings=512)
    settings = [f"--set={key}={value}" for key, value in SIZES.items()]
    assert main(["calibrate", "--model", str(folder), *settings, "--facts", "3", "--layers", "1"]) == 0
    printed = capsys.readouterr().out
    layers = load_config(yaml.safe_load(printed)).retrieval_layers
    assert layers in ((0,), (1,))


def test_retrieval_layers_confine_the_heads_in_a_model_and_in_its_plan():
    model = tiny_model(num_hidden_layers=4)
    for named, searched in [(None, [0, 1, 2]), ([0, -2], [0, 2])]:
        patch = patch_of(patch_model(model, TINY, retrieval_layers=named))
        assert describe_setup(model.config, patch.config).retriever.layers == patch.setup.retriever.layers == searched
