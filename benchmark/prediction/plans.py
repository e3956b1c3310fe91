"""Answer a row of a summarising or counting task with the plans for a whole text. This is no official protocol."""

import re
from collections.abc import Iterable
from typing import Any

from benchmark.suites.examples import Example
from benchmark.suites.recipes import Recipe
from benchmark.suites.tasks import Task
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import Row

# What each task's official prompt asks for, without its frame around the text.
REQUESTS = {
    "gov_report": "Write a one-page summary of the report.",
    "multi_news": "Write a one-page summary of all the news.",
    "qmsum": "{input}",
    "vcsum": "写一段总结，总结会议的内容。",
    "longbook_sum_eng": "Summarize the book.",
    "passage_count": "How many unique paragraphs are there after removing duplicates?",
}


def check_has_plans(tasks: Iterable[Task]) -> None:
    if others := [task.name for task in tasks if task.base_name not in REQUESTS]:
        raise InputError(f"--plans has none for {', '.join(others)}. Choose --datasets from: {', '.join(REQUESTS)}.")


def answer_by_plan(model: Any, tokenizer: Any, task: Task, recipe: Recipe, example: Example) -> Row:
    from benchmark.whole.texts import unread_document  # It imports torch, which bad input need not wait for.

    document = unread_document(model, tokenizer, example.fields["context"])
    request = REQUESTS[task.base_name].format(input=example.fields.get("input", ""))
    answer = document.ask(request, recipe.max_new_tokens, scope="whole", progress=False)
    # The scorer takes "1,024" for two numbers.
    text = re.sub(r"(?<=\d),(?=\d)", "", answer.text) if task.base_name == "passage_count" else answer.text
    return {"pred": text, "prompt_tokens": document.tokens, "truncated_tokens": 0, "coverage": answer.coverage}
