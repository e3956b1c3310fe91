"""Several devices: accelerate's device_map, and tensor parallelism over gloo."""

import gc
import json
import multiprocessing
import os
import socket
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from infllm_plus import ConfigError, MemoryCache, load_model, patch_model, plan_memory
from infllm_plus.memory.token_ids import token_ids_bytes
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.models.shapes import loaded_shape
from tests.support.tiny import TINY, random_ids, save_tiny_checkpoint, tiny_tokenizer

LEGACY = Path(__file__).parents[1] / "data" / "legacy"
SETTINGS = [
    {"type": "inf-llm-plus"},
    {"type": "inf-llm"},
    {"type": "inf-llm", "perhead": True},
    {"type": "inf-llm", "cache_strategy": "lru-s"},
    {"type": "reread"},
]
PROMPT_TOKENS = 300
SCORE_BYTES = 4 * PROMPT_TOKENS // TINY["block_size"]  # One float a block, which every rank keeps whole.
ID_BYTES = token_ids_bytes(PROMPT_TOKENS)  # So it does the ids.
pytestmark = pytest.mark.filterwarnings("ignore:The tokenizer of")


@pytest.fixture
def folder(tmp_path):
    """The model has all of its tokenizer's ids, since a search has it read a cue. Two ranks need an even number."""
    return save_tiny_checkpoint(tmp_path / "model", vocab_size=260)


def legacy_folder(family, tmp_path):
    """A copy with 96 of the 97 tokens, since transformers 5.17 cannot split an odd vocabulary in two."""
    folder = tmp_path / family
    tiny_tokenizer().save_pretrained(folder)
    weights = load_file(LEGACY / family / "model.safetensors")
    save_file({name: w[:96] if len(w) == 97 else w for name, w in weights.items()}, folder / "model.safetensors")
    settings = json.loads((LEGACY / family / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"vocab_size": 96, "padded_vocab_size": 96}))
    return folder


def generate(model, seed=0):
    """The logits of a few tokens after a prompt that evicts many blocks, and the bytes stored for it."""
    cache = MemoryCache(model)
    result = model.generate(
        random_ids(PROMPT_TOKENS, seed) % model.config.get_text_config().vocab_size,
        min_new_tokens=6,
        max_new_tokens=6,
        output_logits=True,
        return_dict_in_generate=True,
        **{CACHE_ARGUMENT: cache},
    )
    return torch.stack(result.logits), cache.stats().host_bytes


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm", "reread"])
def test_layers_on_cpu_and_disk_give_the_same_output(folder, kind):
    whole = patch_model(AutoModelForCausalLM.from_pretrained(folder), TINY, type=kind)
    places = {f"model.layers.{layer}": "disk" for layer in range(1, len(whole.model.layers))}
    places |= dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    spread = patch_model(AutoModelForCausalLM.from_pretrained(folder, device_map=places), TINY, type=kind)
    assert spread.model.layers[1].self_attn.q_proj.weight.is_meta
    torch.testing.assert_close(generate(spread), generate(whole), atol=1e-4, rtol=0)


def test_auto_sends_converted_weights_to_a_folder_that_goes_with_the_model(tmp_path, monkeypatch):
    settings = {**TINY, "path": str(legacy_folder("internlm2", tmp_path)), "dtype": "float32"}
    expected = generate(load_model(settings, device_map="cpu")[0])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("transformers.integrations.accelerate.get_max_memory", lambda *_: {"cpu": 300_000})
    model, _ = load_model(settings, device_map="auto")
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    torch.testing.assert_close(generate(model), expected, atol=1e-4, rtol=0)
    assert list(tmp_path.glob("infllm-plus-weights-*/*"))
    del model
    gc.collect()
    assert not list(tmp_path.glob("infllm-plus-weights-*"))


def run_rank(rank, processes, port, cases, results):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in place.items()})
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    found = {}
    for index, settings in enumerate(cases):
        model, _ = load_model(settings, tensor_parallel=2)
        found[f"logits{index}"], stored = generate(model, seed=rank // 2)
        found[f"stored{index}"] = torch.tensor(stored)
        found[f"weights{index}"] = torch.tensor(loaded_shape(model).shares[0].weights)
    found["sample"] = model.generate(torch.tensor([[5, 6]]), do_sample=True, temperature=5.0, max_new_tokens=8)
    save_file(found, results / f"rank{rank}")
    dist.barrier()
    dist.destroy_process_group()


def assert_ranks_equal_one_process(processes, cases, results, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    multiprocessing.set_forkserver_preload([__name__])  # The ranks then share one import of torch.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    cases = [{**TINY, "dtype": "float32", **case} for case in cases]
    torch.multiprocessing.start_processes(
        run_rank, (processes, port, cases, results), nprocs=processes, start_method="forkserver"
    )
    found = [load_file(results / f"rank{rank}") for rank in range(processes)]
    for index, settings in enumerate(cases):
        model, _ = load_model(settings, device_map="cpu")
        planned = plan_memory(cfg=settings, tensor_parallel=2, tokens=9).items["weights"]
        assert planned == pytest.approx(found[0][f"weights{index}"].item(), rel=0.02), settings
        for rank in range(processes):
            logits, stored = generate(model, seed=rank // 2)
            torch.testing.assert_close(found[rank][f"logits{index}"], logits, atol=1e-4, rtol=0, msg=str(settings))
            if settings.get("type") == "reread":  # Each rank keeps all the ids, and nothing else on the host.
                assert found[rank][f"stored{index}"] == stored
            else:
                ids = 0 if settings.get("type") == "inf-llm" else ID_BYTES  # The paper's method uses no words.
                assert 0 <= 2 * found[rank][f"stored{index}"] - stored - ids <= SCORE_BYTES < stored / 100
    assert torch.equal(found[0]["sample"], found[1]["sample"])


def test_two_ranks_give_one_process_s_output_and_store_half_each(folder, tmp_path, monkeypatch):
    cases = [{"path": str(folder), **settings} for settings in SETTINGS]
    cases += [{"path": str(legacy_folder(family, tmp_path))} for family in ("internlm2", "chatglm4", "baichuan2-13b")]
    for family in ("glm4_moe_lite", "qwen3_5"):  # Latent attention, and a hybrid in a wrapper.
        own = save_tiny_checkpoint(tmp_path / family, family=family, vocab_size=260)
        cases += [{"path": str(own), "type": "reread"}]
    cases += [{"path": str(folder), "type": "reread", "retrieval_heads": ["1.3"]}]  # The first rank has no index.
    assert_ranks_equal_one_process(2, cases, tmp_path, monkeypatch)


def test_two_groups_read_different_prompts(folder, tmp_path, monkeypatch):
    assert_ranks_equal_one_process(4, [{"path": str(folder)}], tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel": 2}, "torchrun --nproc-per-node 2"),
        ({"tensor_parallel": 7}, "divisor"),
        ({"tensor_parallel": 2, "device_map": "auto"}, "device_map"),
        ({"tensor_parallel": 2, "quantization": "4bit"}, "tensor_parallel"),
    ],
)
def test_impossible_splits_are_refused(folder, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        load_model(path=str(folder), **settings)
