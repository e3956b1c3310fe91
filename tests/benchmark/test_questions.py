"""The questions benchmark on tiny random models. What it records is compared with plain use of the library."""

import json
import random

import pytest
import torch
from transformers import BertConfig, BertModel

from benchmark.bm25 import LexicalIndex
from benchmark.intervals import Interval, mean_of_intervals
from benchmark.questions import product
from benchmark.questions.__main__ import main
from benchmark.questions.embedding import EmbeddingIndex, Encoder
from benchmark.questions.journal import Journal
from benchmark.questions.measures import answer_scores, evidence_recall
from benchmark.questions.tables import score_table
from benchmark.questions.windows import fill_budget
from infllm_plus import (
    ConfigError,
    Document,
    InputError,
    MemoryCache,
    load_config,
    load_model,
    patch_model,
    settings_of,
)
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from tests.support.tiny import save_tiny_checkpoint, tiny_tokenizer

SIZES = {"n_init": 8, "n_local": 96, "block_size": 16, "topk": 6, "exc_block_size": 64}
_random = random.Random(0)
NAMES = ["".join(_random.choices("bcdfgklmnprtvz", k=7)) for _ in range(24)]
CONTEXTS = [f"Long ago {name} kept {100 + number} goats." for number, name in enumerate(NAMES)]
TEXT = "\n\n".join(CONTEXTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    save_tiny_checkpoint(folder / "model", max_position_embeddings=700, initializer_range=0.3)
    tokenizer = tiny_tokenizer()
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=len(tokenizer), max_position_embeddings=128, **shape)).save_pretrained(folder / "e")
    tokenizer.save_pretrained(folder / "e")
    records = [
        {"context": context, "question": f"And {name}?", "answers": {"text": [context[22:25]], "answer_start": [22]}}
        for name, context in zip(NAMES, CONTEXTS, strict=True)
    ]
    (folder / "goats.json").write_text(json.dumps(records))
    return folder


@pytest.fixture
def config(folder):
    return load_config(None, **SIZES, path=str(folder / "model"), dtype="float32")


@pytest.fixture
def command(folder, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps({"model": SIZES | {"path": str(folder / "model")}}))
    fixed = [f"--config_path={tmp_path / 'config.yaml'}", "dtype=float32", f"--output_dir_path={tmp_path}"]
    fixed += [f"--data={folder / 'goats.json'}", f"--embedding_model={folder / 'e'}", "--budgets=48,96"]

    def run(line):
        main([*fixed, "--bm25_windows=48", *line.split()])
        return Journal(tmp_path).results("question")

    return run


def test_every_method_answers_the_same_questions_as_the_library_would(command, config, tmp_path):
    results = command("--questions=3 --answers --answer_tokens=4")
    methods = {"bm25", "embedding", "fusion", "gold", "inf-llm-plus via ask", "inf-llm-plus via generate"}
    indices = {result["index"] for result in results}
    assert len(indices) == 3
    assert {(result["method"], result["index"]) for result in results} == {(m, i) for m in methods for i in indices}

    model, tokenizer = load_model(config)
    document = Document.read(model, tokenizer, TEXT, progress=False)
    for result in results:
        if result["method"] == "inf-llm-plus via ask":
            answer = document.ask(result["question"], 4)
            assert result["reply"] == answer.text
            assert result["first_passage_characters"] == len(answer.passages[0].text)
            assert result["scores"]["first_passage"] == (result["answers"][0] in answer.passages[0].text)
        if result["method"] == "inf-llm-plus via generate":
            assert result["first_passage_characters"] >= 16  # A selected block, not the initial tokens.
        if result["method"] == "gold":
            alone = Document.read(model, tokenizer, CONTEXTS[result["index"]], progress=False)
            assert result["reply"] == alone.ask(result["question"], 4).text
    table = (tmp_path / "questions.md").read_text()
    recorded = [own.get("retrieval_heads") for own in Journal(tmp_path).results("reading")]
    assert recorded.count(list(settings_of(model).retrieval_heads)) == 2
    assert all(word in table for word in (*methods, "recall@48", "holds_answer", "bytes a token"))


def test_reread_is_measured_as_a_variant_and_stopping_at_its_selection_changes_no_score(command, config, tmp_path):
    line = "--questions=3 --methods=ask --variant=type=reread"
    stopped = [result for result in command(line) if result["method"].startswith("reread")]
    Journal(tmp_path).path.unlink()
    answered = [result for result in command(f"{line} --answers --answer_tokens=4") if "reread" in result["method"]]
    document = Document.read(*load_model(load_config(config, type="reread")), TEXT, progress=False)
    assert len(answered) == 3
    for early, result in zip(stopped, answered, strict=True):
        assert result["reply"] == document.ask(result["question"], 4).text
        assert early["scores"].items() <= result["scores"].items()


@pytest.mark.parametrize("via_ask", [True, False])
def test_a_smaller_budget_is_what_a_smaller_topk_selects(config, via_ask):
    # The first layer's keys and queries do not depend on the span, so the scores are the same under any topk.
    config = load_config(config, retrieval_layers=[0])
    model, tokenizer = load_model(config)
    reader = product.Reader(model, tokenizer, product.tokenize(tokenizer, config, TEXT), [32, 64, 96])
    reader.read(config, via_ask)
    found, _ = reader.ask("And then?", False, max_new_tokens=1)

    message = [{"role": "user", "content": f"{TEXT}\n\nAnd then?"}]
    prompt = tokenizer.apply_chat_template(message, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    opening = len("\0user\n")  # A token is a character here, but for the template's special one.
    known = {"question_tokens": prompt["input_ids"].shape[1] - opening - len(TEXT)} if via_ask else {}
    for budget, selected in found.selected.items():
        cache = MemoryCache(patch_model(model, config, topk=budget // 16))
        with cache.trace() as trace:
            model.generate(**prompt, max_new_tokens=1, **known, **{CACHE_ARGUMENT: cache})
        assert selected == [(start - opening, end - opening) for start, end in trace[0].ranges]


def test_bm25_finds_every_name_and_evidence_in_view_is_left_out(command):
    results = command("--methods=bm25")
    in_view = SIZES["n_local"] + SIZES["block_size"] + SIZES["exc_block_size"]
    hidden = {number for number in range(24) if TEXT.index(str(100 + number)) + 3 <= len(TEXT) - in_view}
    assert {result["index"] for result in results} == hidden
    assert all(result["scores"]["recall@96"] == result["scores"]["first_passage"] == 1 for result in results)


def test_a_rerun_does_only_what_is_missing(command, tmp_path, monkeypatch):
    first = command("--methods=ask --questions=2")
    with (tmp_path / "questions.jsonl").open("a") as file:
        file.write('{"kind": "quest')
    second = command("--methods=ask --questions=3")
    assert (second[:2], len(second)) == (first, 3)
    monkeypatch.delattr(product.Reader, "read")
    assert command("--methods=ask --questions=3") == second


def test_slices_are_sets_of_their_own_with_a_mean(command, tmp_path):
    command("--methods=bm25 --entries=:12")
    results = command("--methods=bm25 --entries=12:")
    for name, names in (("goats[:12]", NAMES[:12]), ("goats[12:]", NAMES[12:])):
        asked = {result["question"][4:-1] for result in results if result["set"] == name}
        assert asked and asked <= set(names)
    assert "| mean " in (tmp_path / "questions.md").read_text()


@pytest.mark.parametrize("change", ["--budgets=32", "--max_tokens=500", "--answers", "n_local=80", "--language=german"])
def test_results_under_other_settings_are_not_mixed(command, change):
    command("--methods=bm25 --questions=1")
    with pytest.raises(InputError, match="another --output_dir_path"):
        command(f"--methods=bm25 --questions=1 {change}")


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("--budgets=112", ConfigError, "no selection of 112"),
        ("--budgets=40", ConfigError, "no selection of 40"),
        ("type=stream-llm", ConfigError, "no single selection"),
        ("--entries=:25", InputError, "has 24 entries"),
        ("--entries=:3", InputError, "nothing need be selected"),
        ("--methods=embedding --embedding_model=/no/such/model", InputError, "leave embedding out of --methods"),
        ("--methods=embedding --embedding_windows=200", InputError, "Lower --embedding_windows"),
    ],
)
def test_what_cannot_be_measured_is_refused(command, line, error, message):
    with pytest.raises(error, match=message):
        command(line)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "questions.jsonl").write_text('{"kind": "run", "format_version": 2}\n')
    with pytest.raises(InputError, match="format version 2"):
        main(["--report_only", f"--output_dir_path={tmp_path}"])


def test_evidence_counts_from_three_quarters_of_each_piece():
    assert evidence_recall([(0, 8), (20, 28)], [(0, 3), (2, 6), (20, 25), (20, 25)]) == 0.5


def test_windows_spend_the_budget_exactly():
    assert fill_budget([(10, 20), (15, 25), (12, 18), (40, 50), (0, 5)], 19) == [(10, 20), (20, 25), (43, 47)]


def test_answers_are_scored_by_words_or_by_chinese_characters():
    assert answer_scores("It was the Broncos.", ["Denver", "Broncos"]) == {"f1": 0.5, "holds_answer": 1}
    assert answer_scores("It was 308.", ["30"]) == {"f1": 0, "holds_answer": 0}
    assert answer_scores("是黑豹队", ["黑豹"]) == {"f1": pytest.approx(2 / 3), "holds_answer": 1}


def test_bm25_stems_drops_stop_words_and_pairs_chinese_characters():
    index = LexicalIndex(["which did what", "she connected wires", "海上的船", "上海的船"], "english")
    assert (index.scores("Which connections did what?") > 0).tolist() == [False, True, False, False]
    assert index.scores("上海").argmax() == 3
    assert not index.scores("Why?").any()


def test_an_embedding_is_the_mean_over_its_own_tokens(folder):
    texts = ["a", "a far longer text"]
    scores = EmbeddingIndex(texts, Encoder(str(folder / "e"), ["q: ", "p: "], torch.device("cpu"))).scores("what")
    model, tokenizer = BertModel.from_pretrained(folder / "e"), tiny_tokenizer()
    question, *passages = (
        model(torch.tensor([tokenizer.encode(text)]))[0].mean(1) for text in ("q: what", *(f"p: {t}" for t in texts))
    )
    assert scores.tolist() == pytest.approx([torch.cosine_similarity(question, p).item() for p in passages], abs=1e-5)


def test_the_table_pairs_with_the_best_complete_window():
    scores = {("bm25", 1): [0, 0, 0, 1], ("bm25", 2): [1, 1, 0, 0], ("bm25", 3): [1], ("ours", None): [1, 1, 1]}
    results = [
        {"set": "s", "method": method, "window": window, "index": index, "scores": {"m": score}}
        for (method, window), own in scores.items()
        for index, score in enumerate(own)
    ]
    baseline, ours = score_table(results).splitlines()[2:]
    assert "bm25, window 2" in baseline and "50.0" in baseline
    assert "+33.3" in ours


def test_the_margins_of_a_mean_add_as_errors_do():
    mean = mean_of_intervals([Interval(0.5, 0.2, 0.56, 10), Interval(0.7, 0.3, 0.78, 30)])
    assert (mean.mean, mean.low, mean.high, mean.n) == pytest.approx((0.6, 0.35, 0.65, 40))
