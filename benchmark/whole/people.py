"""People's questions about one place in a text: the router must leave them alone, and their answers are checked."""

import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.questions.measures import answer_scores, support_scores
from benchmark.whole.cases import Scores, find_file
from infllm_plus.document import Answer
from infllm_plus.question_sets.forms import read_entries
from infllm_plus.question_sets.records import load_records
from infllm_plus.question_sets.texts import SEPARATOR, Question, Text, join_entries
from infllm_plus.text.tokens import encode_text

# Each set's file, the entries at its start that were used for tuning, and the most tokens in one of its texts.
SETS = {
    "xquad.en.json": (16, 60_000),
    "fairytaleqa.json": (24, 25_000),
    "covidqa.json": (46, 60_000),
    "xquad.zh.json": (16, 200_000),
    "hotpotqa.json": (50, 60_000),
    "musique.json": (50, 60_000),
    "qmsum.jsonl": (11, 60_000),
}
WITH_SHORT_ANSWERS = ("xquad.en.json", "fairytaleqa.json", "covidqa.json")


class Asked(NamedTuple):
    """A question about `text`. If it `is_cut`, that has lost the paragraphs of the evidence."""

    question: Question
    text: str
    is_cut: bool


def texts_of(folder: Path, name: str, tokenizer: Any) -> list[Text]:
    tuned, most_tokens = SETS[name]
    entries = read_entries(load_records(str(find_file(folder, name)), None, None), slice(tuned, None))
    return join_entries(entries, partial(_count_tokens, tokenizer), most_tokens)


def with_and_without_evidence(texts: list[Text], seed: int, limit: int | None, cut_every: int = 3) -> Iterator[Asked]:
    """A sample of the questions, some without their evidence. A higher `limit` only adds to the sample."""
    pool = [(text, question) for text in texts for question in text.questions]
    random.Random(seed).shuffle(pool)
    for number, (text, question) in enumerate(pool[:limit]):
        body, is_cut = text.body, (number + 1) % cut_every == 0
        for paragraph in text.gold_passage(question).split(SEPARATOR) if is_cut else ():
            body = body.replace(paragraph, "")
        yield Asked(question, body, is_cut)


def score_support(asked: Asked, answer: Answer) -> Scores:
    """An answer that is right without its evidence found it elsewhere in the text or knew it, and is left out."""
    if not asked.is_cut:
        return support_scores(answer, asked.question, asked.text)
    is_right = answer_scores(answer.text, asked.question.answers)["holds_answer"]
    return {} if is_right else {"cut_flagged": float(answer.is_supported is False)}


def _count_tokens(tokenizer: Any, text: str) -> int:
    return len(encode_text(tokenizer, text))
