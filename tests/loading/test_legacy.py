"""Remote-code checkpoints in native classes, against logits from each family's own code.

The logits in tests/data/legacy came from public copies of that code, under transformers 4.57.6.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, MptConfig, MptForCausalLM

from infllm_plus import UnsupportedModelError, load_model, unpatch_model
from infllm_plus.loading import load_unpatched
from tests.support.tiny import TINY, random_ids, tiny_tokenizer

LEGACY = Path(__file__).parents[1] / "data" / "legacy"
FAMILIES = ["internlm2", "chatglm4", "baichuan-7b", "baichuan2-13b"]
pytestmark = pytest.mark.filterwarnings("ignore:The tokenizer of")


def copy_of(family, tmp_path, **settings):
    folder = shutil.copytree(LEGACY / family, tmp_path / family)
    edit_config(folder, **settings)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def edit_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def assert_matches_own_code(model, family):
    expected = load_file(LEGACY / family / "expected.safetensors")
    with torch.no_grad():
        logits = model(expected["input_ids"][None]).logits[0]
    torch.testing.assert_close(logits, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_family_s_own_code_before_and_after_saving(family, tmp_path):
    folder = copy_of(family, tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    (folder / "own.py").write_text("raise SystemExit('remote code ran')")
    model, tokenizer = load_model(path=str(folder), dtype="float32", trust_remote_code=True)
    assert type(model).__module__.startswith("transformers.models.")
    assert model.name_or_path == str(folder)
    assert_matches_own_code(model, family)

    model.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    assert_matches_own_code(load_model(path=str(tmp_path / "saved"), dtype="float32")[0], family)


@pytest.mark.parametrize("family", FAMILIES)
def test_generates_past_the_window(family, tmp_path):
    model, _ = load_model(TINY, path=str(copy_of(family, tmp_path)), dtype="float32")
    ids = random_ids(300) % model.config.vocab_size
    result = model.generate(ids, min_new_tokens=3, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert result.sequences.shape == (1, 303)
    assert torch.stack(result.logits).isfinite().all()


def test_alibi_checkpoint_never_runs_as_a_plain_llama(tmp_path):
    folder = copy_of("baichuan2-13b", tmp_path)
    with pytest.raises(UnsupportedModelError, match="ALiBi"):
        load_unpatched(path=str(folder))
    model, _ = load_model(path=str(folder), dtype="float32", type="origin")
    assert_matches_own_code(model, "baichuan2-13b")
    unpatch_model(model)
    with pytest.raises(UnsupportedModelError, match="ALiBi"):
        model(torch.tensor([[1, 2, 3]]))
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="llama_alibi"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


def test_reads_sharded_bin_files_and_the_generation_config(tmp_path):
    folder = copy_of("baichuan-7b", tmp_path)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part{index % 2}.bin" for index, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        torch.save({name: weights[name] for name in weights if shard_of[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 50]}')

    model, _ = load_unpatched(path=str(folder), dtype="float32")
    assert_matches_own_code(model, "baichuan-7b")
    assert model.generation_config.eos_token_id == [2, 50]
    (folder / "part1.bin").unlink()
    with pytest.raises(UnsupportedModelError, match="part1.bin is missing"):
        load_unpatched(path=str(folder))


def test_minicpm_equals_a_llama_with_its_factors_folded_into_the_weights(tmp_path):
    shape = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "max_position_embeddings": 512, "rms_norm_eps": 1e-5}
    torch.manual_seed(0)
    llama = LlamaForCausalLM(LlamaConfig(**shape, initializer_range=0.2)).eval()
    weights = {name: weight.clone() for name, weight in llama.state_dict().items() if name != "lm_head.weight"}
    save_file(weights, tmp_path / "model.safetensors")
    factors = {"scale_emb": 12, "scale_depth": 1.9, "dim_model_base": 8}
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["MiniCPMForCausalLM"], **shape, **factors}))
    tiny_tokenizer().save_pretrained(tmp_path)

    ids = random_ids(40)
    with torch.no_grad():
        llama.lm_head.weight.copy_(llama.model.embed_tokens.weight / (32 / 8))
        llama.model.embed_tokens.weight *= 12
        for layer in llama.model.layers:
            layer.self_attn.o_proj.weight *= 1.9 / 2**0.5
            layer.mlp.down_proj.weight *= 1.9 / 2**0.5
        model, _ = load_model(path=str(tmp_path), dtype="float32")
        torch.testing.assert_close(model(ids).logits, llama(ids).logits, atol=1e-4, rtol=0)


@pytest.fixture
def mosaic_mpt(tmp_path):
    """A tiny native MPT, and its folder with the settings as MosaicML wrote them."""
    torch.manual_seed(0)
    shape = {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 512, "vocab_size": 300}
    model = MptForCausalLM(MptConfig(**shape, initializer_range=0.2, attn_config={"clip_qkv": 1.0})).eval()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    edit_config(
        tmp_path,
        architectures=["MPTForCausalLM"],
        auto_map={"AutoConfig": "configuration_mpt.MPTConfig", "AutoModelForCausalLM": "modeling_mpt.MPTForCausalLM"},
        attn_config={"alibi": True, "attn_impl": "triton", "attn_pdrop": 0.0, "clip_qkv": 1},
        init_config={"name": "kaiming_normal_"},
        use_cache=False,
    )
    return model, tmp_path


def test_mosaic_mpt_opens_in_the_native_class(mosaic_mpt):
    stock, folder = mosaic_mpt
    model, _ = load_model(path=str(folder), dtype="float32")
    assert type(model) is MptForCausalLM and model.generation_config.use_cache
    with torch.no_grad():
        torch.testing.assert_close(model(random_ids(40)).logits, stock(random_ids(40)).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("setting", [{"alibi": False}, {"prefix_lm": True}, {"qk_ln": True}, {"alibi_bias_max": 16}])
def test_mpt_settings_that_the_native_class_ignores_are_refused(mosaic_mpt, setting):
    edit_config(mosaic_mpt[1], attn_config=setting)
    with pytest.raises(UnsupportedModelError, match=next(iter(setting))):
        load_model(path=str(mosaic_mpt[1]))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("chatglm4", {"padded_vocab_size": 65024}, "ChatGLM 1 to 3"),
        ("chatglm4", {"rmsnorm": False}, "rmsnorm"),
        ("internlm2", {"num_key_value_heads": 3}, "wqkv.weight has 160 rows"),
        ("internlm2", {"num_hidden_layers": 3}, "missing"),
        ("internlm2", {"num_hidden_layers": 1}, "unexpected"),
        ("internlm2", {"hidden_size": "wide"}, "wrong entry"),
        ("internlm2", {"quantization_config": {"quant_method": "awq"}}, "quantization: 4bit"),
    ],
)
def test_checkpoints_that_would_be_wrong_are_refused(family, settings, cause, tmp_path):
    with pytest.raises(UnsupportedModelError, match=cause):
        load_model(path=str(copy_of(family, tmp_path, **settings)))
