"""The plan against what is really allocated."""

import json

import pytest
import torch

from infllm_plus import ConfigError, MemoryCache, load_model, patch_model, plan_memory
from infllm_plus.cli import main
from infllm_plus.engine.patch import require_patch
from infllm_plus.memory.slabs import slab_entries, slabs_bytes
from infllm_plus.memory.token_ids import token_ids_bytes
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from tests.support.peaks import PeakMemory
from tests.support.runs import calibrated, feed, patched
from tests.support.tiny import EVERY_FAMILY, TINY, TYPES, random_ids, save_tiny_checkpoint, tiny_config, tiny_model

ON_THE_CPU = {"device_map": "cpu", "dtype": "float32"}


def assert_planned(plan, model, **options):
    cache = MemoryCache(model)
    feed(model, cache, random_ids(plan.tokens), logits_to_keep=1)
    stats = cache.stats()
    assert (plan.cache_bytes, plan.index_bytes, plan.host_bytes) == pytest.approx(
        (stats.device_bytes, stats.index_bytes, stats.host_bytes), **options or {"abs": 0}
    )


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("sizes", [{}, {"n_init": 0, "n_local": 70, "block_size": 5, "topk": 6, "kv_dtype": "int8"}])
def test_the_plan_is_what_a_cache_holds(kind, sizes):
    model = calibrated(patched(kind, **sizes))
    # Past its span, reread is planned with a full view and a whole index. test_layer_kinds.py fills both.
    for tokens in (1, 40, 66) if kind == "reread" else (1, 40, 66, 100, 130, 700):
        assert_planned(plan_memory(model, tokens=tokens), model)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_every_family_is_planned_from_its_config_alone(family):
    model, unknown = (
        calibrated(patched(family=family)),
        plan_memory(tiny_config(family), TINY, tokens=120, **ON_THE_CPU),
    )
    heads = require_patch(model).setup.retriever.head_names
    plan = plan_memory(tiny_config(family), TINY, tokens=120, retrieval_heads=heads, **ON_THE_CPU)
    assert plan.index_bytes <= unknown.index_bytes <= 5 * plan.index_bytes
    assert plan.items["weights"] == sum(weight.nbytes for weight in model.parameters())
    assert_planned(plan, model, rel=0.05)


@pytest.mark.parametrize(
    ("kind", "family", "shape", "tokens"),
    [
        ("inf-llm-plus", "llama", {}, 300),
        ("inf-llm-plus", "llama", {}, 2500),
        ("inf-llm-plus", "llama", {"intermediate_size": 1024}, 1200),
        ("inf-llm-plus", "qwen2", {"num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size": 8000}, 1500),
        ("inf-llm-plus", "mixtral", {}, 1200),
        ("inf-llm-plus", "gemma2", {"sliding_window": 128}, 1200),
        ("inf-llm", "llama", {"num_key_value_heads": 4}, 1500),
        ("stream-llm", "llama", {}, 1200),
        ("origin", "llama", {}, 1500),
    ],
)
def test_the_plans_total_is_near_the_measured_peak(kind, family, shape, tokens):
    wide = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 384, "max_position_embeddings": 1024}
    sizes = {"n_init": 16, "n_local": 256, "block_size": 32, "topk": 6, "exc_block_size": 128, "chunk_size": 512}
    model = patch_model(tiny_model(family, **wide | shape), sizes, type=kind)
    plan = plan_memory(model, tokens=tokens)
    with PeakMemory(model) as memory:
        model.generate(random_ids(tokens), max_new_tokens=1)
    assert plan.device_bytes + plan.host_bytes == pytest.approx(memory.peak, rel=0.15)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_quantised_weights_are_planned_as_they_load(tmp_path, bits):
    folder = save_tiny_checkpoint(tmp_path, hidden_size=256, intermediate_size=256, head_dim=64)
    settings = {**TINY, **ON_THE_CPU, "quantization": bits}
    model, _ = load_model(settings, path=folder)
    planned, loaded = (plan_memory(source, settings, tokens=9).items["weights"] for source in (folder, model))
    assert planned == pytest.approx(loaded, rel=0.02)
    assert planned < 0.6 * plan_memory(folder, TINY, tokens=9, **ON_THE_CPU).items["weights"]


def test_the_longest_context_is_the_last_that_fits():
    def plan(tokens):
        return plan_memory(tiny_config(), TINY, tokens=tokens, device_memory="1GiB", host_memory="3MiB")

    longest = plan(10).longest_context
    assert plan(longest).fits
    assert not plan(longest + 1).fits
    assert "spill_dir" in str(plan(longest + 1))


def test_slabs_lose_little_to_rounding():
    for entry in (3 * 2**13, 68 * 2**11, 5 * 2**20):
        assert slab_entries(10_000, entry, is_index=False) * entry <= 2**26
        assert 10_000 * entry <= slabs_bytes(10_000, entry) < 1.1 * 10_000 * entry


@pytest.mark.parametrize("options", [{"tokens": 0}, {"tokens": "many"}, {"n_devices": -1}, {"host_memory": "-3GB"}])
def test_a_bad_argument_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        plan_memory(tiny_config(), **{"tokens": 5, **options})


def test_the_command_needs_only_a_config_and_fails_if_the_job_does_not_fit(tmp_path, capsys):
    tiny_config(dtype=torch.float16).save_pretrained(tmp_path)
    command = ["plan", str(tmp_path), "--tokens", "1M", "--device-memory", "24GiB", "--host-memory"]
    assert main([*command, "1 GB", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"]
    assert plan["host_bytes"] == pytest.approx(2**20 * 2 * 2 * 2 * 16 * 2 + token_ids_bytes(2**20), rel=0.01)
    assert main([*command, "100MiB"]) == 1
    shown = capsys.readouterr()
    assert "does not fit" in shown.out
    assert "host_memory (100.0 MiB)" in shown.err


@pytest.mark.parametrize(
    "settings", [{"n_local": 768}, {"n_local": 128, "n_init": 256, "question_first": True}], ids=str
)
@pytest.mark.parametrize("has_int8", [False, True], ids=["float32 scan", "int8 scan"])
def test_a_selection_on_many_tokens_in_view_is_planned_for(settings, has_int8, monkeypatch, no_backend_remembered):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: has_int8)
    shape = {"hidden_size": 128, "head_dim": 32, "num_key_value_heads": 4, "max_position_embeddings": 1024}
    sizes = {"n_init": 16, "block_size": 32, "topk": 3, "exc_block_size": 32, "chunk_size": 32}
    model = calibrated(patch_model(tiny_model(**shape).to(torch.bfloat16), sizes | settings))
    cache, plan = MemoryCache(model), plan_memory(model, tokens=1100)
    with PeakMemory(model) as memory:
        model.generate(random_ids(1100), max_new_tokens=1, **{CACHE_ARGUMENT: cache})
    assert cache.stats().host_bytes == pytest.approx(plan.host_bytes, rel=0.05)
    assert plan.device_bytes + plan.host_bytes == pytest.approx(memory.peak, rel=0.1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_long_question_is_planned_for(family):
    model = patched(family=family, n_local=64, chunk_size=8)
    cache, plan = MemoryCache(model), plan_memory(model, tokens=300, question_tokens=64)
    with PeakMemory(model) as memory:
        model.generate(random_ids(300), max_new_tokens=1, question_tokens=64, **{CACHE_ARGUMENT: cache})
    assert cache.stats().device_bytes == pytest.approx(plan.cache_bytes, rel=0.05)
    assert plan.device_bytes + plan.host_bytes == pytest.approx(memory.peak, rel=0.15)


def test_a_selection_that_does_not_fit_is_named(tmp_path, capsys):
    tiny_config(max_position_embeddings=8192).save_pretrained(tmp_path)
    command = ["plan", str(tmp_path), "--tokens", "1M", "--device-memory", "1GiB", "--host-memory", "1GiB"]
    assert main([*command, "--question-tokens", "4k"]) == 0  # Its queries are scored in rounds.
    command[command.index("--device-memory") + 1] = "98MiB"
    assert main(command) == 0
    assert main([*command, "--question-tokens", "4k"]) == 1
    assert "at this length. Shorten the question" in capsys.readouterr().out
    assert main([*command, "--question-tokens", "5k"]) == 1
    assert "must fit n_local (4,096)" in capsys.readouterr().err


def test_the_model_is_named_by_position_or_by_option_but_not_both(tmp_path, capsys):
    tiny_config().save_pretrained(tmp_path)
    command, outputs = ["plan", "--tokens", "1k", "--device-memory", "1GiB", "--host-memory", "1GiB"], []
    for model in ([str(tmp_path)], ["--model", str(tmp_path)], ["--config", "qwen2", "--model", str(tmp_path)]):
        assert main([*command, *model]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != outputs[2]
    with pytest.raises(SystemExit, match="2"):
        main([*command, "other", "--model", str(tmp_path)])
    assert "not allowed with" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_attention_heads", "vocab_size"])
def test_a_config_with_a_size_of_zero_is_refused(tmp_path, capsys, key):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config().to_dict() | {key: 0}))
    assert main(["plan", str(tmp_path), "--tokens", "1k"]) == 1
    assert "config.json" in capsys.readouterr().err


def test_weights_of_unknown_size_are_said_to_be_a_guess():
    def plan(**quantization):
        return str(plan_memory(tiny_config(quantization_config=quantization), tokens=9, device_memory="1GiB"))

    assert "is unknown" in plan(quant_method="compressed-tensors")
    assert "is unknown" not in plan(quant_method="gptq", bits=4, group_size=None)
