"""People's questions about one place in a text: the router must leave them alone, and their answers are checked."""

import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.questions.measures import answer_scores
from benchmark.whole.cases import Scores, find_file
from infllm_plus.document import Answer
from infllm_plus.question_sets.forms import read_entries
from infllm_plus.question_sets.records import load_records
from infllm_plus.question_sets.texts import SEPARATOR, Question, Text, join_entries
from infllm_plus.text.tokens import encode_text

# Each set's file, the entries at its start that were used for tuning, and the most tokens in one of its texts.
SETS = {
    "xquad.en.json": (16, 60_000),
    "fairytaleqa.json": (16, 25_000),
    "covidqa.json": (30, 60_000),
    "xquad.zh.json": (16, 200_000),
    "hotpotqa.json": (33, 60_000),
    "musique.json": (33, 60_000),
    "qmsum.jsonl": (11, 60_000),
}
WITH_SHORT_ANSWERS = ("xquad.en.json", "fairytaleqa.json", "covidqa.json")


class Asked(NamedTuple):
    """A question about `text`. If it `is_cut`, that is `original` without the paragraphs of the evidence."""

    question: Question
    original: str
    text: str
    is_cut: bool


def texts_of(folder: Path, name: str, tokenizer: Any) -> list[Text]:
    tuned, most_tokens = SETS[name]
    entries = read_entries(load_records(str(find_file(folder, name)), None, None), slice(tuned, None))
    return join_entries(entries, partial(_count_tokens, tokenizer), most_tokens)


def with_and_without_evidence(texts: list[Text], seed: int, limit: int | None) -> Iterator[Asked]:
    """A sample of the questions, each third without its evidence. A higher `limit` only adds to the sample."""
    pool = [(text, question) for text in texts for question in text.questions]
    random.Random(seed).shuffle(pool)
    for number, (text, question) in enumerate(pool[:limit]):
        body, is_cut = text.body, number % 3 == 2
        for paragraph in text.gold_passage(question).split(SEPARATOR) if is_cut else ():
            body = body.replace(paragraph, "")
        yield Asked(question, text.body, body, is_cut)


def score_support(asked: Asked, answer: Answer) -> Scores:
    """An answer that is right without its evidence found it elsewhere in the text or knew it, and is left out."""
    is_right, flagged = (
        answer_scores(answer.text, asked.question.answers)["holds_answer"],
        float(not answer.is_supported),
    )
    if asked.is_cut:
        return {} if is_right else {"cut_flagged": flagged}
    if not is_right:
        return {"wrong_flagged": flagged}
    cited = [citation.passage.text for citation in answer.citations if citation.passage]
    # A quotation overlaps the evidence if it occurs within its own length of that.
    overlaps = any(
        own in asked.original[max(0, start - len(own) + 1) : end + len(own) - 1]
        for own in cited
        for start, end in asked.question.evidence
    )
    return {"right_flagged": flagged, "right_cites_evidence": float(overlaps)}


def _count_tokens(tokenizer: Any, text: str) -> int:
    return len(encode_text(tokenizer, text))
