"""Calibration, and selecting by the heads that it finds. A head that is built by hand is the known right answer."""

import json
import random

import pytest
import torch
import yaml

from infllm_plus import ConfigError, Document, MemoryCache, load_config, patch_model
from infllm_plus.cli import main
from infllm_plus.engine import heads as finding
from infllm_plus.engine.patch import patch_of
from tests.support.runs import assert_close, feed, patched
from tests.support.tiny import TINY, random_ids, tiny_model, tiny_tokenizer

WIDE = {"head_dim": 64, "vocab_size": 2000, "max_position_embeddings": 8192, "num_hidden_layers": 3}


def with_matching_head(layer=1, head=2, **shape):
    """A random model in which one head gives a high logit wherever its own token stands."""
    model = tiny_model(**WIDE | {"initializer_range": 0.02} | shape)
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    attention = model.model.layers[layer].self_attn
    attention.k_proj.weight.unflatten(0, (2, 64))[head // 2] = torch.eye(64)
    attention.q_proj.weight.unflatten(0, (4, 64))[head] = torch.eye(64) * 2
    return model


def heads_of(model):
    return patch_of(model).setup.retriever.head_names


def selected(model, ids, **options):
    with (cache := MemoryCache(model)).trace() as trace:
        model.generate(ids, cache=cache, max_new_tokens=1, **options)
    return trace[0].ranges


@pytest.fixture
def calibrations(monkeypatch, tmp_path):
    """One entry for each calibration, starting from an empty folder."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    calls, calibrate = [], finding.calibrate
    monkeypatch.setattr(finding, "calibrate", lambda *given: calls.append(1) or calibrate(*given))
    return calls


@pytest.mark.parametrize(("layer", "head"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("n_local", [32, 700])
@pytest.mark.parametrize("question_tokens", [None, 8])
def test_the_matching_head_is_found_and_finds_the_passage_at_any_window(layer, head, n_local, question_tokens):
    model = patch_model(with_matching_head(layer, head), TINY, n_local=n_local)
    ids = torch.randperm(2000, generator=torch.Generator().manual_seed(0))[None, :1200]
    ids[0, -8:] = ids[0, 204:212].flip(0)
    assert (204, 212) in selected(model, ids, question_tokens=question_tokens)
    assert heads_of(model) == (f"{layer}.{head}",)


def test_a_prompt_that_fits_the_span_pays_nothing(calibrations):
    model = patched()
    model.generate(random_ids(50), max_new_tokens=10)
    assert not calibrations and heads_of(model) is None
    model.generate(random_ids(50), max_new_tokens=60)  # The answer outgrows the span.
    assert len(calibrations) == 1


def test_it_is_remembered_by_the_weights_and_leaves_the_random_state_alone(calibrations):
    first, second, other, ids = patched(), patched(n_local=16), patch_model(tiny_model(seed=1), TINY), random_ids(200)
    before = torch.get_rng_state()
    first(ids), second(ids)
    assert len(calibrations) == 1 and heads_of(first) == heads_of(second)
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(patched(retrieval_heads=heads_of(first))(ids).logits, first(ids).logits, 0)
    assert len(calibrations) == 1
    other(ids)
    assert len(calibrations) == 2


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[]", b'{"format_version": 9}', "other heads", "a file"])
def test_a_damaged_or_unwritable_record_only_costs_the_time_again(calibrations, tmp_path, monkeypatch, damage):
    expected = patched()(ids := random_ids(200)).logits
    for path in tmp_path.rglob("heads-*.json"):
        saved = json.loads(path.read_text())
        saved["heads"][0][1] ^= 1
        path.write_bytes(damage if isinstance(damage, bytes) else json.dumps(saved).encode())
    if damage == "a file":
        monkeypatch.setenv("HF_ASSETS_CACHE", str(path))
    assert_close(patched()(ids).logits, expected, 0)
    assert len(calibrations) == 2


def test_the_chunk_does_not_change_the_heads(calibrations, tmp_path, monkeypatch):
    (whole := patched(chunk_size=256))(random_ids(200))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "other"))
    (pieces := patched(chunk_size=13))(random_ids(200))
    assert len(calibrations) == 2 and heads_of(whole) == heads_of(pieces)


def test_only_the_named_heads_keys_are_indexed():
    def index_bytes(*heads):
        feed(model := patched(retrieval_heads=heads), cache := MemoryCache(model), random_ids(4132), read_only=True)
        return cache.stats().index_bytes

    # A key is 16 half bytes and a range of 8 bytes. A block of 8 keys has 4 bytes more for each head.
    assert index_bytes("0.0") == 4096 * 16 + 512 * 4
    assert index_bytes("0.0", "0.1") == 4096 * 16 + 512 * 8
    assert index_bytes("0.0", "1.3") == 2 * index_bytes("0.0")


def test_retrieval_layers_confine_the_heads():
    (model := patch_model(with_matching_head(layer=0), TINY, retrieval_layers=[2]))(random_ids(200))
    assert {name.split(".")[0] for name in heads_of(model)} == {"2"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"retrieval_heads": ["2.0"]}, "2.0, which does not exist"),
        ({"retrieval_heads": ["1.4"]}, "1.4, which does not exist"),
        ({"retrieval_heads": ["0.1"], "family": "gemma2"}, "0.1, whose layer sees only a sliding window"),
        ({"retrieval_heads": ["0.1"], "retrieval_layers": [1]}, "0.1, which lies outside retrieval_layers"),
        ({"retrieval_heads": [13.10]}, "in quotes"),
        ({"retrieval_heads": ["13"]}, "in quotes"),
        ({"retrieval_heads": []}, "is empty"),
    ],
)
def test_a_wrong_head_is_refused_by_name(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        patched(**settings)


def test_a_saved_document_records_its_heads(tmp_path):
    model = patch_model(tiny_model(vocab_size=259), TINY)
    Document.read(model, tiny_tokenizer(), "Many words. " * 30, progress=False).save(tmp_path)
    [manifest] = tmp_path.glob("*.json")
    assert all(json.dumps(name) in manifest.read_text() for name in heads_of(model))


def test_the_command_prints_the_heads_and_refines_them(tmp_path, capsys):
    with_matching_head(vocab_size=259).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    sizes = {**TINY, "n_local": 96, "exc_block_size": 64, "block_size": 16}
    command = ["calibrate", "--model", str(tmp_path), *(f"--set={key}={value}" for key, value in sizes.items())]
    assert main(command) == 0
    assert load_config(yaml.safe_load(capsys.readouterr().out)).retrieval_heads == ("1.2",)

    rng, paragraphs = random.Random(0), []
    for _ in range(30):
        word = "".join(chr(rng.randrange(0x100, 0x800)) for _ in range(8))
        question = {"question": word, "answers": [{"text": word, "answer_start": 20}]}
        paragraphs.append({"context": f"{'-' * 20}{word}{'-' * 20}", "qas": [question]})
    (tmp_path / "set.json").write_text(json.dumps({"data": [{"title": "t", "paragraphs": paragraphs}]}))
    assert main([*command, "--questions", str(tmp_path / "set.json")]) == 0
    printed = capsys.readouterr().out
    assert "1.2" in load_config(yaml.safe_load(printed)).retrieval_heads
    assert float(printed.split("calibrated")[1].split()[0]) > 0.3  # Chance is 0.05.
    assert main([*command, "--questions", str(tmp_path / "set.json"), "--tokens", "100"]) != 0
    assert "Raise --tokens" in capsys.readouterr().err
