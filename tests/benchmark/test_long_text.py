"""The benchmark of one very long text, on a tiny model and a small folder of source code."""

import json

import pytest

from benchmark import long_text
from infllm_plus import Document, InputError, load_config, load_model
from infllm_plus.question_sets.facts import generate_facts
from tests.support.tiny import save_tiny_checkpoint

SETTINGS = {"type": "reread", "n_init": 8, "n_local": 160, "block_size": 16, "topk": 6, "exc_block_size": 64}


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (packages := tmp_path / "packages").mkdir()
    for number in range(200):
        (packages / f"m{number:03}.py").write_text(f"def step_{number}(x):\n    return x + {number}\n")
    monkeypatch.setattr(long_text.sysconfig, "get_path", lambda _: str(packages))
    save_tiny_checkpoint(tmp_path / "model", max_position_embeddings=700, initializer_range=0.3)
    return SETTINGS | {"path": str(tmp_path / "model"), "dtype": "float32"}


@pytest.fixture
def run(settings, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps({"model": settings}))

    def run(tokens):
        folders = [f"--config_path={tmp_path / 'config.yaml'}", f"--output_dir_path={tmp_path / 'out'}"]
        long_text.main([*folders, f"--tokens={tokens}", "--facts=2"])
        return long_text.Journal(tmp_path / "out")

    return run


def test_an_interrupted_run_goes_on_and_answers_as_one_reading_does(run, settings, tmp_path, monkeypatch):
    extend, extended = Document.extend, []

    def fail_once(self, text):
        extended.append(text)
        if len(extended) == 4:
            raise KeyboardInterrupt
        return extend(self, text)

    monkeypatch.setattr(Document, "extend", fail_once)
    with pytest.raises(KeyboardInterrupt):
        run(2000)
    journal = run(2000)
    assert len(extended) == long_text.PARTS  # Nine parts, and the interrupted one again.

    model, tokenizer = load_model(load_config(None, **settings))
    whole = Document.read(model, tokenizer, Document.load(tmp_path / "out" / "document", model, tokenizer).text)
    assert sum(part["new_tokens"] for part in journal.results("part")) == whole.tokens >= 2000
    for fact, result in zip(generate_facts(2, 0), journal.results("question"), strict=True):
        answer = whole.ask(fact.question, 8, fact.answer_prefix)
        assert result["reply"] == answer.text
        assert result["selected"] == any(fact.statement in passage.text for passage in answer.passages)


def test_more_tokens_than_the_packages_hold_are_refused(run):
    with pytest.raises(InputError, match="Lower --tokens"):
        run(1_000_000)
