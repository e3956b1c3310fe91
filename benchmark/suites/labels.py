"""What the scorer needs of a row, under any of the names that the official programs give it."""

import re
from typing import Any

from benchmark.suites.tasks import Task
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import Row, field

LETTERS = ("A", "B", "C", "D")


def checked_label(task: Task, row: Row, place: str) -> Row:
    """`answers` as a list, with `all_classes`, `length` and, for LongBench v2, `difficulty`."""
    answer = field(row, place, ["answers", "ground_truth", "label", "answer"], object)
    answers = answer if isinstance(answer, list) else [answer]
    if task.name == "math_calc" and answers and isinstance(answers[0], list):
        answers = answers[0]
    if expected := _unmet_form(task, answers):
        raise InputError(f"{place}: the answer must be {expected}, not {answer!r:.60}. Fix or remove the row.")

    label = {"answers": answers, "all_classes": None, "length": row.get("length")}
    if task.metric == "class":
        label["all_classes"] = [str(name) for name in field(row, place, ["all_classes"], list)]
    if task.suite == "longbench_e":
        label["length"] = field(row, place, ["length"], int)
    if task.suite == "longbench_v2":
        label |= {name: field(row, place, [name]) for name in ("length", "difficulty")}
    return label


def _unmet_form(task: Task, answers: list[Any]) -> str | None:
    if not answers:
        return "a list of at least one value"
    if task.metric in ("last_integer", "first_number", "number_prefix"):
        return None if all(type(answer) in (int, float) for answer in answers) else "numbers, without quotes"
    if not all(isinstance(answer, str) for answer in answers):
        return "text"
    if task.metric.endswith("_choice") and not (len(answers) == 2 and answers[1] in LETTERS):
        return "[the option's text, its letter]"
    if task.metric == "stated_letter" and answers[0] not in LETTERS:
        return "a letter from A to D"
    if task.metric == "number_share" and not all(re.search(r"\d", answer) for answer in answers):
        return "text with a number in it"
    return None
