"""A task's rows, checked and brought into one form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.suites.labels import LETTERS, checked_label
from benchmark.suites.tasks import Task
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import Row, digest, field, read_rows


@dataclass(frozen=True)
class Example:
    """`fields` fill the prompt template; `label` goes into the prediction row, for the scorer."""

    index: int
    fields: dict[str, str]
    label: Row


def read_examples(task: Task, path: Path) -> Iterator[Example]:
    """One at a time, since a file can take a gigabyte."""
    convert = {"longbench_v2": _longbench_v2, "infinitebench": _infinitebench}.get(task.suite, _longbench)
    for index, (place, row) in enumerate(read_rows(path)):
        fields, label = convert(task, row, place)
        identity = {"id": row.get("_id", row.get("id", index))}
        yield Example(index, fields, identity | checked_label(task, label, place))


def survey(task: Task, path: Path) -> tuple[int, str]:
    """Check every row. Return their number and a hash of all that a run takes from them."""
    digests = [digest([example.fields, example.label]) for example in read_examples(task, path)]
    if not digests:
        raise InputError(f"{path} holds no rows. Delete it and download it again.")
    return len(digests), digest(digests)


def _longbench(task: Task, row: Row, place: str) -> tuple[dict[str, str], Row]:
    return {name: field(row, place, [name]) for name in ("context", "input")}, row


def _longbench_v2(task: Task, row: Row, place: str) -> tuple[dict[str, str], Row]:
    sources = {"DOC": "context", "Q": "question"} | {f"C_{letter}": f"choice_{letter}" for letter in LETTERS}
    return {name: field(row, place, [source]).strip() for name, source in sources.items()}, row


def _infinitebench(task: Task, row: Row, place: str) -> tuple[dict[str, str], Row]:
    context, question = field(row, place, ["context", "content"]), field(row, place, ["input"])
    fields = {"context": context, "input": question, "question": question}
    answer = field(row, place, ["answer"], object)
    answers = answer if isinstance(answer, list) else [answer]
    if task.name == "code_run":
        call = _find(r"(func_\d+)\(-?\d+\)", question, place)
        fields |= {"func_call": call[0], "func": call[1]}
    elif task.name == "math_find":
        wanted = _find(r"(The .+) of", question, place)[1]
        fields["prefix"] = f"What is {wanted.lower()} in the following list?"
    elif task.name == "kv_retrieval" and (key := re.search(r'"[^"]+"', question)):
        fields["key"] = key[0]
    elif task.metric.endswith("_choice"):
        options = field(row, place, ["options"], list)
        answers = _with_letter(answers, options, place)
        fields |= {f"OPTION_{letter}": str(option) for letter, option in zip(LETTERS, options, strict=True)}
    return fields, {"answers": answers, "length": len(context.split())}


def _with_letter(answers: list[Any], options: list[Any], place: str) -> list[Any]:
    if len(options) != len(LETTERS) or not answers or answers[0] not in options:
        raise InputError(f"{place}: the row needs four `options`, one of them its answer. Fix or remove it.")
    return answers if len(answers) == 2 else [answers[0], LETTERS[options.index(answers[0])]]


def _find(pattern: str, question: str, place: str) -> re.Match[str]:
    found = re.search(pattern, question)
    if not found:
        raise InputError(f"{place}: `input` has no part like {pattern}, which the prompt needs. Fix or remove the row.")
    return found
