"""Counting and comparing. Small models cannot count, so code does: mentions, or records that the model has labelled."""

import re
from collections.abc import Callable
from functools import partial

from infllm_plus.text.sentences import Span, sentences
from infllm_plus.whole.labels import can_say_yes_or_no, label_logprobs, say_yes_or_no, typical_logprob
from infllm_plus.whole.listing import find_items
from infllm_plus.whole.mentions import (
    ASKS_FOR_UNITS,
    USED,
    commonest_words,
    count_mentions,
    count_units,
    is_about_mentions,
    pattern_of,
    quoted_in,
    units,
    words_to_count,
)
from infllm_plus.whole.reader import Reader, Result
from infllm_plus.whole.wording import NO_MORE, RECORD_WORD, THE_TEXT

_TOPICS = """\
Text: who won the match last night
Topic: sports

Text: my tooth has ached since monday
Topic: health

Text: play something by miles davis
Topic: music

Text: when is the essay due
Topic: school

"""
_SORTS = """\
Text: Dreadful film, I left early.
Label: negative

Text: please call back at once, it cannot wait
Label: urgent

Text: A lovely stay, we will be back!
Label: positive

"""
_BELOW_TYPICAL, _ABOVE_BLANK = 0.75, 0.5  # In log-probability. See `_likely_ones`.
_QUESTION = 'Does this text count towards "{}"?'
_RECORD_TOKENS = 256  # A longer record is labelled in parts, and counts if any part does.
_LINES_OF_A_RECORD = 20  # Blocks between blank lines that are longer than this, on average, hold a record a line.
_ESTIMATE = "This is an estimate: the model {}, and can be wrong."

_RECORDS = rf"(?P<noun>{RECORD_WORD}|these|them)(?: in {THE_TEXT})?"
_ASKS_FOR_RECORDS = re.compile(
    r"\b(?:how many|(?:share|fraction|percentage|proportion|number|cnt) of|count|tally(?: up)?|(?:are|is) there more) "
    rf"(?:(?:of|the|all|these) )*(?P<before>(?:[\w.-]+ ){{0,3}}?){_RECORDS}\b(?: (?:are there|that|which))?"
    rf"(?P<after>.*?){NO_MORE}",
    re.IGNORECASE,
)
_VERB = re.compile(r"(?:mention|contain|concern|ask|talk|deal|complain|relate|belong|have|include|say|discuss|use)\b")
_ABOUT = re.compile(r"(?:\w+ )?about |(?:concern|mention|discuss|deal with|relate to|related to|on) ")
_HAS_THE_WORD = re.compile(
    r"(?:contain(?:ing)?|(?:mention|have|include|use|with)(?= the word| [\"'“‘])) (?:the word )?(.+)"
)


_ASKS_FOR_COMMONEST_WORDS = re.compile(
    rf"\b(?:most (?:common|frequent|used)\w*(?: used)?|commonest) words?\b|\bwords? {USED} (?:the )?most\b",
    re.IGNORECASE,
)
_ASKS_FOR_EACH = re.compile(
    rf"\b(?:(?:which|what) (?P<kind>[\w -]+?)|who) {USED} (?:the )?(?:most|least)(?: often| frequently)?{NO_MORE}"
    rf"(?!.* or )|\b(?:each|every) (?P<each>[\w -]+?)(?: {USED}|,|{NO_MORE})",
    re.IGNORECASE,
)
_NOT_UNDERSTOOD = (
    'It is unclear what to count. To count a word, put it in quotation marks: How many times does "whale" appear? '
    "To count records, name them in English: How many lines are about prices? "
    'For a number that the text itself states, ask with scope "passages".'
)


def count(reader: Reader, request: str) -> Result:
    if counter := counter_for(request):
        return counter(reader)
    # Only a model that answers yes or no can follow a request that code could not take apart.
    if is_about_mentions(request) or not can_say_yes_or_no(reader):
        return Result(declined=_NOT_UNDERSTOOD)
    return _label(reader, "records", _records(reader, "")[1], [request], is_foreign=True)


def counter_for(request: str) -> Callable[[Reader], Result] | None:
    """The way to count what `request` asks for, if code can tell what that is."""
    if asked := ASKS_FOR_UNITS.search(request):
        return partial(count_units, found=asked)
    if _ASKS_FOR_COMMONEST_WORDS.search(request):
        return commonest_words
    asked = _ASKS_FOR_EACH.search(request)
    if asked and not quoted_in(request) and (not asked["each"] or is_about_mentions(request)):
        return partial(_count_each, kind=asked["kind"] or asked["each"] or "people")
    if words := words_to_count(request):
        return partial(count_mentions, wanted=words)
    if asked := _ASKS_FOR_RECORDS.search(request):
        return partial(_count_records, request=request, asked=asked)
    if words := quoted_in(request):
        return partial(count_mentions, wanted=words)
    is_of_items = re.search(r"\b(?:how many|number of|(?:count|tally) (?:the|all|every)) ", request, re.IGNORECASE)
    return partial(_count_items, request=request) if is_of_items and not is_about_mentions(request) else None


def _count_items(reader: Reader, request: str) -> Result:
    items = find_items(reader, request)
    opening = f"About {len(items):,} were found." if items else "None was found in the text."
    lines = [(f"{opening} {_ESTIMATE.format('picked them out piece by piece')}", None)]
    return Result([*lines, *((f"- {item.text}", item.sentence) for item in items)], first_item=1)


def _count_each(reader: Reader, kind: str) -> Result:
    """The model lists those of a kind, and code counts the mentions of each."""
    if not (items := find_items(reader, f"List all {kind}.")):
        return Result([("None was found in the text.", None)])
    return Result(count_mentions(reader, [item.text for item in items]).lines, first_item=0)


def _count_records(reader: Reader, request: str, asked: re.Match[str]) -> Result:
    noun = "records" if asked["noun"].lower() in ("these", "them") else asked["noun"].lower()
    (unit, records), condition = _records(reader, noun), (asked["after"].strip() or asked["before"].strip())
    if not condition:
        assumed = "" if noun.startswith(unit) else f", if each {unit} is one"
        return Result([(f"The text has {len(records):,} {noun}{assumed}.", None)])
    if literal := _HAS_THE_WORD.fullmatch(condition):
        pattern = pattern_of(word := (quoted_in(literal[1]) or [literal[1]])[0])
        if quoted_in(condition) or "the word" in condition or " " not in word:
            hits = [span for span in records if pattern.search(reader.text, *span)]
            return Result([(f'{len(hits):,} of the {len(records):,} {noun} contain "{word}".', next(iter(hits), None))])
    if asked["before"] and asked["after"].strip():  # As in "How many negative reviews are about the price?"
        condition = f"{asked['before']}and {condition.removeprefix('are ')}"
    kinds = [condition]
    if re.search(r"\b(?:more|vs|versus)\b", request[: asked.start("noun")], re.IGNORECASE):
        first, *others = re.split(r" (?:or|than|vs\.?|versus) ", condition)
        kinds = [first, *("about " * first.startswith("about ") + own.removeprefix("about ") for own in others)]
    return _label(reader, noun, records, [kind.removeprefix("are ") for kind in kinds])


def _records(reader: Reader, noun: str) -> tuple[str, list[Span]]:
    """The unit that `noun` counts, and each one: files, pages or sentences if it says so, else paragraphs or lines."""
    if noun.startswith("sentence"):
        return "sentence", [span for body in reader.bodies() for span in sentences(reader.text, body)]
    if noun.startswith("page") and any(source.page for source in reader.content.sources):
        return "page", reader.bodies()
    if noun.startswith("file") and reader.content.sources:
        return "file", reader.files()
    lines, paragraphs = list(units(reader, "line")), list(units(reader, "paragraph"))
    has_blocks = len(paragraphs) > 2 and len(lines) <= _LINES_OF_A_RECORD * len(paragraphs)
    is_by_paragraph = noun.startswith("paragraph") or (has_blocks and not noun.startswith(("line", "row")))
    return ("paragraph", paragraphs) if is_by_paragraph else ("line", lines)


def _label(reader: Reader, noun: str, records: list[Span], kinds: list[str], is_foreign: bool = False) -> Result:
    """`kinds` are as "about banking" or "ask for a refund". If `is_foreign`, the one kind is the whole request."""
    size = min(_RECORD_TOKENS, reader.room_after(reader.count_tokens(_TOPICS + max(kinds, key=len) + _QUESTION)))
    # On one line, a record cannot pass for an example. Records that are alike are labelled once.
    parts = [(record, reader.on_one_line(part)) for record in records for part in reader.pieces(size, record)]
    texts, label = list(dict.fromkeys(text for _, text in parts)), f"Reading the {noun}"
    can_be_asked, counted = can_say_yes_or_no(reader), []
    for kind in kinds:
        said, asked = (kind, f"Does it {kind}?") if _VERB.match(kind) else (f"are {kind}", f"Is it {kind}?")
        said, asked = ("match", _QUESTION.format(kind)) if is_foreign else (said, asked)
        cases = [(text, asked) for text in texts]
        found = say_yes_or_no(reader, label, cases) if can_be_asked else _likely_ones(reader, label, texts, kind)
        labels = dict(zip(texts, found, strict=True))
        reader.failed |= {record: own for record, text in parts if isinstance(own := labels[text], Exception)}
        hits = sorted({record for record, text in parts if labels[text] is True})
        share = f"{len(hits):,} of the {len(records):,} {noun} ({len(hits) / max(1, len(records)):.0%})"
        counted.append((len(hits), f"About {share} {said}.", next(iter(hits), None)))
    lines = [(line, first) for _, line, first in sorted(counted, key=lambda entry: -entry[0])]
    return Result([*lines, (_ESTIMATE.format("labelled each one"), None)])


def _likely_ones(reader: Reader, label: str, texts: list[str], kind: str) -> list[bool | Exception]:
    """For a model that cannot say yes or no. A text counts if `kind` is about as likely its label as is typical."""
    about = _ABOUT.match(kind)
    examples, heading, words = (_TOPICS, "Topic", kind[about.end() :]) if about else (_SORTS, "Label", kind)
    cases = [f"Text: {own}\n{heading}:" for own in ["N/A", *texts]]
    blank, *found = label_logprobs(reader, label, examples, cases, words)
    if isinstance(blank, Exception):
        raise blank
    least = max(blank + _ABOVE_BLANK, typical_logprob([blank, *found]) - _BELOW_TYPICAL)
    return [own if isinstance(own, Exception) else bool(own > least) for own in found]
