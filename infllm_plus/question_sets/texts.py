"""Joining a set's entries into long texts, with the place of each question's evidence."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from infllm_plus.errors import InputError
from infllm_plus.question_sets.forms import Entry

SEPARATOR = "\n\n"
Span = tuple[int, int]


@dataclass(frozen=True)
class Question:
    """`index` is its number among all questions of the chosen entries. `evidence` is in characters of its text."""

    index: int
    text: str
    answers: list[str]
    evidence: list[Span]


@dataclass(frozen=True)
class Text:
    body: str
    questions: list[Question]

    def gold_passage(self, question: Question) -> str:
        """The paragraphs that hold the evidence. In a whole paper, they reach to the nearest blank lines."""
        spans = set()
        for start, end in question.evidence:
            before, after = self.body.rfind(SEPARATOR, 0, start), self.body.find(SEPARATOR, end)
            spans.add((before + len(SEPARATOR) if before >= 0 else 0, after if after >= 0 else len(self.body)))
        return SEPARATOR.join(self.body[start:end] for start, end in sorted(spans))


def join_entries(
    entries: Sequence[Entry], count_tokens: Callable[[str], int], max_tokens: int, option: str = "--max_tokens"
) -> list[Text]:
    """As few texts of at most `max_tokens` as can be, in the set's order and as equal in length as can be."""
    sizes = [sum(count_tokens(SEPARATOR + paragraph) for paragraph in entry.paragraphs) for entry in entries]
    for entry, size in zip(entries, sizes, strict=True):
        if size > max_tokens:
            raise InputError(f"{entry.place} alone has {size:,} tokens, and is never cut. Raise {option}.")
    sizes = [max_tokens if entry.stands_alone else size for entry, size in zip(entries, sizes, strict=True)]
    # Filling each text to the limit would leave a short last one, in which every method finds everything.
    fewest, limits = len(_group(sizes, max_tokens)), range(max(sizes), max_tokens + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: len(_group(sizes, limit)) <= fewest)]
    texts: list[Text] = []
    for group in _group(sizes, limit):
        texts.append(_join([entries[number] for number in group], sum(len(text.questions) for text in texts)))
    return texts


def _group(sizes: Sequence[int], limit: int) -> list[list[int]]:
    groups: list[list[int]] = [[]]
    room = limit
    for number, size in enumerate(sizes):
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(number)
        room -= size
    return groups


def _join(entries: Sequence[Entry], first_index: int) -> Text:
    """A paragraph that several entries share stands in the text once."""
    starts, length = {}, 0
    for paragraph in dict.fromkeys(paragraph for entry in entries for paragraph in entry.paragraphs):
        starts[paragraph] = length
        length += len(paragraph) + len(SEPARATOR)
    questions = [
        Question(index, question, answers, [(starts[own] + start, starts[own] + end) for own, start, end in evidence])
        for index, (question, answers, evidence) in enumerate((q for e in entries for q in e.questions), first_index)
    ]
    return Text(SEPARATOR.join(starts), questions)
