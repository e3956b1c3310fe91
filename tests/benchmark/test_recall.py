"""The recall benchmark on a tiny model. Random weights recall nothing, so replies are compared with plain runs."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

from benchmark.bm25 import best_passages
from benchmark.recall import perplexity
from benchmark.recall.__main__ import main
from benchmark.recall.answering import Answerer, Reply, selected_share
from benchmark.recall.bm25 import answer_by_bm25
from benchmark.recall.journal import Journal
from benchmark.recall.tasks import TASKS
from benchmark.recall.texts import INSTRUCTION, REMINDER, TextBuilder
from infllm_plus import InputError, load_config, patch_model
from infllm_plus.config import derive_sizes
from infllm_plus.question_sets.facts import default_haystack
from tests.support.runs import calibrated
from tests.support.tiny import random_ids, tiny_model, tiny_tokenizer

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
    asked = [(own, probe) for own in text.prompts() for probe in own.token_spans]
    assert [probe.question for _, probe in asked] == [probe.question for probe in probes]
    assert 1980 < max(len(own.ids) + len(probe.ids) + probe.max_new_tokens for own, probe in asked) <= 2000
    for own, probe in asked:
        assert own.token_spans[probe] == sorted(own.token_spans[probe])
        assert statements_at(builder, own, probe) == list(probe.question.statements)


def statements_at(builder, text, probe):
    found = [builder.tokenizer.decode(text.ids[start:end]) for start, end in text.token_spans[probe]]
    assert found == [text.body[start:end] for start, end in text.character_spans[probe]]
    assert [text.starts[start] for start, _ in text.token_spans[probe]] == [s for s, _ in text.character_spans[probe]]
    return found


def test_a_question_can_precede_the_text_or_follow_another_turn(builder):
    def prompt(task):
        text = builder.short_text(builder.probes(task, range(2)), 50).prompts()[0]
        probe = next(iter(text.token_spans))
        return builder.tokenizer.decode([*text.ids, *probe.ids]), text.body, probe.question

    user, reply = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
    whole, body, question = prompt("question_first")
    assert whole == f"{user}{INSTRUCTION}Question: {question.text}\n\n{body}\n\n{REMINDER}{reply}"
    whole, body, question = prompt("second_turn")
    first, answer = question.earlier
    assert answer in body and first != question.text
    assert whole == (
        f"{user}{INSTRUCTION}{body}\n\nQuestion: {first}{reply}{answer}<|im_end|>\n"
        f"{user}{question.text}{reply}{question.answer_prefix}"
    )


@pytest.mark.parametrize("mode", ["middle", "suffix"])
def test_truncation_moves_the_statements_that_it_keeps(builder, mode):
    probes = builder.probes("needle", range(8))
    text = builder.long_text(probes, 3000).truncated(1500, mode)
    kept = [statement for probe in probes for statement in statements_at(builder, text, probe)]
    assert kept == [probe.question.statements[0] for probe in probes if probe.question.statements[0] in text.body]
    assert 0 < len(kept) < 8 and builder.tokenizer.decode(text.ids[text.opening_tokens :]) == text.body


@pytest.mark.parametrize("way", ["on_forks", "by_document"])
def test_one_reading_serves_other_selections_but_not_other_sizes(builder, model, way):
    probes = builder.probes("many_keys", range(2))
    text, read = builder.long_text(probes, 900), []
    model.model.embed_tokens.register_forward_hook(lambda _, given, __: read.append(given[0].numel()))

    def replies(answerer, **settings):
        calibrated(patch_model(model, {**SIZES, "n_local": 160}, **settings))
        read.clear()
        return list(getattr(answerer, way)(text, probes)), sum(read)

    shared = Answerer(model, builder.tokenizer, None, 2, 2)
    replies(shared)
    for settings, saved in [({"retrieval_layers": [0]}, 640), ({"topk": 5}, 0)]:
        got, tokens = replies(shared, **settings)
        expected, afresh = replies(Answerer(model, builder.tokenizer, None, 2, 2), **settings)
        assert got == expected and afresh - tokens == saved


def test_max_len_applies_to_ask_and_a_fact_that_it_cuts_out_is_not_counted(command, tmp_path, builder):
    sizes = "--questions 4 --questions_per_text 4 --lengths 3000 max_len=1500 n_local=192"
    command(f"--methods config --via generate,ask {sizes}")
    probes = builder.probes("needle", range(4))
    body = builder.long_text(probes, 3000).truncated(1500, None).body
    cut = [probe.index for probe in probes if probe.question.statements[0] not in body]
    uncounted = [(r["method"], r["index"]) for r in Journal(tmp_path).results("reply") if r["selected"] is None]
    assert cut and [index for method, index in uncounted if method.endswith("ask")] == cut
    assert {("inf-llm-plus", index) for index in cut} <= set(uncounted)


def test_a_search_is_scored_by_whether_its_passages_hold_the_fact(command, tmp_path):
    command("--methods config --via search --questions 4 --questions_per_text 4 --lengths 3000 type=reread topk=16")
    replies = Journal(tmp_path).results("reply")
    assert [(own["method"], own["selected"]) for own in replies] == [("reread via search", 1)] * 4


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
        replies = answerer.on_forks(text, probes)
    expected = [plain_reply(model, builder.tokenizer, text.ids, probe) for probe in probes]
    assert [reply.text for reply in replies] == expected
    assert len(set(expected)) > 1


def test_the_default_type_replies_alike_in_a_batch_and_alone(builder, model):
    patch_model(model, **SIZES)
    probes = builder.probes("needle", range(3))
    text = builder.long_text(probes, 900)
    alone, batched = (list(Answerer(model, builder.tokenizer, None, n, 2).on_forks(text, probes)) for n in (1, 3))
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


@pytest.mark.parametrize("task", ["many_keys", "chinese"])
def test_bm25_finds_a_fact_by_its_words_within_the_budget(builder, task):
    prompts = []

    class Recorder(Answerer):
        def _generate(self, cached, rest, batch, cache):
            prompts.append([*cached, *batch[0].ids])
            return [Reply(batch[0], "")]

    probes = builder.probes(task, range(3))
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
    costs = dict.fromkeys(["seconds", "peak_host_bytes"])  # They differ from run to run.
    again, first = path.read_text().splitlines()[-3:], [run, lines[0], lines[-1]]
    assert [json.loads(line) | costs for line in again] == [json.loads(line) | costs for line in first]
    with pytest.raises(InputError, match="topk=4 for"):
        command(line + " topk=6")


def test_replies_to_another_wording_are_not_paired_with_new_ones(command, tmp_path):
    command("--tasks code --methods ceiling --questions 1")
    path = tmp_path / "recall.jsonl"
    path.write_text(older := path.read_text().replace("Which number does", "What does"))
    with pytest.raises(InputError, match="a reply to 'What does get_.*, where code now asks 'Which number"):
        command("--tasks code --methods config --questions 1")
    assert path.read_text() == older
    command("--tasks needle --methods ceiling --questions 1")
    assert [reply["task"] for reply in Journal(tmp_path).results("reply")] == ["code", "needle"]


def test_reading_is_reported_by_position(command, tmp_path):
    command("--methods config --by_position --questions 1 n_local=128 chunk_size=16 exc_block_size=16")
    (notes,) = (record["notes"] for record in Journal(tmp_path).results("reading"))
    tokens = [note["tokens"] for note in notes]
    assert tokens == pytest.approx([tokens[-1] * tenth / 10 for tenth in range(1, 11)], abs=16)
    assert notes[-1]["host_bytes"] > notes[3]["host_bytes"] and all(note["seconds"] > 0 for note in notes)
    assert f"{tokens[-2]} to {tokens[-1]}" in (tmp_path / "recall.md").read_text()
    assert (tmp_path / "reading.png").stat().st_size


def test_tasks_with_prompts_of_their_own_share_no_text_and_skip_ask(command, tmp_path):
    command("--tasks code,second_turn,question_first --shared_text --via generate,ask --questions 2 n_local=128")
    cells = Counter((reply["task"], reply["method"]) for reply in Journal(tmp_path).results("reply"))
    assert set(cells.values()) == {2} and len(cells) == 7 and ("code", "inf-llm-plus via ask") in cells


def test_the_ceiling_is_the_unpatched_model_and_more_questions_go_in_more_texts(command, tmp_path, builder, model):
    command("--methods ceiling --questions 3 base=50 max_len=200")
    replies, probes = Journal(tmp_path).results("reply"), builder.probes("needle", range(2))
    expected = [plain_reply(model, builder.tokenizer, builder.short_text(probes, 50).ids, probe) for probe in probes]
    assert [reply["reply"] for reply in replies[:2]] == expected
    assert [reply["index"] for reply in replies] == [0, 1, 2]
    assert len({reply["question"] for reply in replies}) == 3
    with pytest.raises(InputError, match="ceiling of uuid needs"):
        command(f"--methods ceiling --tasks uuid --questions_per_text 9 --output_dir_path {tmp_path / 'other'}")
