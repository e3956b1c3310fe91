"""Loading question sets, and joining them into texts."""

import json

import pytest
from datasets import Dataset

from infllm_plus import InputError
from infllm_plus.question_sets.forms import read_entries
from infllm_plus.question_sets.records import load_records
from infllm_plus.question_sets.texts import join_entries

CONTEXT = "Ada met Bo in Rome. Later Bo left Rome for Oslo."
ANSWER = {"text": "Rome", "answer_start": 33}  # One too low, as published offsets often are.
SQUAD = {
    "title": "Bo",
    "paragraphs": [
        {
            "context": CONTEXT,
            "qas": [{"question": "What did Bo leave?", "answers": [ANSWER]}, {"question": "Why?", "answers": []}],
        }
    ],
}
HUB_SQUAD = {
    "title": "Bo",
    "context": CONTEXT,
    "question": "What did Bo leave?",
    "answers": {"text": ["Rome"], "answer_start": [33]},
}
HOTPOTQA = {
    "question": "Where was the author of 1984 born?",
    "answer": "India",
    "context": [["1984", ["It is a novel.", " Orwell wrote it."]], ["Orwell", ["He was born in India."]]],
    "supporting_facts": [["1984", 1], ["Orwell", 0]],
}
HUB_HOTPOTQA = HOTPOTQA | {
    "context": {"title": ["1984", "Orwell"], "sentences": [sentences for _, sentences in HOTPOTQA["context"]]},
    "supporting_facts": {"title": ["1984", "Orwell"], "sent_id": [1, 0]},
}
MUSIQUE = {
    "question": "Who?",
    "answer": "Bo",
    "answer_aliases": ["Bob"],
    "paragraphs": [
        {"title": "Twins", "paragraph_text": "Not this one.", "is_supporting": False},
        {"title": "Twins", "paragraph_text": "This one.", "is_supporting": True},
    ],
}


def entries_of(source, split=None):
    return read_entries(load_records(str(source), None, split))


def save(path, records):
    if path.suffix == ".parquet":
        Dataset.from_list(records).to_parquet(path)
    else:
        path.write_text("\n".join(map(json.dumps, records)) if path.suffix == ".jsonl" else json.dumps(records))
    return path


@pytest.mark.parametrize(
    ("name", "records", "evidence"),
    [
        ("squad.json", {"data": [SQUAD]}, ["Rome"]),
        ("squad.parquet", [HUB_SQUAD], ["Rome"]),
        ("hotpotqa.json", [HOTPOTQA], ["Orwell wrote it.", "He was born in India."]),
        ("hotpotqa.parquet", [HUB_HOTPOTQA], ["Orwell wrote it.", "He was born in India."]),
        ("musique.jsonl", [MUSIQUE], ["This one."]),
        ("musique.parquet", [MUSIQUE], ["This one."]),
    ],
)
def test_each_form_gives_its_evidence(tmp_path, name, records, evidence):
    (text,) = join_entries(entries_of(save(tmp_path / name, records)), len, 1000)
    (question,) = text.questions
    assert [text.body[start:end] for start, end in question.evidence] == evidence
    if "squad" in name:
        assert text.body[: question.evidence[0][0]].endswith("left ")


def test_a_folder_loads_as_a_hub_name_does_and_its_rows_join_into_articles(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    save(folder / "validation.parquet", [HUB_SQUAD, HUB_SQUAD | {"title": "Ada"}, HUB_SQUAD | {"question": "Which?"}])
    assert [(len(entry.paragraphs), len(entry.questions)) for entry in entries_of(folder)] == [(1, 2), (1, 1)]
    with pytest.raises(InputError, match="Check --data, --subset and --split"):
        entries_of(folder, split="test")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input": "x"}, "has the fields input"),
        (7, "must be an object"),
        (HOTPOTQA | {"question": 7}, "`question` has the wrong type"),
        (HOTPOTQA | {"question": " "}, "`question` is empty"),
        (HOTPOTQA | {"supporting_facts": [["1984", 2]]}, "no sentence 2 of '1984'"),
        (HOTPOTQA | {"supporting_facts": []}, "nothing is marked as supporting"),
        (HOTPOTQA | {"context": ["text"]}, "item 1 of context must be"),
        (HUB_SQUAD | {"context": "Elsewhere."}, "'Rome' is not in the context"),
        (HUB_SQUAD | {"answers": {"text": ["Rome"], "answer_start": []}}, "differ in length"),
        ({"paragraphs": [{"context": "x"}]}, "item 1 of paragraphs: the row has no `qas`"),
    ],
)
def test_a_malformed_record_is_named(tmp_path, record, message):
    with pytest.raises(InputError, match=f"bad.json, record 2.*{message}"):
        entries_of(save(tmp_path / "bad.json", [MUSIQUE, record]))


@pytest.mark.parametrize(
    ("name", "message"), [("a.json", "line 2: not valid JSON"), ("a.parquet", "as Parquet"), ("a.csv", "must end in")]
)
def test_an_unreadable_file_is_refused(tmp_path, name, message):
    (tmp_path / name).write_text("[\n{broken}]")
    with pytest.raises(InputError, match=message):
        entries_of(tmp_path / name)


def test_a_slice_can_avoid_a_malformed_record(tmp_path):
    path = save(tmp_path / "set.json", [{"input": "x"}, MUSIQUE])
    (entry,) = read_entries(load_records(str(path), None, None), slice(1, None))
    assert entry.questions[0].answers == ["Bo", "Bob"]


def test_texts_are_few_equal_and_within_the_limit(tmp_path):
    records = [HUB_SQUAD | {"title": str(number), "context": f"{CONTEXT} {number}"} for number in range(6)]
    entries = entries_of(save(tmp_path / "set.json", records))
    texts = join_entries(entries, len, max_tokens=5 * (len(CONTEXT) + 4))
    assert [[question.index for question in text.questions] for text in texts] == [[0, 1, 2], [3, 4, 5]]
    assert texts[1].gold_passage(texts[1].questions[1]) == f"{CONTEXT} 4"
    with pytest.raises(InputError, match="record 1 alone has 52 tokens"):
        join_entries(entries, len, max_tokens=51)


def test_a_paragraph_of_two_questions_stands_in_the_text_once(tmp_path):
    (text,) = join_entries(entries_of(save(tmp_path / "set.json", [HOTPOTQA, HOTPOTQA])), len, 1000)
    assert text.body.count("novel") == 1
    assert text.questions[0].evidence == text.questions[1].evidence


@pytest.mark.parametrize(
    ("name", "entries", "questions"),
    [
        ("xquad.en", 48, 1190),
        ("xquad.zh", 48, 1190),
        ("covidqa", 92, 1235),
        ("hotpotqa", 100, 100),
        ("musique", 100, 100),
    ],
)
def test_the_published_sets_load_whole(shared_data, name, entries, questions):
    loaded = entries_of(shared_data / "questions" / f"{name}.json")
    asked = [(text, question) for text in join_entries(loaded, len, 250_000) for question in text.questions]
    assert (len(loaded), len(asked)) == (entries, questions)
    if name not in ("hotpotqa", "musique"):
        assert all(text.body[slice(*question.evidence[0])] == question.answers[0] for text, question in asked)


def meeting(*spans):
    turns = [{"speaker": "A", "content": "Yes ."}, {"speaker": "B", "content": "Use rubber ."}] * 2
    query = {"query": "Which material?", "answer": "Rubber.", "relevant_text_span": list(spans)}
    return {"meeting_transcripts": turns, "specific_query_list": [query]}


def test_each_meeting_is_a_text_whose_evidence_is_turns(tmp_path):
    entries = entries_of(save(tmp_path / "qmsum.jsonl", [meeting(["1", "2"]), meeting(["3", "3"])]))
    first, second = join_entries(entries, len, 10_000)
    assert first.body == second.body == "A: Yes .\nB: Use rubber .\nA: Yes .\nB: Use rubber ."
    assert (first.questions[0].evidence, second.questions[0].evidence) == ([(9, 24), (25, 33)], [(34, 49)])


@pytest.mark.parametrize("span", [["2", "1"], ["0", "4"], ["one", "2"], "12"])
def test_a_span_that_is_not_in_the_meeting_is_refused(tmp_path, span):
    with pytest.raises(InputError, match="of the 4 turns"):
        entries_of(save(tmp_path / "qmsum.jsonl", [meeting(span)]))
