"""The benchmark of whole-text questions, and `pred --plans`, on a tiny model and invented sets."""

import json

import pytest

from benchmark import pred
from benchmark.whole import cases, people
from benchmark.whole.__main__ import main
from infllm_plus import InputError
from infllm_plus.document import Answer, Citation, Passage
from infllm_plus.question_sets.texts import Question, Text
from tests.support.documents import TOKENIZER
from tests.support.tiny import save_tiny_checkpoint

HAYSTACK = "The whale swam past a boat. Nobody saw the whale. " * 4
BODY = "Rain fell all week.\n\nAda built the bridge.\n\nIt cost nine crowns."
QUESTION = Question(0, "Who built the bridge?", ["Ada"], [(21, 24)])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("whole")
    save_tiny_checkpoint(root / "model", max_position_embeddings=2048)
    settings = {"path": str(root / "model"), "dtype": "float32", "type": "stream-llm", "n_local": 700}
    (root / "tiny.yaml").write_text(json.dumps({"model": settings}))
    (root / "haystack.txt").write_text(HAYSTACK)
    plot = {"question": "What is the plot of the story?", "references": ["A whale swam."]}
    write_rows(root / "squality.jsonl", [{"document": HAYSTACK, "questions": [plot]}])
    query = {"query": "Summarize the meeting", "answer": "They met."}
    turns = [{"speaker": "A", "content": "Hello."}]
    write_rows(root / "qmsum.jsonl", [{"meeting_transcripts": turns, "general_query_list": [query]}])
    write_rows(root / "clinc150.jsonl", [{"text": f"a loan of {n}", "domain": "banking"} for n in range(6)])
    answers = [{"text": "Ada", "answer_start": 21}]
    write_rows(root / "local.jsonl", [{"context": BODY, "question": QUESTION.text, "answers": answers}] * 3)
    write_rows(root / "requests.jsonl", [{"request": "List every whale."}])
    return root


def test_every_task_runs_and_a_second_run_only_reports(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(people, "SETS", {"local.jsonl": (0, 1000)})
    monkeypatch.setattr(people, "WITH_SHORT_ANSWERS", ["local.jsonl"])
    monkeypatch.setattr("benchmark.whole.run._SHORT_ANSWER_TOKENS", 2)
    options = f"--config_path {folder}/tiny.yaml --data_dir {folder} --haystack {folder}/haystack.txt --bm25"
    options += f" --output_dir_path {tmp_path} --list_tokens 100 --mention_tokens 400 --answer_tokens 2"
    options += f" --requests {folder}/requests.jsonl"

    def results(more=""):
        main(f"{options} {more}".split())
        rows = map(json.loads, (tmp_path / "whole.jsonl").read_text().splitlines())
        return [row for row in rows if row["kind"] == "case"]

    first = results()
    assert results() == first and "whole less this" in capsys.readouterr().out
    assert {row["method"] for row in first if row["task"] == "summaries"} == {"whole", "passages", "window"}
    assert len({row["task"] for row in first}) == 6
    ours = [score for row in first if row["method"] == "whole" for score in row["scores"].items()]
    assert {("exact", 1), ("whole_caught", 1), ("local_misrouted", 0), ("says_estimate", 1)} <= {*ours}
    assert ("exact", 0) not in ours
    with pytest.raises(InputError, match="records=300"):
        results("--records 5")


def test_a_list_is_scored_against_what_was_planted():
    case, _ = cases.planted_lists(TOKENIZER, HAYSTACK, [200], 50, seed=0)
    planted = [name for name in cases.NAMES if name in case.text]
    assert len(planted) == 4
    assert case.score(f"- {planted[0]}\n- {planted[1]}, a whale\n[2 more]") == {"listed": 0.5, "real": 2 / 3}


def test_support_is_scored_by_where_the_evidence_lay():
    intact, _, cut = people.with_and_without_evidence([Text(BODY, [QUESTION] * 3)], 0, None)
    assert "Ada" in intact.text and "bridge" not in cut.text and "crowns" in cut.text

    def answer(text, cited):
        citations = [Citation(text, cited and Passage(0, len(cited), cited, 1.0))]
        return Answer("", text, [], 1, is_supported=bool(cited), citations=citations)

    assert people.score_support(intact, answer("Ada.", "Ada built")) == {"right_flagged": 0, "right_cites_evidence": 1}
    assert people.score_support(intact, answer("Ada.", "It cost"))["right_cites_evidence"] == 0
    assert people.score_support(cut, answer("Bo.", None)) == {"cut_flagged": 1}


def test_pred_counts_paragraphs_by_plan_and_refuses_a_task_that_has_none(folder, tmp_path):
    (data := tmp_path / "longbench").mkdir()
    tasks = ["passage_count", "hotpotqa"]
    (data / "dataset2prompt.json").write_text(json.dumps(dict.fromkeys(tasks, "{context}")))
    (data / "dataset2maxlen.json").write_text(json.dumps(dict.fromkeys(tasks, 4)))
    context = "Paragraph 1: Rain.\n\nParagraph 2: Sun.\n\nParagraph 3: Rain."
    for task in tasks:
        write_rows(data / f"{task}.jsonl", [{"context": context, "input": "", "answers": ["2"]}])
    options = f"--config_path {folder}/tiny.yaml --data_dir {tmp_path} --output_dir_path {tmp_path}/out --plans"
    assert pred.main(f"{options} --datasets passage_count".split()) == 0
    assert json.loads((tmp_path / "out/passage_count.jsonl").read_text())["pred"].split()[3] == "2"
    with pytest.raises(InputError, match="none for hotpotqa"):
        pred.main(f"{options} --datasets hotpotqa".split())
