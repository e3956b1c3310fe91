"""Four jobs that other engines were reported to run out of memory on, at the models' published shapes."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from infllm_plus import MemoryBudgetError, load_config, load_model, plan_memory
from infllm_plus.cli import main
from infllm_plus.index.heads import Head
from infllm_plus.loading import read_hf_config
from infllm_plus.methods.setup import Setup
from infllm_plus.methods.step import Call, Step
from infllm_plus.models.setups import describe_setup
from infllm_plus.ops.backends import REFERENCE
from infllm_plus.ops.partial import Scoring, nothing_seen
from infllm_plus.plan import machine

GIB = 2**30
_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def shaped(model_type, *sizes, vocabulary, window, **more):
    named = dict(zip(_KEYS, sizes, strict=True)) | {"vocab_size": vocabulary, "max_position_embeddings": window}
    return {"model_type": model_type, "torch_dtype": "bfloat16", "rms_norm_eps": 1e-5, **named, **more}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
MODELS = {
    "qwen-72b": shaped("qwen2", 80, 8192, 24576, 64, 64, vocabulary=152064, window=32768, quantization_config=AWQ),
    "internlm-1m": shaped("internlm2", 32, 4096, 14336, 32, 8, vocabulary=92544, window=262144, bias=False),
    "llama-70b": shaped("llama", 80, 8192, 28672, 64, 8, vocabulary=128256, window=8192),
    "glm4": {
        "model_type": "chatglm",
        "torch_dtype": "bfloat16",
        "num_layers": 40,
        "hidden_size": 4096,
        "ffn_hidden_size": 13696,
        "num_attention_heads": 32,
        "kv_channels": 128,
        "padded_vocab_size": 151552,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "seq_length": 131072,
        "add_qkv_bias": True,
        "layernorm_epsilon": 1e-7,
    },
}
AUTHORS_QWEN_CONFIG = {
    "model": {
        "type": "inf-llm",
        "block_size": 128,
        "n_init": 128,
        "n_local": 4096,
        "topk": 16,
        "repr_topk": 4,
        "max_cached_block": 32,
        "exc_block_size": 512,
        "fattn": False,
        "base": 1000000,
        "distance_scale": 1.0,
    },
    "max_len": 2147483647,
    "chunk_size": 2048,
    "conv_type": "qwen",
}
CONFIGS = {
    "qwen-72b": AUTHORS_QWEN_CONFIG,
    "internlm-1m": "internlm2.5-7b-1m",
    "llama-70b": "llama3-70b-tp4",
    "glm4": "glm4-9b",
}


@pytest.fixture
def config_of(tmp_path):
    def write(name, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(MODELS[name]))
        return load_config(CONFIGS[name], path=tmp_path, **overrides)

    return write


def test_qwen_72b_fits_80_gb_unchanged_and_its_host_memory_is_planned(config_of):
    config = config_of("qwen-72b")
    plan = plan_memory(None, config, tokens="128k", device_memory="80 GB", host_memory="384GiB")
    assert plan.fits
    assert replace(plan.config, device_memory=None, host_memory=None) == config
    assert plan.items["weights"] == pytest.approx(39 * GIB, rel=0.02)
    assert plan.items["block cache"] == 10 * GIB
    assert plan.host_bytes == pytest.approx(320 * GIB, rel=0.05)
    short = plan_memory(None, config, tokens="128k", device_memory="80 GB", host_memory="128GiB")
    assert not short.fits
    assert "spill_dir" in str(short)


def test_internlm_1m_holds_a_million_tokens_on_one_card_and_reserves_nothing(config_of):
    long, short = (
        plan_memory(None, config_of("internlm-1m"), tokens=tokens, device_memory="80 GB", host_memory="140GiB")
        for tokens in ("1M", 100)
    )
    assert long.fits
    assert long.host_bytes == pytest.approx(128 * GIB, rel=0.02)
    assert short.host_bytes == 0
    assert short.cache_bytes < 0.03 * GIB


def test_the_manual_shows_the_plan_that_internlm_1m_gets(config_of, capsys):
    manual = (Path(__file__).parents[2] / "docs/memory.md").read_text(encoding="utf-8")
    arguments, shown = re.search(r"(?s)\$ infllm-plus plan (.*?)\n(.*?)```", manual).groups()
    main(["plan", str(config_of("internlm-1m").path), *arguments.split()])
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize("tensor_parallel", [4, 1])
def test_llama_70b_fits_four_cards_past_its_trained_length(config_of, tensor_parallel):
    config = config_of("llama-70b", tensor_parallel=tensor_parallel)
    plan = plan_memory(None, config, tokens="128k", device_memory="80 GB", host_memory="64GiB", n_devices=4)
    assert plan.fits
    assert plan.items["weights"] == pytest.approx(70.6e9 * 2 / 4, rel=0.05)
    assert plan.host_bytes == pytest.approx(40 * GIB, rel=0.05)


def test_glm4_holds_its_whole_context_in_24_gb(config_of):
    plan = plan_memory(None, config_of("glm4"), tokens=131_072, device_memory="24 GB", host_memory="8GiB")
    assert plan.fits
    assert plan.items["weights"] == pytest.approx(17.6 * GIB, rel=0.01)


def test_glm4_at_three_tenths_is_told_before_loading_that_the_weights_alone_exceed_it(config_of, monkeypatch):
    config = config_of("glm4", device_memory=0.3, dtype="bfloat16")
    plan = plan_memory(None, config, tokens=131_072, device_memory="24 GB", host_memory="8GiB")
    assert (plan.fits, plan.longest_context, plan.device_budget) == (False, 0, 7_200_000_000)
    monkeypatch.setattr(machine, "device_memory", lambda device: machine.Memory(24 * 10**9, 24 * 10**9))
    with pytest.raises(MemoryBudgetError, match=r"(?s)weights alone \(17.5 GiB\) exceed.*Allow 1.*quantization: 4bit"):
        load_model(config)  # The folder has no weights and no tokenizer.


@pytest.mark.parametrize("name", MODELS)
def test_one_layer_of_real_width_allocates_what_is_planned(config_of, name, monkeypatch):
    """Only the products are left out."""
    backend = REFERENCE._replace(
        attend=lambda queries, *_: nothing_seen(queries),
        received_mass=lambda queries, keys, *_: torch.zeros(len(queries), keys.shape[1]),
    )
    monkeypatch.setattr(Setup, "backend", lambda *_: backend)
    config = config_of(name, tensor_parallel=1, pin_memory=False, retrieval_heads=["0.0", "0.1", "0.31"])
    hf_config = read_hf_config(config)
    hf_config.num_hidden_layers, hf_config.layer_types = 1, ["full_attention"]
    setup = describe_setup(hf_config, config)
    selects = config.type == "inf-llm-plus"
    setup.retriever.heads = (Head(0, 0), Head(0, 1), Head(0, 31)) if selects else None
    row, call = setup.method(setup), Call(0, 0, 0)
    step, tokens = row.setup.sizes.exc_block_size, 5120 if name == "qwen-72b" else 9216
    heads = (hf_config.num_attention_heads, *[hf_config.num_key_value_heads] * 2)
    states = [torch.zeros(count, step, 128, dtype=torch.bfloat16) for count in heads]
    if selects:
        row.index.extend(torch.zeros(tokens, dtype=torch.long))
    for start in range(0, tokens, step):
        row.layers[0].attend(Step(call, start, step, tokens), *states, Scoring(1.0))

    plan = plan_memory(hf_config, config, tokens=tokens, device_memory="80 GB", host_memory="1GiB")
    assert plan.cache_bytes == sum(held.tensor.nbytes for held in row.held() if held.on_device or held.is_index)
    stored = sum(held.tensor.nbytes for held in row.held() if not (held.on_device or held.is_index))
    # The plan also has a question's scores: a float32 for each block before the last step.
    scores = selects * 4 * (tokens - setup.sizes.n_init - step) // setup.sizes.block_size
    assert plan.host_bytes - scores == stored > 0


def test_glm4_is_told_figures_that_hold_a_full_window(config_of, monkeypatch):
    monkeypatch.setattr(machine, "device_memory", lambda device: machine.Memory(24 * 10**9, 24 * 10**9))
    settings = {"dtype": "bfloat16", "device_map": "cpu", "host_memory": "8GiB"}
    with pytest.raises(MemoryBudgetError) as refusal:
        load_model(config_of("glm4", device_memory=0.3, **settings))
    for pattern, quantization in (("Allow (.*) of device", None), ("the device needs (.*GiB)", "4bit")):
        budget = re.search(pattern, str(refusal.value))[1]
        config = config_of("glm4", device_memory=budget, quantization=quantization, **settings)
        assert plan_memory(None, config, tokens="15k").fits
