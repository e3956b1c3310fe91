"""What the commands use when the user names no config, type or model."""

from argparse import Namespace

import pytest

from infllm_plus.cli import defaults, main
from infllm_plus.cli.options import config_from
from infllm_plus.config import derive_sizes
from tests.support.tiny import save_tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(save_tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=8192))


def config_for(model, *settings, config=None):
    arguments = Namespace(model=model, config=config, set=list(settings))
    return defaults.with_defaults(arguments, config_from(arguments))


def test_the_type_is_reread_unless_the_options_need_another(checkpoint):
    config = config_for(checkpoint)
    assert (config.type, config.read_layers, derive_sizes(config, 8192).span) == ("reread", None, 2144)
    assert (config_for(checkpoint, "topk=48").topk, config_for(checkpoint, "topk=48").n_local) == (48, 1024)
    assert derive_sizes(config_for(checkpoint, "span=4k"), 8192).span == 4096
    assert derive_sizes(config_for(checkpoint, "n_local=100"), 8192).exc_block_size == 100
    assert config_for(checkpoint, "exc_block_size=2k").n_local == 2048
    for config in (config_for(checkpoint, "kv_dtype=int8"), config_for(checkpoint, config="smollm2")):
        assert config.type == "inf-llm-plus"
    assert config_for(checkpoint, "type=origin").topk is None


@pytest.mark.parametrize(
    ("cores", "gigabytes", "name"),
    [(1, 16, "360M"), (4, 16, "1.7B"), (16, 16, "3B"), (16, 6, "1.7B"), (None, 80, "3B"), (8, 1, "135M")],
)
def test_the_model_is_the_best_that_is_quick_and_fits(cores, gigabytes, name):
    assert name in defaults.choose_model(cores, gigabytes * 10**9).path


def test_the_model_and_its_size_are_named_first_and_nothing_speaks_of_spans(checkpoint, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").symlink_to(checkpoint)
    monkeypatch.setattr(defaults, "choose_model", lambda *_: defaults.Model("tiny", 0.35))
    (book := tmp_path / "book.txt").write_text(
        "The ship sailed on. " * 100 + "Ada was the captain. " + "It rained. " * 99
    )
    assert main(["search", str(book), "-q", "Who was the captain?", "-q", "Who is he?"]) == 0
    out, err = capsys.readouterr()
    assert err.startswith("Using tiny (0.7 GB, to be downloaded once)") and "span" not in err
    assert "Ada was the captain." in out and "Nothing was found for: Who is he?" in err
