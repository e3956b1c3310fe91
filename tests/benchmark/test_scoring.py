import json
import math
import random

import pytest

from benchmark.intervals import mean_interval, paired_interval
from benchmark.scoring.scorer import Scorer
from benchmark.suites.labels import checked_label
from benchmark.suites.tasks import GROUPS, TASKS
from infllm_plus.files.json_files import read_rows


def score(task, prediction, answers, scorer=None, **row):
    label = checked_label(TASKS[task], {"answers": answers, "length": 0, **row}, "test")
    return (scorer or Scorer()).score(TASKS[task], prediction, label)


@pytest.mark.parametrize(
    ("suite", "version", "key"),
    [
        ("longbench", "2024_09", "score"),
        ("infinitebench", "2024_09", "score"),
        ("infinitebench", "2024_06", "score_2024_06"),
    ],
)
def test_every_officially_scored_row(shared_data, suite, version, key):
    wrong, tasks = [], set()
    for place, row in read_rows(shared_data / "scoring" / f"{suite}.jsonl"):
        task = TASKS[row["task"]]
        scorer = Scorer(version, math_calc_skip_first=row["model"] == "gpt4")
        if abs(scorer.score(task, row["pred"], checked_label(task, row, place)) - row[key]) > 1e-6:
            wrong.append(place)
        tasks.add(task)
    assert tasks == set(GROUPS[suite])
    assert wrong == []


@pytest.mark.parametrize(
    ("task", "prediction", "answers", "expected"),
    [
        ("hotpotqa", "The Red, red fox!", ["a wolf", "red fox"], 0.8),
        ("triviaqa", "\n\nParis\nQuestion: London", ["Paris"], 1),
        ("gov_report", "", ["a report"], 0),
        ("gov_report", "x x x y", ["x z"], 0.5),
        ("passage_retrieval_en", "Paragraph 7 or 17 or 07", ["Paragraph 7"], 1 / 3),
        ("lcc", "\n```python\n# note\nabcd\nmore", ["abxy"], 0.5),
        ("passkey", "It is 0123, or 123", "123", 0),
        ("kv_retrieval", 'is "ab-12".', "ab-12", 1),
        ("longbook_qa_chn", "胡一刀。", ["胡斐"], 0.4),
        ("code_run", "2 + 2 gives `-4`.", [-4], 1),
        ("math_find", "82.0", [82], 0),
        ("math_find", "82.5 or 3", [82.5], 1),
        ("math_calc", "[1, 2, 9, 4]", [[1, 2, 3, 4]], 0.5),
        ("math_calc", "9" * 5000, [1], 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_scores_of_small_examples(task, prediction, answers, expected):
    assert score(task, prediction, answers) == pytest.approx(expected, abs=1e-6)


def test_class_score_skips_the_name_after_a_removed_one():
    assert score("trec", "big red city", ["big red city"], all_classes=["big", "red", "big red city"]) == 0.5
    assert score("trec", "big red city", ["big red city"], all_classes=["big", "big red city", "red"]) == 1


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("**The correct answer is (B)**", 1), ("The correct answer is B.", 1), ("B", 0), ("The correct answer is (A)", 0)],
)
def test_longbench_v2_needs_the_requested_sentence(reply, expected):
    assert score("longbench_v2", reply, "B", length="short", difficulty="easy") == expected


@pytest.mark.parametrize(
    ("task", "prediction", "answers"),
    [
        ("code_debug", "I pick B", ["parse", "B"]),
        ("longbook_choice_eng", "Certainly B", ["a kiss", "B"]),
        ("longdialogue_qa_eng", "Ray", ["NICOLET", "RAY"]),
    ],
)
def test_the_june_scorer_is_stricter(task, prediction, answers):
    assert (score(task, prediction, answers), score(task, prediction, answers, Scorer("2024_06"))) == (1, 0)


def test_any_prediction_scores_between_zero_and_one():
    rng = random.Random(0)
    pieces = [*"AB1.:\n `#*", "answer is", "Option", "段落", "\ud7ff", "٣", "{x}", "the "]
    answers = {"book_choice": ["x", "B"], "function_choice": ["x", "B"], "stated_letter": ["B"]}
    answers |= dict.fromkeys(["last_integer", "first_number", "number_prefix"], [1])
    for task in {task.metric: task for task in TASKS.values()}.values():
        label = {"answers": answers.get(task.metric, ["B 1"]), "all_classes": ["B", "B 1"]}
        for _ in range(40):
            prediction = "".join(rng.choices(pieces, k=rng.randrange(8)))
            assert 0 <= Scorer().score(task, prediction, label) <= 1, json.dumps(prediction)


def test_intervals_match_closed_forms():
    assert mean_interval([1.0] * 10).low == pytest.approx(0.025 ** (1 / 10))
    student = mean_interval([1, 2, 3, 4, 5], bounds=None)
    assert student.high - 3 == pytest.approx(2.7764 * math.sqrt(2.5 / 5), abs=1e-3)


def test_agreeing_or_lone_values_prove_nothing():
    assert not paired_interval([1.0] * 3, [0.0] * 3).excludes_zero
    assert not paired_interval([-1.0], [-9.0], bounds=None).excludes_zero
    assert paired_interval([0.5] * 20, [0.5] * 20).high > 0
    assert paired_interval([1.0] * 10, [0.0] * 10).excludes_zero


@pytest.mark.parametrize("n", [3, 8, 25])
def test_interval_covers_the_mean_of_skewed_scores(n):
    rng = random.Random(n)
    population = [0.0] * 16 + [0.1, 0.2, 0.3, 1.0]
    intervals = [mean_interval(rng.choices(population, k=n)) for _ in range(200)]
    assert sum(interval.low <= 0.08 <= interval.high for interval in intervals) >= 190
