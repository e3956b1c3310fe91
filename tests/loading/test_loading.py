"""load_model: what it honours, what it chooses, and what it refuses."""

import json
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration, GPT2Config, LlamaConfig

from infllm_plus import Config, ConfigError, UnsupportedModelError, load_model
from infllm_plus.engine.patch import patch_of
from infllm_plus.loading import load_unpatched
from infllm_plus.loading.placement import choose_device_map, choose_dtype
from infllm_plus.loading.revision import revision_of
from tests.support.tiny import TINY, random_ids, save_tiny_checkpoint, tiny_tokenizer


@pytest.fixture
def folder(tmp_path):
    save_tiny_checkpoint(tmp_path / "model")
    return tmp_path / "model"


def test_a_revision_decides_the_config_weights_and_tokenizer(folder, tmp_path, monkeypatch):
    repository, commits = tmp_path / "hub" / "models--some--model", {"main": "a" * 40, "old": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for layers, (name, commit) in enumerate(commits.items(), start=1):
        snapshot = save_tiny_checkpoint(repository / "snapshots" / commit, num_hidden_layers=layers)
        (snapshot / "chat_template.jinja").write_text(name)
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for revision, name, layers in ((None, "main", 1), ("old", "old", 2), (commits["old"], "old", 2)):
        model, tokenizer = load_model(TINY, path="some/model", revision=revision)
        assert (len(model.model.layers), tokenizer.chat_template, revision_of(model)) == (layers, name, commits[name])
    with pytest.raises(ConfigError, match="revision absent"):
        load_model(path="some/model", revision="absent")
    with pytest.raises(ConfigError, match="revision.*is a folder"):
        load_model(path=str(folder), revision="old")


def test_loads_patches_and_honours_its_settings(folder, tmp_path):
    (tmp_path / "words").mkdir()
    for file in list(folder.glob("tokenizer*")):
        shutil.move(file, tmp_path / "words")
    with pytest.raises(ConfigError, match="no tokenizer files.*tokenizer_path"):
        load_model(path=str(folder))

    settings = {"path": str(folder), "tokenizer_path": str(tmp_path / "words"), "dtype": "float16"}
    model, tokenizer = load_model(TINY, **settings, topk=1)
    assert model.dtype == torch.float16 and not model.training
    assert patch_of(model).sizes.topk == 1
    assert tokenizer.encode("whale") == tiny_tokenizer().encode("whale")
    assert patch_of(load_unpatched(settings)[0]) is None


def test_multimodal_gemma3_equals_stock_on_text(tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {**small, "vocab_size": 300, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 16}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "initializer_range": 0.2}
    torch.manual_seed(0)
    vision = {**small, "image_size": 28, "patch_size": 14}
    stock = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4))
    stock.eval().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model, _ = load_model(path=str(tmp_path), dtype="float32")
    ids = random_ids(40)
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=1e-4, rtol=0)
    assert torch.equal(model.generate(ids, max_new_tokens=4), stock.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize(
    ("capabilities", "device_map", "saved", "expected"),
    [
        ([8], None, "bfloat16", torch.bfloat16),
        ([8], None, "float16", torch.float16),
        ([7], None, "bfloat16", torch.float16),
        ([9, 7], "auto", "bfloat16", torch.float16),
        ([7, 9], "cuda:1", "float32", torch.bfloat16),
    ],
)
def test_dtype_follows_the_cards(capabilities, device_map, saved, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capabilities[device.index], 0))
    assert choose_dtype(Config(device_map=device_map), LlamaConfig(dtype=saved)) == expected
    monkeypatch.setenv("LOCAL_RANK", str(len(capabilities) - 1))
    assert choose_device_map(Config()) == f"cuda:{len(capabilities) - 1}"


@pytest.mark.parametrize(("feature", "expected"), [("avx2", torch.float32), ("avx512_bf16", torch.bfloat16)])
def test_dtype_follows_the_cpu(feature, expected, folder, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert load_model(path=str(folder), device_map="cpu")[0].dtype == expected


def test_wrong_paths_and_devices_are_named(folder, tmp_path):
    for settings, cause in [
        ({}, "No model is named"),
        ({"path": str(tmp_path / "absent")}, "no folder .*absent"),
        ({"path": str(tmp_path)}, "no config.json"),
        ({"path": str(folder / "config.json")}, "Name the folder"),
        ({"path": str(folder), "tokenizer_path": str(tmp_path / "absent")}, "tokenizer_path"),
        ({"path": str(folder), "device_map": "gpu"}, "device_map is 'gpu'"),
        ({"path": str(folder), "device_map": "cuda:99"}, "cuda:99"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            load_model(**settings)


def test_unsupported_model_is_refused_from_its_config_alone(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match="gpt2"):
        load_model(path=str(tmp_path))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("model.norm.weight", None, r"1 missing \(model.norm.weight\)"),
        ("model.extra.weight", torch.ones(1), r"1 unexpected \(model.extra.weight\)"),
        ("model.norm.weight", torch.ones(1), r"1 wrongly shaped \(model.norm.weight\)"),
    ],
)
def test_weights_must_match_the_config(folder, name, value, cause):
    weights = load_file(folder / "model.safetensors") | {name: value}
    save_file({key: weight.clone() for key, weight in weights.items() if weight is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match=cause):
        load_model(path=str(folder))


def test_absent_cut_and_pickled_weights_are_refused(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UnsupportedModelError, match="cut short"):
        load_model(path=str(folder))
    file.unlink()
    with pytest.raises(UnsupportedModelError, match="model.safetensors"):
        load_model(path=str(folder))
    torch.save({"model.norm.weight": Fraction(1, 2)}, folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedModelError, match="more than tensors"):
        load_model(path=str(folder))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_transformers_cannot_read_is_named(folder, name, encoding):
    (folder / name).write_text((folder / name).read_text(), encoding=encoding)
    with pytest.raises(UnsupportedModelError, match=f"{name}.*UTF-8"):
        load_model(path=str(folder))


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own_llama"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(OWN_CODE)
    settings = json.loads((folder / "config.json").read_text())
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": "own_llama", "auto_map": code}))
    with pytest.raises(UnsupportedModelError, match="trust_remote_code: true"):
        load_unpatched(path=str(folder))
    assert not (tmp_path / "modules").exists()
    assert type(load_unpatched(path=str(folder), trust_remote_code=True)[0]).__name__ == "OwnModel"
