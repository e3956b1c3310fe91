"""How much of the evidence was found, and how good an answer is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from benchmark.bm25 import CHINESE, Span
from benchmark.scoring.overlap import character_f1, english_words, without_punctuation, word_f1
from infllm_plus.question_sets.texts import Question

if TYPE_CHECKING:  # It imports torch, which a report should not wait for.
    from infllm_plus.document import Answer

# A piece of evidence counts as found from this share of its characters on, since a block's edge often clips a word.
FOUND_SHARE = 0.75


@dataclass(frozen=True)
class Retrieval:
    """What a method found for one question. Spans are in characters; `selected` has them for each budget."""

    selected: dict[int, list[Span]]
    first_passage: Span


def evidence_recall(evidence: Sequence[Span], selected: Sequence[Span]) -> float:
    """The share of the pieces of `evidence` that were found."""

    def is_found(start: int, end: int) -> bool:
        covered = {at for low, high in selected for at in range(max(low, start), min(high, end))}
        return len(covered) >= FOUND_SHARE * (end - start)

    return fmean(is_found(*piece) for piece in evidence)


def answer_scores(reply: str, answers: Sequence[str]) -> dict[str, float]:
    """SQuAD's F1, and whether the reply holds an answer, which does not punish a model that talks in sentences."""
    f1s, holds = zip(*(_score(reply, answer) for answer in answers), strict=True)
    return {"f1": max(f1s), "holds_answer": float(any(holds))}


def support_scores(answer: "Answer", question: Question, text: str) -> dict[str, float]:
    """For a `question` whose evidence is in `text`: whether the answer is flagged, and what a right one cites."""
    flagged = float(answer.is_supported is False)
    if not answer_scores(answer.text, question.answers)["holds_answer"]:
        return {"wrong_flagged": flagged}
    cited = [citation.passage.text for citation in answer.citations if citation.passage]
    # A quotation overlaps the evidence if it occurs within its own length of that.
    overlaps = any(
        own in text[max(0, start - len(own) + 1) : end + len(own) - 1]
        for own in cited
        for start, end in question.evidence
    )
    return {"right_flagged": flagged, "right_cites_evidence": float(overlaps)}


def _score(reply: str, answer: str) -> tuple[float, bool]:
    if re.search(f"[{CHINESE}]", answer + reply):  # Chinese has no spaces to find words by.
        wanted = without_punctuation(answer)
        return character_f1(reply, answer), bool(wanted) and wanted in without_punctuation(reply)
    said, wanted = (" ".join(english_words(text)) for text in (reply, answer))
    return word_f1(reply, answer), bool(wanted) and f" {wanted} " in f" {said} "
