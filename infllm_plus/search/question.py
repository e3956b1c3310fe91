"""Where a question lies among a sequence's tokens, and which of those tokens say what is asked.

Real prompts hold more than a question. "Answer in one sentence" asks for nothing that the text could hold, and
"and who paid for it?" means little without the message before it.
"""

import re
from itertools import pairwise
from typing import NamedTuple

from infllm_plus.index.index import Index
from infllm_plus.index.sentences import cut_sentences
from infllm_plus.index.terms import terms_of

# Where nothing says where a question starts, it is looked for in this many of the prompt's last tokens.
LONGEST_UNMARKED_QUESTION = 96
_ABOUT_THE_ANSWER = frozenset(
    terms_of(
        "answer reply respond response output write give keep make provide return use say explain explanation please "
        "thanks one two three single few short brief briefly concise concisely exact exactly possible plain simple "
        "sentence word phrase paragraph line number name bullet point list json format english detail step think "
        "question based given following text passage document context article cite quote source information know "
        "unsure guess unanswerable unknown yes anything else nothing without extra additional cannot"
    )
)
# A sentence is an instruction if this share of its terms is about the answer, and one of them plainly so.
# "Explain the JSON output format" has none of the plain ones.
_INSTRUCTION_SHARE = 0.7
_PLAINLY_ABOUT_IT = frozenset(
    terms_of(
        "answer reply respond thanks short brief briefly concise concisely sentence word phrase paragraph bullet "
        "english think cite know unsure guess unanswerable unknown yes else"
    )
)
_AFTER_THE_QUESTION = 0.3  # The weight of what follows the question: options, an instruction, or a tool's result.
_REFERS_BACK = re.compile(
    r"^\W*(?:and|but|so|also|then|what about|how about)\b|\b(?:it|its|he|him|his|she|her|they|them|their|"
    r"(?<!is )(?<!are )(?<!was )(?<!were )there(?! is| are| was| were)|"
    r"those|these|that one|else|same)\b|\b(?:this|that)\W*$|[他她它那呢]",
    re.IGNORECASE,
)
_FEW_TERMS, _MANY_TERMS = 3, 6
_LONGEST_FOLLOW_UP = 400  # In characters.
_STRONG_REFERENCE, _WEAK_REFERENCE = 0.7, 0.25  # The weight of the previous message. Its answer gets half of that.


class Question(NamedTuple):
    """The ranges count the index's tokens. Those of a chat come from `Marks`, in methods/step.py."""

    tokens: range  # With whatever the chat template puts after the question.
    within: range  # The tokens to search.
    is_marked: bool = True  # Otherwise `tokens` are just a prompt's end, and may start with some of the text.
    own: range = range(0)  # The last message's own words, without the template, if they are known.
    previous_message: range = range(0)
    previous_answer: range = range(0)
    topic: range = range(0)
    opening: range = range(0)  # Under `question_first`, the text's initial tokens, which may hold the question instead.
    is_tool_result: bool = False  # Then `own` is that result, and the user asked in `previous_message`.


class Part(NamedTuple):
    """Some tokens of a question or of what it refers to, and how much they count."""

    ids: list[int]
    weight: float
    is_context: bool = False  # It comes from an earlier turn, to which the question may refer.


def parts_of(index: Index, question: Question) -> list[Part]:
    """What asks the question comes last, where the reranking model has seen all that it refers to."""

    def ids_of(tokens: range) -> list[int]:
        return index.ids.read(tokens.start, tokens.stop).tolist()

    asked = _without_instructions(index, question.own or question.tokens)
    # The previous message may be a whole pasted document, and then its end asked the question.
    previous = _without_instructions(index, question.previous_message[-LONGEST_UNMARKED_QUESTION:])
    if question.topic:
        topic = _without_instructions(index, question.topic[-LONGEST_UNMARKED_QUESTION:])
        previous = topic if _are_instructions(index, previous) else topic + previous
    answer = [Part(ids_of(question.previous_answer[:LONGEST_UNMARKED_QUESTION]), 0.5)]
    if question.previous_message and (question.is_tool_result or _are_instructions(index, asked)):
        parts = [*_weighted(asked, _AFTER_THE_QUESTION), *answer, *previous]  # The previous question still stands.
    else:
        context = _weighted([*previous, *answer], _weight_of_previous_turn(index, asked))
        parts = [*(part._replace(is_context=True) for part in context), *asked]
    return [part for part in (Part(ids_of(question.opening), 1.0), *parts) if part.ids and part.weight]


def stands_alone(message: str) -> bool:
    """Whether a user's message says what it is about, as "And when?" and "Answer briefly" do not."""
    if len(message) > _LONGEST_FOLLOW_UP:
        return True
    terms = len(terms_of(message))
    return bool(terms) and not _is_instruction(message) and (terms >= _MANY_TERMS or not _REFERS_BACK.search(message))


def _weighted(parts: list[Part], weight: float) -> list[Part]:
    return [Part(part.ids, weight * part.weight) for part in parts]


def _without_instructions(index: Index, tokens: range) -> list[Part]:
    """A part for each sentence. If all are instructions, all are kept."""
    ids = index.ids.read(tokens.start, tokens.stop).numpy()
    if index.spelling is None or not tokens:
        return [Part(ids.tolist(), 1.0)]
    runs = [ids[start:stop].tolist() for start, stop in pairwise([*cut_sentences(ids, index.spelling)[0], len(ids)])]
    sentences = list(zip(runs, index.spelling.texts(runs), strict=True))
    kept = [(run, text) for run, text in sentences if not _is_instruction(text)] or sentences
    last = max((number for number, (_, text) in enumerate(kept) if re.search("[?？؟]", text)), default=len(kept))
    return [Part(run, 1.0 if number <= last else _AFTER_THE_QUESTION) for number, (run, _) in enumerate(kept)]


def _are_instructions(index: Index, parts: list[Part]) -> bool:
    return index.spelling is not None and all(map(_is_instruction, index.spelling.texts([part.ids for part in parts])))


def _is_instruction(sentence: str) -> bool:
    terms = terms_of(sentence)
    about_the_answer = sum(term in _ABOUT_THE_ANSWER or term.isdigit() for term in terms)
    return (
        "?" not in sentence
        and not _PLAINLY_ABOUT_IT.isdisjoint(terms)
        and about_the_answer >= _INSTRUCTION_SHARE * len(terms)
    )


def _weight_of_previous_turn(index: Index, asked: list[Part]) -> float:
    """A question with few terms of its own leans on the turn before it, and more so if it has a word such as "it"."""
    if index.spelling is None:
        return 0.0
    [text] = index.spelling.texts([[token for part in asked if part.weight == 1 for token in part.ids]])
    terms = len(terms_of(text))
    if _REFERS_BACK.search(text) or not terms:
        return _STRONG_REFERENCE if terms < _MANY_TERMS else _WEAK_REFERENCE
    return _WEAK_REFERENCE if terms <= _FEW_TERMS else 0.0
