import pytest
import torch
import yaml

from infllm_plus import ConfigError, InputError, load_config, patch_model
from infllm_plus.calibration import score_layers
from infllm_plus.cli import main
from infllm_plus.hf.patch import patch_of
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
    by_name = load_config(yaml.safe_load(printed.splitlines()[-1].removeprefix("# ")))
    assert by_name.calibrated_layers == ((folder.name, layers),)


def searched(name, **settings):
    model = tiny_model(num_hidden_layers=4)
    model.config.name_or_path = name
    patch = patch_of(patch_model(model, TINY, calibrated_layers={"Tiny-A": [0, -2], "me/deep": [9]}, **settings))
    planned = describe_setup(model.config, patch.config).retriever.layers
    assert planned == patch.setup.retriever.layers
    return planned


def test_calibrated_layers_confine_the_heads_only_in_the_model_that_they_name():
    assert searched("someone/tiny-a") == searched("/models/Tiny-A/") == [0, 2]
    assert searched("someone/Tiny-A-tuned") == searched("") == searched("Tiny-A/other") == [0, 1, 2]
    assert searched("Tiny-A", retrieval_layers=[1]) == [1]
    with pytest.warns(UserWarning, match=r"calibrated_layers gives \[9\]"):
        assert searched("deep") == [0, 1, 2]


@pytest.mark.parametrize(
    "written", [{"a": [1, 2], "b": 3}, [["a", [1, 2]], ["b", [3]]], '{"a": [1, 2], b: [3]}', "a:[1,2],b:[3]"]
)
def test_calibrated_layers_are_read_from_a_mapping_json_or_a_command_line(written):
    assert load_config(calibrated_layers=written).calibrated_layers == (("a", (1, 2)), ("b", (3,)))


@pytest.mark.parametrize("written", [[2, 7], "2,7", 3, {"a": []}, {"a": None}, {"a": [1], "x/A": [2]}, "a: [1] b"])
def test_malformed_calibrated_layers_are_refused(written):
    with pytest.raises(ConfigError, match="calibrated_layers must be different model names"):
        load_config(calibrated_layers=written)
