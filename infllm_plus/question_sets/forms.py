"""From records in the form of SQuAD, HotpotQA, MuSiQue or QMSum to paragraphs and questions.

Each form is taken as its authors publish it, and as the Hub stores it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from infllm_plus.errors import InputError
from infllm_plus.files import check_text
from infllm_plus.files.json_files import Row, field


class Evidence(NamedTuple):
    """The characters from `start` to `end` of a paragraph."""

    paragraph: str
    start: int
    end: int


class Labelled(NamedTuple):
    question: str
    answers: list[str]
    evidence: list[Evidence]


@dataclass(frozen=True)
class Entry:
    """What must stay in one text: an article with its questions, or a question of several hops with its paragraphs."""

    place: str
    paragraphs: list[str]
    questions: list[Labelled]
    stands_alone: bool = False  # Its questions do not say which entry they are about, so it gets a text of its own.


def read_entries(records: Iterable[tuple[str, Row]], wanted: slice = slice(None)) -> list[Entry]:
    """Only the `wanted` entries are checked, so that a slice can avoid a faulty record of a published set."""
    groups: dict[object, list[tuple[str, Row]]] = {}
    for number, (place, record) in enumerate(records):
        record = _without_nulls(record)
        # The Hub's SQuAD has a record for each question. Those that share a title are one article.
        key = str(record.get("title", record["context"])) if _is_squad_question(record) else number
        groups.setdefault(key, []).append((place, record))
    if not (wanted.start or 0) < (wanted.stop or len(groups)) <= len(groups):
        raise InputError(f"The set has {len(groups)} entries. Check --data, and give --entries within that number.")
    return [_entry(group) for group in list(groups.values())[wanted]]


def _entry(records: list[tuple[str, Row]]) -> Entry:
    place, record = records[0]
    if _is_squad_question(record):
        contexts = [_text(own, where, "context") for where, own in records]
        questions = [labelled for where, own in records for labelled in _squad_question(where, own, own["context"])]
        return Entry(place, list(dict.fromkeys(contexts)), questions)
    if "supporting_facts" in record:
        return _hotpotqa(place, record)
    if "meeting_transcripts" in record:
        return _qmsum(place, record)
    if "paragraphs" in record:
        return (_musique if "question" in record else _squad_article)(place, record)
    raise InputError(
        f"{place} has the fields {', '.join(record) or '(none)'}, which fit none of SQuAD, HotpotQA, MuSiQue and "
        "QMSum. docs/benchmarks.md lists the fields of each."
    )


def _is_squad_question(record: Row) -> bool:
    return "context" in record and "answers" in record and "supporting_facts" not in record


def _squad_article(place: str, record: Row) -> Entry:
    entry = Entry(place, [], [])
    for where, paragraph in _objects(record, place, "paragraphs"):
        entry.paragraphs.append(context := _text(paragraph, where, "context"))
        for question_place, question in _objects(paragraph, where, "qas"):
            entry.questions.extend(_squad_question(question_place, question, context))
    return entry


def _squad_question(place: str, record: Row, context: str) -> Iterator[Labelled]:
    """The evidence is the first answer. A question with no answer, as SQuAD 2.0 has them, has no evidence to find."""
    question, answers = _text(record, place, "question"), list(_objects(record, place, "answers"))
    if not answers:
        return
    texts = [_text(answer, where, "text").strip() for where, answer in answers]
    where, first = answers[0]
    stated = field(first, where, ["answer_start"], int)
    starts = [match.start() for match in re.finditer(f"(?={re.escape(texts[0])})", context)]
    if not starts:
        raise InputError(f"{where}: {texts[0]!r:.60} is not in the context. Fix the answer, or remove the question.")
    start = min(starts, key=lambda start: abs(start - stated))  # Published offsets are often a little off.
    yield Labelled(question.strip(), texts, [Evidence(context, start, start + len(texts[0]))])


def _hotpotqa(place: str, record: Row) -> Entry:
    """The evidence is the supporting sentences."""
    entry, sentences = Entry(place, [], []), {}
    for where, title, parts in _pairs(record, place, "context", "sentences", list):
        if not all(isinstance(part, str) for part in parts):
            raise InputError(f"{where}: every sentence must be a string. Fix or remove the record.")
        paragraph, end = f"{title}\n{''.join(parts)}", len(title) + 1
        check_text(paragraph, where)
        entry.paragraphs.append(paragraph)
        for number, part in enumerate(parts):
            end += len(part)
            sentences[title, number] = Evidence(paragraph, end - len(part.lstrip()), end)
    evidence = []
    for where, title, number in _pairs(record, place, "supporting_facts", "sent_id", int):
        if (title, number) not in sentences:
            raise InputError(f"{where}: the context has no sentence {number} of {title!r}. Fix or remove the record.")
        evidence.append(sentences[title, number])
    entry.questions.append(_with_hops(place, record, evidence))
    return entry


def _musique(place: str, record: Row) -> Entry:
    """The evidence is the supporting paragraphs, without their titles."""
    entry, evidence = Entry(place, [], []), []
    for where, item in _objects(record, place, "paragraphs"):
        title = _text(item, where, "title")
        entry.paragraphs.append(paragraph := f"{title}\n{_text(item, where, 'paragraph_text')}")
        if field(item, where, ["is_supporting"], bool):
            evidence.append(Evidence(paragraph, len(title) + 1, len(paragraph)))
    if record.get("answerable", True):
        entry.questions.append(_with_hops(place, record, evidence))
    return entry


def _qmsum(place: str, record: Row) -> Entry:
    """A meeting has one line for each turn. The evidence of a specific query is every turn in its spans."""
    lines = [
        f"{field(turn, where, ['speaker'])}: {field(turn, where, ['content'])}"
        for where, turn in _objects(record, place, "meeting_transcripts")
    ]
    check_text(meeting := "\n".join(lines), f"{place}: `meeting_transcripts`")
    starts = list(accumulate((len(line) + 1 for line in lines), initial=0))
    turns, questions = [Evidence(meeting, start, end - 1) for start, end in pairwise(starts)], []
    for where, query in _objects(record, place, "specific_query_list"):
        evidence = [turns[n] for span in _items(query, where, "relevant_text_span") for n in _turns(*span, len(turns))]
        if not evidence:
            raise InputError(f"{where}: `relevant_text_span` is empty. Label the evidence, or remove the query.")
        asked, answer = _text(query, where, "query").strip(), _text(query, where, "answer")
        questions.append(Labelled(asked, [answer], list(dict.fromkeys(evidence))))
    return Entry(place, [meeting], questions, stands_alone=True)


def _turns(place: str, span: Any, count: int) -> range:
    """QMSum writes a span as its first and its last turn, in quotes: `["459", "530"]`."""
    ends = [int(end) for end in span if str(end).isdecimal()] if isinstance(span, list) else []
    if len(ends) != 2 or not ends[0] <= ends[1] < count:
        raise InputError(f"{place} must be [first, last] of the {count} turns, not {span!r:.40}. Fix or remove it.")
    return range(ends[0], ends[1] + 1)


def _with_hops(place: str, record: Row, evidence: list[Evidence]) -> Labelled:
    evidence = [piece for piece in dict.fromkeys(evidence) if piece.start < piece.end]
    if not evidence:
        raise InputError(f"{place}: nothing is marked as supporting the answer. Label the evidence, or remove it.")
    aliases = field(record, place, ["answer_aliases"], list) if "answer_aliases" in record else []
    if not all(isinstance(alias, str) for alias in aliases):
        raise InputError(f"{place}: every one of `answer_aliases` must be a string. Fix or remove the record.")
    return Labelled(_text(record, place, "question").strip(), [_text(record, place, "answer"), *aliases], evidence)


def _text(record: Row, place: str, name: str) -> str:
    check_text(text := field(record, place, [name]), f"{place}: `{name}`")
    return text


def _items(record: Row, place: str, name: str) -> Iterator[tuple[str, Any]]:
    """The items of a list, each with its place. The Hub stores a list of objects as one object of lists."""
    items = field(record, place, [name], list | dict)
    if isinstance(items, dict):
        columns = [field(items, f"{place}, {name}", [key], list) for key in items]
        if len(set(map(len, columns))) > 1:
            raise InputError(f"{place}: the lists in `{name}` differ in length. Fix or remove the record.")
        items = [dict(zip(items, values, strict=True)) for values in zip(*columns, strict=True)]
    return ((f"{place}, item {number} of {name}", item) for number, item in enumerate(items, 1))


def _objects(record: Row, place: str, name: str) -> Iterator[tuple[str, Row]]:
    for where, item in _items(record, place, name):
        if not isinstance(item, dict):
            raise InputError(f"{where} must be an object, not {item!r:.40}. Fix or remove it.")
        yield where, _without_nulls(item)


def _pairs(record: Row, place: str, name: str, second: str, kind: type) -> Iterator[tuple[str, str, Any]]:
    """HotpotQA's `[title, value]`, which the Hub stores under the names `title` and `second`."""
    for where, item in _items(record, place, name):
        if isinstance(item, list) and len(item) == 2:
            item = {"title": item[0], second: item[1]}
        if not isinstance(item, dict):
            raise InputError(f"{where} must be [title, {second}], not {item!r:.40}. Fix or remove it.")
        yield where, field(item, where, ["title"]), field(item, where, [second], kind)


def _without_nulls(record: Row) -> Row:
    """`datasets` gives every record every field, with None where the file had none."""
    return {name: value for name, value in record.items() if value is not None}
