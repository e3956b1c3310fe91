"""The recall benchmark on a tiny model. Random weights recall nothing, so replies are compared with plain runs."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

from benchmark.recall import perplexity
from benchmark.recall.__main__ import main
from benchmark.recall.answering import Answerer, selected_share
from benchmark.recall.bm25 import answer_by_bm25, best_passages
from benchmark.recall.journal import Journal
from benchmark.recall.tasks import TASKS
from benchmark.recall.texts import TextBuilder
from infllm_plus import InputError, load_config, patch_model
from infllm_plus.config import derive_sizes
from infllm_plus.facts import default_haystack
from tests.tiny import random_ids, tiny_model, tiny_tokenizer

SIZES = {"n_init": 8, "n_local": 96, "block_size": 16, "topk": 4, "exc_block_size": 64}
HAYSTACK = default_haystack()[:4000]


@pytest.fixture(scope="module")
def builder():
    return TextBuilder(tiny_tokenizer(), None, HAYSTACK, seed=0)


@pytest.fixture
def model(builder):
    return tiny_model(vocab_size=len(builder.tokenizer), max_position_embeddings=700, initializer_range=0.3)


@pytest.fixture
def command(tmp_path, model, builder):
    model.save_pretrained(tmp_path / "model")
    builder.tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "book.txt").write_text(HAYSTACK, encoding="utf-8")
    fixed = [f"{key}={value}" for key, value in {**SIZES, "path": tmp_path / "model", "dtype": "float32"}.items()]
    fixed += [f"--haystack={tmp_path / 'book.txt'}", f"--output_dir_path={tmp_path}", "--ceiling_filler=50"]
    return lambda line: main([*fixed, "--questions_per_text=2", "--lengths=900", *line.split()])


def plain_reply(model, tokenizer, ids, probe):
    prompt = torch.tensor([[*ids, *probe.ids]])
    mask = torch.ones_like(prompt)
    stop = tokenizer.eos_token_id
    output = model.generate(prompt, attention_mask=mask, max_new_tokens=probe.max_new_tokens, eos_token_id=stop)
    return tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("task", TASKS)
def test_a_text_fills_its_length_and_its_spans_hold_the_statements(builder, task):
    probes = builder.probes(task, range(4))
    text = builder.long_text(probes, 2000)
    assert 1980 < len(text.ids) + max(len(probe.ids) + probe.max_new_tokens for probe in probes) <= 2000
    for probe in probes:
        spans = text.token_spans[probe]
        assert spans == sorted(spans)
        assert tuple(builder.tokenizer.decode(text.ids[start:end]) for start, end in spans) == probe.question.statements


def test_a_text_that_cannot_be_built_is_refused(builder):
    probes = builder.probes("needle", range(4))
    with pytest.raises(InputError, match="Raise --lengths"):
        builder.long_text(probes, 300)
    with pytest.raises(InputError, match="longer text with --haystack"):
        builder.long_text(probes, 9000)


@pytest.mark.parametrize("attention", ["unpatched", "origin", "stream-llm", "inf-llm"])
def test_replies_from_one_reading_equal_those_to_whole_prompts(builder, model, attention):
    probes = builder.probes("needle", range(3))
    text, answerer = builder.long_text(probes, 650), Answerer(model, builder.tokenizer, None, 2, 2)
    if attention == "unpatched":
        replies = answerer.unpatched(text.ids, probes)
    else:
        patch_model(model, type=attention, **SIZES)
        replies = answerer.on_forks(text, text.ids, probes)
    expected = [plain_reply(model, builder.tokenizer, text.ids, probe) for probe in probes]
    assert [reply.text for reply in replies] == expected
    assert len(set(expected)) > 1


def test_the_default_type_replies_alike_in_a_batch_and_alone(builder, model):
    patch_model(model, **SIZES)
    probes = builder.probes("needle", range(3))
    text = builder.long_text(probes, 900)
    alone, batched = (
        list(Answerer(model, builder.tokenizer, None, n, 2).on_forks(text, text.ids, probes)) for n in (1, 3)
    )
    assert alone == batched
    assert any(reply.selected is not None for reply in batched)


def test_a_fact_counts_as_selected_only_when_all_of_it_is_in_the_prompts_last_selection():
    sizes = derive_sizes(load_config(SIZES), 700)
    selections = [(400, [(200, 216)]), (500, [(8, 24), (40, 56), (56, 72)]), (600, [(200, 216)])]
    records = [SimpleNamespace(position=position, ranges=ranges) for position, ranges in selections]
    shares = [
        selected_share(records, [span], 564, sizes) for span in [(45, 70), (2, 20), (20, 45), (201, 210), (450, 470)]
    ]
    assert shares == [1, 1, 0, 0, None]


def test_origin_reads_both_ends_of_a_text_that_exceeds_its_window(command, tmp_path, builder, model):
    command("--methods origin --questions 2")
    probes = builder.probes("needle", range(2))
    text = builder.long_text(probes, 900)
    room = 700 - text.question_room
    ends = text.ids[: room // 2] + text.ids[room // 2 - room :]
    expected = [plain_reply(model, builder.tokenizer, ends, probe) for probe in probes]
    assert [reply["reply"] for reply in Journal(tmp_path).results("reply")] == expected


def test_bm25_finds_a_fact_by_its_words_within_the_budget(builder):
    prompts = []

    class Recorder(Answerer):
        def _generate(self, cached, rest, batch, cache):
            prompts.append([*cached, *batch[0].ids])
            return [""]

    probes = builder.probes("many_keys", range(3))
    sizes = derive_sizes(load_config(SIZES, n_local=640), 2000)
    answerer = Recorder(tiny_model(vocab_size=len(builder.tokenizer)), builder.tokenizer, None, 1, 2)
    replies = list(answer_by_bm25(answerer, builder.long_text(probes, 3000), probes, sizes))
    for probe, prompt, reply in zip(probes, prompts, replies, strict=True):
        assert probe.question.statements[0] in builder.tokenizer.decode(prompt)
        assert 712 - 128 < len(prompt) <= 712 and reply.selected == 1
    assert best_passages([(0, 4), (2, 6), (10, 14)], 9) == [(0, 4), (2, 6)]


@pytest.mark.parametrize("first_scored", [2, 70, 99])
@pytest.mark.parametrize("patched", [False, True])
def test_losses_and_continuation_equal_the_stock_models(model, monkeypatch, first_scored, patched):
    monkeypatch.setattr(perplexity, "LOGITS_AT_ONCE", 17)
    ids = random_ids(100)
    expected = cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")[first_scored - 1 :]
    continued = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)[0, 100:].tolist()
    if patched:
        patch_model(model, **SIZES)
    losses, continuation = perplexity.score_text(model, ids[0].tolist(), first_scored, 3)
    assert losses == pytest.approx(expected.tolist(), abs=1e-3)
    assert continuation == continued


def test_a_loss_does_not_depend_on_later_tokens(model):
    patch_model(model, **SIZES)
    ids = random_ids(500)[0].tolist()
    changed = ids[:450] + ids[:50]
    losses, others = (perplexity.score_text(model, row, 400, 0)[0] for row in (ids, changed))
    assert losses[:50] == pytest.approx(others[:50], abs=1e-4)


def test_the_command_reports_every_method_and_resumes(command, tmp_path, capsys):
    methods = "config,stream-llm,origin,ceiling,unpatched,bm25"
    line = f"--tasks needle,paraphrase,perplexity --shared_text --methods {methods} --via generate,ask --variant topk=5"
    line += " --score_last 40 --continuation 2 --questions 2 n_local=256 topk=4"
    command(line)
    path, journal = tmp_path / "recall.jsonl", Journal(tmp_path)
    assert len(journal.results("reply")) == 10 * 2 * 2
    assert [len(record["losses"]) for record in journal.results("losses")] == [40] * 5
    assert "inf-llm-plus (topk=5) via ask" in capsys.readouterr().out
    assert all((tmp_path / name).stat().st_size for name in ("recall.md", "recall.png", "perplexity.png"))

    run, *lines = path.read_text().splitlines(keepends=True)
    assert json.loads(run)["methods"]["inf-llm-plus"]["n_local"] == 256 and "torch" in json.loads(run)["versions"]
    path.write_text("".join([run, *lines[1:-1], lines[-1][:20]]))
    command(line)
    assert path.read_text().splitlines(keepends=True)[-3:] == [run, lines[0], lines[-1]]
    with pytest.raises(InputError, match="topk=4 for"):
        command(line + " topk=6")


def test_more_questions_go_in_more_texts(command, tmp_path):
    command("--methods ceiling --questions 3")
    replies = Journal(tmp_path).results("reply")
    assert [reply["index"] for reply in replies] == [0, 1, 2]
    assert len({reply["question"] for reply in replies}) == 3
    with pytest.raises(InputError, match="ceiling of uuid needs"):
        command(f"--methods ceiling --tasks uuid --questions_per_text 9 --output_dir_path {tmp_path / 'other'}")
