"""What an answer costs: with drafts and without, under a schema, and by `ask_many`. In CPU time, so use one thread.

`python -m benchmark.answering --data questions.json --config smollm2-reread`
"""

import argparse
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmark.command import run_command
from infllm_plus import Document, load_model
from infllm_plus.cli.options import add_model_options, config_from, positive_integer
from infllm_plus.generation import Loop
from infllm_plus.question_sets.forms import read_entries
from infllm_plus.question_sets.records import load_records
from infllm_plus.question_sets.texts import join_entries
from infllm_plus.text.tokens import encode_text

QUESTIONS = 8
# A string of any characters makes llguidance look at every token of the vocabulary.
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string", "minLength": 300}}, "required": ["answer"]}


def timed(work: Callable[[], Any], drafts: bool = True) -> tuple[float, Any]:
    with patch.object(Loop, "draft_room", Loop.draft_room if drafts else lambda loop: 0):
        began = time.process_time()
        result = work()
        return time.process_time() - began, result


def many(document: Document, questions: Sequence[str], tokens: int) -> str:
    """Every answer has `tokens` tokens. The time until the first of them, for search and prompt, is never shared."""

    def one_by_one(drafts: bool) -> tuple[float, float, list[str]]:
        asked = [_piece_times(document, own, tokens, drafts, min_new_tokens=tokens) for own in questions]
        return sum(t[-1] for t, _ in asked), sum(t[-1] - t[0] for t, _ in asked), [text for _, text in asked]

    batched, answers = timed(lambda: document.ask_many(questions, tokens, min_new_tokens=tokens))
    lines = [f"ask_many: {batched:.1f} s"]
    for drafts in (True, False):
        seconds, decoding, texts = one_by_one(drafts)
        same = sum(answer.text == text for answer, text in zip(answers, texts, strict=True))
        lines.append(
            f"One by one, with{'' if drafts else 'out'} drafts: {seconds:.1f} s, {seconds / batched:.2f} times as "
            f"long. Decoding took {decoding:.1f} s. {same} answers equal."
        )
    return "\n".join(lines)


def schema(document: Document, questions: Sequence[str], tokens: int) -> str:
    """The median time from one piece of text to the next, with no drafts."""
    gaps: tuple[list[float], list[float]] = ([], [])
    ways: list[dict[str, Any]] = [{"min_new_tokens": tokens}, {"schema": SCHEMA}]
    for question in questions[:2]:
        for own, options in zip(gaps, ways, strict=True):
            times, _ = _piece_times(document, question, tokens, False, **options)
            own += [later - earlier for earlier, later in zip(times, times[1:-1], strict=False)]
    free, held = (1000 * median(own) for own in gaps)
    return f"A token: {free:.1f} ms, and {held:.1f} ms under a schema: {held / free - 1:+.1%}."


def _piece_times(document: Document, question: str, tokens: int, drafts: bool, **options: Any) -> tuple[list, str]:
    """The seconds until each piece of the answer, and then until its end."""
    times, began = list[float](), time.process_time()
    options["stream"] = lambda _: times.append(time.process_time() - began)
    seconds, answer = timed(lambda: document.ask(question, tokens, **options), drafts)
    return [*times, seconds], answer.text


def main(argv: Sequence[str] | None = None) -> None:
    measures = {own.__name__: own for own in (many, schema)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a question set, as for benchmark.questions")
    parser.add_argument("--measure", nargs="+", choices=measures, default=[*measures])
    parser.add_argument("--max_new_tokens", type=positive_integer, default=64)
    add_model_options(parser)
    arguments = parser.parse_args(argv)
    entries = read_entries(load_records(arguments.data, None, None), slice(1))
    model, tokenizer = load_model(config_from(arguments))
    (text,) = join_entries(entries, lambda own: len(encode_text(tokenizer, own)), 1 << 20)
    document = Document.read(model, tokenizer, text.body)
    questions = [own.text for own in text.questions[:: max(1, len(text.questions) // QUESTIONS)][:QUESTIONS]]
    document.ask(questions[0], 1)  # The first question may find the retrieval heads.
    print(f"{len(questions)} questions about {document.tokens:,} tokens")
    for name in arguments.measure:
        print(measures[name](document, questions, arguments.max_new_tokens), flush=True)


if __name__ == "__main__":
    run_command(main)
