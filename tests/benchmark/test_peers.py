"""The race with llama.cpp and CTranslate2, on a tiny model. Nothing here asserts how long anything takes."""

import json
from importlib.util import find_spec

import pytest

from benchmark.speed import divergence
from benchmark.speed.peers.__main__ import main
from benchmark.speed.peers.engines import PACKAGES, Generated
from benchmark.speed.peers.tables import Result, tables
from infllm_plus import InputError, MissingDependencyError
from tests.support.tiny import save_tiny_checkpoint, tiny_tokenizer

TEXT = " ".join(f"Room {n} holds {n * 7 % 11} lamps." for n in range(9))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = (
        save_tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=1024),
        tiny_tokenizer(),
    )
    tokenizer.bos_token = tokenizer.unk_token = tokenizer.pad_token  # CTranslate2 needs both.
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def options(model, tmp_path):
    record = {"context": TEXT, "question": "Which?", "answers": {"text": ["Room 0"], "answer_start": [0]}}
    (tmp_path / "set.json").write_text(json.dumps([record]))
    sizes = ["--prompt_tokens=100", "--new_tokens=3", "--rounds=1", "--threads=1"]
    return [f"--model={model}", f"--data={tmp_path / 'set.json'}", f"--output_dir_path={tmp_path}", *sizes]


def test_the_installed_contenders_run_the_same_weights_on_the_same_prompts(options, tmp_path):
    peers = [name for name, modules in PACKAGES.items() if all(map(find_spec, modules))]
    main([*options, f"--contenders={','.join(['8bit', 'float32', *peers])}"])
    ours, exact, *others = json.loads((tmp_path / "peers.json").read_text())["results"]
    assert [other["name"] for other in others] == peers
    for result in (ours, *others):
        assert [len(own["tokens"]) for own in result["plain"]] == [3]
        assert result["plain"][0]["tokens"][0] == exact["plain"][0]["tokens"][0]
        assert len(result["answers"][0]["tokens"]) == len(ours["answers"][0]["tokens"])


def test_what_is_missing_is_named(options, monkeypatch):
    with pytest.raises(InputError, match="Only 1 entries"):
        main([*options, "--contenders=8bit", "--rounds=2"])
    monkeypatch.setattr("benchmark.speed.peers.__main__.find_spec", lambda name: None)
    with pytest.raises(MissingDependencyError, match="pip install llama-cpp-python gguf ctranslate2$"):
        main(options)


def test_each_ratio_is_against_the_right_contender():
    def result(name, prompt, token, answer):
        moments = [prompt, prompt + token, prompt + 2 * token]
        return Result(name, 1, [Generated([1, 2, 3], moments)], [Generated([1], [answer])])

    results = [result("8bit", 2, 0.5, 3), result("float32", 4, 9, 1)]
    results += [result("llama.cpp", 6, 0.4, 6), result("ctranslate2", 3, 0.2, 12)]
    assert tables(results, 100, "wall").splitlines()[-1].replace(" ", "") == "|1|2.00|1.50|1.25|0.500|"


def test_the_divergence_of_8_bits_is_small_but_there(model, capsys):
    divergence.main([model, "--pieces=2", "--piece_tokens=30"])
    assert 0 < float(capsys.readouterr().out.splitlines()[-1].split("|")[2]) < 0.02
