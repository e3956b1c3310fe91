"""Quantised weights under the patch."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from infllm_plus import ConfigError, MissingDependencyError, load_model
from infllm_plus.int8.linear import Int8Linear
from infllm_plus.loading import load_unpatched
from tests.support.tiny import TINY, random_ids, tiny_model, tiny_tokenizer

GROUP = 32
ZERO_POINT = 8
PACKED_FORMATS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
}


@pytest.fixture
def saved(tmp_path):
    tokenizer = tiny_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer), hidden_size=128, intermediate_size=128, head_dim=32)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return model, tmp_path


@torch.no_grad()
def relative_error(model, reference, ids):
    expected = reference(ids).logits.float()
    return ((model(ids).logits.float() - expected).norm() / expected.norm()).item()


def assert_generates_past_the_window(model):
    result = model.generate(
        random_ids(200), min_new_tokens=2, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    assert torch.stack(result.logits).isfinite().all()


@pytest.mark.parametrize(("bits", "layer_class"), [("4bit", "Linear4bit"), ("8bit", "Linear8bitLt")])
def test_bitsandbytes_equals_the_unpatched_quantised_model(saved, bits, layer_class, tmp_path, monkeypatch):
    # In 8 bits, only a card gets bitsandbytes.
    monkeypatch.setattr("infllm_plus.loading.quantization.choose_devices", lambda config: [torch.device("cuda")])
    settings = {"path": str(saved[1]), "dtype": "float32", "device_map": "cpu"}
    model, tokenizer = load_model(settings, **TINY, quantization=bits)
    assert type(model.model.layers[0].self_attn.q_proj).__name__ == layer_class
    stock, _ = load_unpatched(settings, quantization=bits)
    ids = random_ids(TINY["exc_block_size"])
    assert relative_error(model, stock, ids) < 1e-3 < relative_error(model, saved[0], ids)
    assert_generates_past_the_window(model)

    model.save_pretrained(tmp_path / "small")
    tokenizer.save_pretrained(tmp_path / "small")
    assert relative_error(load_model(settings, path=str(tmp_path / "small"))[0], stock, ids) < 1e-3
    with pytest.raises(ConfigError, match="already quantised"):
        load_model(path=str(tmp_path / "small"), quantization=bits)


def test_saving_leaves_4bit_weights_whole_on_a_cpu_with_bfloat16(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model, _ = load_model(path=str(saved[1]), dtype="float32", device_map="cpu", quantization="4bit", **TINY)
    ids = random_ids(8)
    before = model(ids).logits
    model.save_pretrained(tmp_path / "small")
    assert torch.equal(model(ids).logits, before)


@pytest.mark.filterwarnings("ignore:The tokenizer of")
@pytest.mark.parametrize("family", ["internlm2", "chatglm4", "baichuan2-13b"])
def test_packed_projections_are_split_and_then_quantised(family, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "legacy" / family, tmp_path, dirs_exist_ok=True)
    tiny_tokenizer().save_pretrained(tmp_path)
    settings = {"path": str(tmp_path), "dtype": "float32", "device_map": "cpu"}
    model, _ = load_model(settings, quantization="8bit")
    assert isinstance(model.model.layers[0].self_attn.k_proj, Int8Linear)
    assert relative_error(model, load_model(settings)[0], random_ids(30) % 97) < 0.2


def pack_nibbles(values, order=range(8)):
    """Eight 4-bit values of the last axis to one int32."""
    nibbles = values.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


@torch.no_grad()
def round_and_save(model, folder, method):
    """Round the model's projections to 4 bits in place, and save them packed as `method` does."""
    tensors = dict(model.state_dict())
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(f"{name}.weight")
        groups = weight.T.unflatten(0, (-1, GROUP))
        scales = (groups.abs().amax(1) / 7).half()
        levels = (groups / scales[:, None]).round()
        weight.copy_((levels * scales[:, None]).flatten(0, 1).T)
        levels, zeros = levels.flatten(0, 1) + ZERO_POINT, torch.full(scales.shape, ZERO_POINT)
        if method == "awq":
            parts = {"qweight": pack_nibbles(levels, [0, 2, 4, 6, 1, 3, 5, 7]), "qzeros": pack_nibbles(zeros)}
        else:
            parts = {"qweight": pack_nibbles(levels.T).T, "qzeros": pack_nibbles(zeros - 1)}
            parts["g_idx"] = (torch.arange(len(levels)) // GROUP).int()
        tensors |= {f"{name}.{part}": value for part, value in {**parts, "scales": scales}.items()}
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": PACKED_FORMATS[method]}))


@pytest.mark.skipif(not (find_spec("gptqmodel") and find_spec("optimum")), reason="needs the gptq extra")
@pytest.mark.parametrize("method", PACKED_FORMATS)
def test_awq_and_gptq_equal_the_rounded_weights(saved, method):
    rounded, folder = saved
    round_and_save(rounded, folder, method)
    model, _ = load_model(TINY, path=str(folder), device_map="cpu")
    assert relative_error(model, rounded, random_ids(TINY["n_local"])) < 0.05
    assert_generates_past_the_window(model)


@pytest.mark.parametrize(
    ("method", "packages"), [("awq", "gptqmodel"), ("gptq", "gptqmodel optimum"), (None, "bitsandbytes")]
)
def test_a_missing_loader_is_named(saved, method, packages, monkeypatch):
    monkeypatch.setattr("infllm_plus.loading.quantization.find_spec", lambda name: None)
    if method:
        round_and_save(*saved, method)
    with pytest.raises(MissingDependencyError, match=f"pip install {packages}$"):
        load_model(path=str(saved[1]), quantization=None if method else "4bit")
