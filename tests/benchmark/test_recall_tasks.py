"""The facts, the questions and the bookkeeping of the recall benchmark. No model runs here."""

import json
import random
import re

import pytest

from benchmark.recall.__main__ import main
from benchmark.recall.journal import Journal
from benchmark.recall.plots import depth_grid
from benchmark.recall.tables import recall_table
from benchmark.recall.tasks import MAX_QUESTIONS_PER_TEXT, TASKS, Question
from infllm_plus.errors import InputError
from infllm_plus.question_sets.facts import MAX_FACTS, default_haystack, generate_facts, plant

FUNCTION_WORDS = {"the", "person", "who", "is", "a", "an", "of", "on", "in", "to", "and", "at", "from", "has"}


def words(text):
    return set(re.findall(r"\w+", text.lower()))


def reply(method, length, index, score, selected=None, depth=0.5):
    fields = {"method": method, "length": length, "index": index, "score": score, "selected": selected}
    return {"kind": "reply", "task": "needle", "depth": depth, **fields}


def test_facts_are_distinct_and_seeded():
    facts = generate_facts(MAX_FACTS, seed=1)
    assert len({fact.question for fact in facts}) == len({fact.answer for fact in facts}) == MAX_FACTS >= 48
    assert facts[:5] == generate_facts(5, seed=1) != generate_facts(5, seed=2)
    assert all(fact.statement == f"{fact.answer_prefix} {fact.answer}." for fact in facts)
    with pytest.raises(InputError, match=str(MAX_FACTS)):
        generate_facts(MAX_FACTS + 1)


@pytest.mark.parametrize("unit", ["Mr. Smith left. ", "他走了。", "x = f(y)\n", "word ", "z"])
def test_planting_keeps_the_haystack_and_honours_depths(unit):
    haystack, rng = unit * 3000, random.Random(0)
    statements, depths = [f"<{n}>" for n in range(20)], [0, 1, *(rng.random() for _ in range(18))]
    planted = plant(haystack, statements, depths=depths)
    assert [planted.text[start:end] for start, end in planted.spans] == statements
    assert re.sub(r"<\d+>|\s", "", planted.text) == re.sub(r"\s", "", haystack)
    assert [start / len(planted.text) for start, _ in planted.spans] == pytest.approx(depths, abs=0.02)
    assert "Mr. <" not in planted.text


def test_planting_refuses_bad_depths():
    for depths in ([1.5], [float("nan")], [0.1, 0.2]):
        with pytest.raises(InputError, match="from 0 to 1"):
            plant("Text.", ["Fact."], depths=depths)


def test_the_default_haystack_is_long():
    assert len(default_haystack().split()) > 20_000


@pytest.mark.parametrize("task", TASKS)
def test_each_question_is_answered_by_its_own_statements_alone(task):
    questions = TASKS[task](MAX_QUESTIONS_PER_TEXT, random.Random(0))
    assert len({question.text for question in questions}) == MAX_QUESTIONS_PER_TEXT
    for question in questions:
        others = " ".join(s for other in questions if other is not question for s in other.statements)
        assert question.score(" ".join(question.statements)) == 1
        assert question.score(f"{others} {question.text} {question.answer_prefix}") == 0


def test_a_paraphrase_shares_only_function_words_with_its_fact():
    for question in TASKS["paraphrase"](MAX_QUESTIONS_PER_TEXT, random.Random(0)):
        assert words(question.statements[0]) & words(f"{question.text} {question.answer_prefix}") <= FUNCTION_WORDS


def test_a_score_is_the_share_of_answers_found_as_whole_words():
    question = Question((), "", "", ("12345", "Ada"))
    assert [question.score(text) for text in ("12345, ADA.", "123456 and ada", "Adam", "是12345人")] == [1, 0.5, 0, 0.5]


def test_the_table_counts_and_compares_with_the_ceiling():
    ceiling = [reply("ceiling", None, n, float(n < 8)) for n in range(10)]
    ours = [reply("ours", 4096, n, float(n < 6), selected=None if n == 0 else float(n < 8)) for n in range(10)]
    row = [cell.strip() for cell in recall_table(ours + ceiling).splitlines()[-1].split("|")[1:-1]]
    assert row[:6] == ["needle", "4096", "ours", "6/10", "60.0 (26 to 88)", "75%"]
    assert row[6].startswith("-20.0") and row[7] == "7/9"


def test_the_heat_map_bins_by_depth_and_length():
    replies = [reply("m", 8, 0, 1, depth=0.0), reply("m", 8, 1, 0, depth=0.1), reply("m", 16, 0, 0.5, depth=0.99)]
    points, counts = depth_grid(replies, [8, 16])
    assert (points[0, 0], counts[0, 0], points[4, 1], counts[4, 1], counts.sum()) == (1, 2, 0.5, 1, 3)


def test_the_journal_drops_a_torn_line_and_refuses_other_settings(tmp_path):
    journal = Journal(tmp_path)
    journal.begin({"seed": 0}, {"m": {"layers": (1, 2)}})
    journal.add(**reply("m", 8, 0, 1))
    whole = journal.path.read_bytes().replace(b"\n", b"\r\n\r\n")
    journal.path.write_bytes(b"\xef\xbb\xbf" + whole + b'{"kind": "rep')
    journal = Journal(tmp_path)
    journal.check({"seed": 0}, {"m": {"layers": (1, 2)}, "new": {"layers": None}})
    journal.begin({"seed": 0}, {})
    journal.add(**reply("m", 8, 1, 0))
    assert [record["index"] for record in Journal(tmp_path).results("reply")] == [0, 1]
    with pytest.raises(InputError, match="seed=0, and this run has 1"):
        journal.check({"seed": 1}, {})
    with pytest.raises(InputError, match="layers=.* for m"):
        journal.check({"seed": 0}, {"m": {"layers": (1,)}})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no results"),
        ("\n[1]\n", "line 2"),
        ('{"kind": "reply"}\n', "line 1"),
        (json.dumps({"kind": "run", "format_version": 2}) + "\n", "format version 2"),
    ],
)
def test_a_report_of_nothing_or_of_a_damaged_file_is_an_error(tmp_path, content, message):
    (tmp_path / "recall.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        main(["--report_only", "--output_dir_path", str(tmp_path)])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--tasks=second_turn --via=ask", "--via generate"),
        ("--tasks=nedle", "many_keys"),
        ("--lengths=-4", "32k"),
        ("--questions_per_text=49", "at most 48"),
    ],
)
def test_bad_options_name_the_remedy(capsys, argument, message):
    with pytest.raises(SystemExit, match="2"):
        main(argument.split())
    assert message in capsys.readouterr().err.splitlines()[-1]
