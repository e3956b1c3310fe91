"""Settings: their sources, types and limits."""

import contextlib
import dataclasses
import json
import random
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from infllm_plus.config import Config, derive_sizes, load_config, parse_overrides
from infllm_plus.config.types import TYPES
from infllm_plus.errors import ConfigError


@pytest.mark.parametrize(
    "source",
    [
        {"topk": 4, "chunk_size": 64},
        {"model": {"topk": 4}, "chunk_size": 64},
        OmegaConf.create({"model": {"topk": 4}, "chunk_size": 64}),
        OmegaConf.create({"model": {"topk": 4, "chunk_size": "${oc.select:absent,64}"}}),
        OmegaConf.create({"size": 64, "attention": {"topk": 4, "chunk_size": "${size}"}}).attention,
        Config(topk=4, chunk_size=64),
    ],
)
def test_every_source_gives_the_same_settings_and_is_left_alone(source):
    before = repr(source)
    assert load_config(source) == Config(topk=4, chunk_size=64)
    assert load_config(source, topk=None, n_init=0) == Config(n_init=0, chunk_size=64)
    assert repr(source) == before


def test_an_omegaconf_node_may_hold_lists_and_mappings():
    settings = {"retrieval_layers": [1, -1], "chat_template_kwargs": {"tone": "dry"}}
    assert load_config(OmegaConf.create(settings)) == Config(**settings)


def test_a_config_is_frozen_and_survives_json():
    config = load_config("smollm2", retrieval_layers=[1, -1], base=1e6, chat_template_kwargs={"tone": "dry"})
    assert {load_config(json.loads(json.dumps(dataclasses.asdict(config))))} == {config}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.topk = 1


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("max_len", "128k", 131072),
        ("max_len", "1.5K", 1536),
        ("max_len", "1M", 1048576),
        ("max_len", "1e6", 1000000),
        ("max_len", 1e6, 1000000),
        ("base", 10000, 10000.0),
        ("fattn", "Yes", True),
        ("pin_memory", "false", False),
        ("type", "stream-lm", "stream-llm"),
        ("type", "INF_LLM", "inf-llm"),
        ("conv_type", "mistral", "mistral-inst"),
        ("dtype", "torch.float16", "float16"),
        ("dtype", "bf16", "bfloat16"),
        ("path", Path("models"), "models"),
        ("retrieval_layers", range(2, 4), (2, 3)),
        ("retrieval_layers", "[3, -1]", (3, -1)),
        ("retrieval_layers", -1, (-1,)),
        ("distance_scale", None, 1.0),
        ("n_init", 0, 0),
        ("topk", 0, 0),
        ("renew_every", 0, 0),
    ],
)
def test_values_as_people_type_them(key, written, meant):
    value = getattr(load_config(**{key: written}), key)
    assert value == meant and type(value) is type(meant)


@pytest.mark.parametrize("build", [Config, load_config])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topk": "many"}, "topk must be a whole number"),
        ({"topk": True}, "topk must be a whole number"),
        ({"topk": 2.5}, "topk must be a whole number"),
        ({"topk": [2]}, "topk must be a whole number"),
        ({"topk": "1e999"}, "topk must be a whole number"),
        ({"topk": 10**30}, "topk must be at most"),
        ({"base": float("nan")}, "base must be a finite number"),
        ({"base": True}, "base must be a finite number"),
        ({"base": "500k"}, "base must be a finite number"),
        ({"fattn": "maybe"}, "fattn must be true or false"),
        ({"path": 7}, "path must be text"),
        ({"type": "infllm"}, "type must be one of inf-llm-plus, inf-llm,"),
        ({"kv_dtype": "int4"}, "kv_dtype must be one of bfloat16, int8; got 'int4'"),
        ({"device_memory": 24}, "device_memory must be a positive size .*, or a fraction"),
        ({"retrieval_heads": [13.1]}, "^retrieval_heads has 13.1. Write each head as text"),
        ({"retrieval_layers": [1, "last"]}, "retrieval_layers must be a list"),
        ({"retrieval_layers": []}, "retrieval_layers is empty"),
        ({"n_init": -1}, "n_init must be 0 or more"),
        ({"n_local": 0}, "n_local must be above 0"),
        ({"distance_scale": 0}, "distance_scale must be above 0"),
        ({"score_decay": 1.5}, "score_decay must be at most 1"),
        ({"topk": 64, "max_cached_block": 32}, "Lower topk or raise max_cached_block"),
        ({"exc_block_size": 9, "n_local": 8}, "Lower exc_block_size or raise n_local"),
        ({"repr_topk": 9, "block_size": 8}, "Lower repr_topk or raise block_size"),
        ({"renew_queries": 9, "renew_every": 8}, "Lower renew_queries or raise renew_every"),
    ],
)
def test_a_wrong_value_is_refused(build, settings, message):
    with pytest.raises(ConfigError, match=message):
        build(**settings)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"n_locl": 8}, "Did you mean 'n_local'"),
        ({"model": {"top_k": 8}}, "Did you mean 'topk'"),
        ({"modle": {"topk": 8}}, "Did you mean 'model'"),
        ({"zzz": 8}, "The settings are: type, span, n_init"),
        ({"model": {"calibrated_layers": {"mine": [2]}}}, "calibrated_layers was removed. Set retrieval_layers"),
        ({"model": "Qwen/Qwen2.5-7B"}, "belongs in the setting `path`"),
        ({"model": {"topk": 1}, "topk": 2}, "topk is set both"),
        (OmegaConf.create({"topk": "???"}), "topk has no value"),
        (["topk"], "Cannot take settings from a list"),
        ("smollm", "no such file.*smollm2"),
        ("elsewhere/smollm2.yaml", "no such file"),
        (Path(__file__).parent, "it is a folder"),
    ],
)
def test_a_wrong_source_is_refused(source, message):
    with pytest.raises(ConfigError, match=message):
        load_config(source)


def test_an_override_can_mend_its_source():
    assert load_config({"topk": 64, "max_cached_block": 32}, max_cached_block=64).max_cached_block == 64


def test_a_type_may_be_added_after_a_config_was_made(monkeypatch):
    with pytest.raises(ConfigError, match="type must be one of"):
        Config(type="mine")
    monkeypatch.setitem(TYPES, "mine", TYPES["origin"])
    assert Config(type="Mine").type == "mine"


def test_every_setting_can_be_given_on_a_command_line():
    examples = ["64", "true", "1GiB", "13.10", "int8", "fp32", "4bit", "middle", "qwen", "{a: [1]}"]
    for field in dataclasses.fields(Config):
        for text in [field.default, *examples] if field.default else examples:
            with contextlib.suppress(ConfigError):
                assert parse_overrides([f"{field.name}={text}"])[field.name] is not None
                break
        else:
            pytest.fail(f"{field.name} takes none of the examples")
    assert parse_overrides(["retrieval_heads=13.10,8.11"]) == {"retrieval_heads": ("13.10", "8.11")}


def test_command_line_overrides():
    arguments = ["topk=1", "model.topk=8", "n_local = 2k", "path=007=a", "retrieval_layers=1,-1", "base=null"]
    expected = {"topk": 8, "n_local": 2048, "path": "007=a", "retrieval_layers": (1, -1), "base": None}
    assert parse_overrides(arguments) == expected


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("topk", "key=value"),
        ("topk=", "key=value"),
        ("model.topkk=1", "'topk'"),
        ("topk=x", "whole number"),
        ("calibrated_layers={a:[1]}", "was removed. Set retrieval_layers"),
    ],
)
def test_a_wrong_override_is_refused(argument, message):
    with pytest.raises(ConfigError, match=message):
        parse_overrides([argument])


def test_derived_sizes_fit_the_window_and_keep_what_was_set():
    generator = random.Random(0)
    for _ in range(300):
        window = generator.choice([128, 500, 2048, 8192, 131072])
        budget = min(window, 8192)
        choices = {"n_init": 8, "n_local": budget // 2, "block_size": 8, "topk": 4, "exc_block_size": 16}
        chosen = {key: generator.randint(1, most) for key, most in choices.items() if generator.random() < 0.4}
        if "n_local" in chosen and "exc_block_size" in chosen:
            chosen["n_local"] = max(chosen["n_local"], chosen["exc_block_size"])
        sizes = derive_sizes(Config(**chosen), window)
        assert sizes.span <= budget, chosen
        assert chosen.items() <= vars(Config(**vars(sizes))).items()
