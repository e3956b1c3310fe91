"""`Document.search` and `infllm-plus search`."""

import json
import random

import pytest

from infllm_plus import ConfigError, Document, InputError
from infllm_plus.cli import main
from tests.support.documents import SIZES, TOKENIZER, patched_model, read
from tests.support.tiny import TYPES, save_tiny_checkpoint

SEARCHING = ["inf-llm-plus", "reread"]


def sentences(count, seed=0):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("abcdefgh", k=draw.randint(3, 9))) + "." for _ in range(count))


@pytest.mark.parametrize("kind", SEARCHING)
@pytest.mark.parametrize("count", [1, 3, 9, 70])
def test_passages_are_disjoint_parts_of_the_text_best_first_and_within_the_budget(kind, count):
    model, text = patched_model(type=kind), sentences(count)
    document = read(model, text)
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("A search generates nothing."))
    for tokens in (1, 7, 40, 2000):
        passages = document.search(text[:20], tokens)
        characters = [place for passage in passages for place in range(passage.start, passage.end)]
        assert len(characters) == len(set(characters)) <= tokens  # A character is a token here.
        assert all(passage.text == text[passage.start : passage.end] and passage.selected for passage in passages)
        assert [passage.score for passage in passages] == sorted((passage.score for passage in passages), reverse=True)
        if tokens >= 40:
            assert passages and all(passage.text.endswith(".") for passage in passages)
    assert [passage.text for passage in passages] == [text]  # With its opening and its end, which `ask` never selects.


@pytest.mark.parametrize("kind", SEARCHING)
def test_it_finds_what_ask_selects_and_changes_nothing(kind, tmp_path):
    model = patched_model(type=kind)
    document = read(model, sentences(150))
    question = f"Who is {document.text.split()[70][:-1]}?"
    document.save(tmp_path)
    stats, answer = document.stats(), document.ask(question, 4)
    found = document.search(question, 64)
    assert any(passage.start <= answer.passages[0].peak < passage.end for passage in found)
    assert (document.stats(), document.ask(question, 4)) == (stats, answer)
    assert Document.load(tmp_path, model, TOKENIZER).search(question, 64) == found


def test_bad_input_is_refused_by_name():
    document = read(patched_model(type="reread"))
    for question, tokens, cause in [(" ", 9, "question"), ("x" * 99, 9, "too long")] + [
        ("Who?", tokens, "tokens is") for tokens in (0, -1, 2.5, True, None)
    ]:
        with pytest.raises(InputError, match=cause):
            document.search(question, tokens)
    refused = [({"type": kind}, f"type {kind}.*inf-llm-plus or reread") for kind in TYPES if kind not in SEARCHING]
    for settings, cause in [*refused, ({"topk": 0}, "topk is 0"), ({"block_scorer": lambda *_: None}, "block_scorer")]:
        with pytest.raises(ConfigError, match=cause):
            read(patched_model(**settings), "Short.").search("Who?")


def test_the_command_prints_each_passage_under_its_file_and_line(tmp_path, capsys):
    (file := tmp_path / "notes.txt").write_text("\n".join(sentences(4, line) for line in range(12)))
    settings = [f"--set={key}={value}" for key, value in SIZES.items()]
    line = ["search", str(file), f"--model={save_tiny_checkpoint(tmp_path / 'model')}", *settings]
    line += ["-q", sentences(2, 5)]
    line += ["--tokens=30", "--set=dtype=float32", "--set=quantization=null"]
    assert main([*line, "--json"]) == 0
    passages = json.loads(capsys.readouterr().out)["passages"]
    assert main(line) == 0
    printed = capsys.readouterr().out
    assert passages and all(f"from line {own['line']}\n{own['text'].strip()}\n" in printed for own in passages)
    assert "notes.txt" in printed
    assert main([*line, "--set=type=origin"]) == 1 and "cannot search" in capsys.readouterr().err
