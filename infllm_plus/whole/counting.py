"""Counting and comparing. Small models cannot count, so code does. This file chooses what is counted."""

import re
from collections.abc import Callable
from functools import partial

from infllm_plus.whole.labels import can_say_yes_or_no
from infllm_plus.whole.listing import NONE_FOUND, find_items
from infllm_plus.whole.mentions import (
    ASKS_FOR_UNITS,
    USED,
    commonest_words,
    count_mentions,
    count_units,
    is_about_mentions,
    quoted_in,
    words_to_count,
)
from infllm_plus.whole.reader import Reader, Result
from infllm_plus.whole.records import ASKS_FOR_RECORDS, ESTIMATE, count_by_request, count_records
from infllm_plus.whole.wording import NO_MORE, THE_TEXT

_ASKS_FOR_COMMONEST_WORDS = re.compile(
    rf"\b(?:most (?:common|frequent|used)\w*(?: used)?|commonest) words?\b|\bwords? {USED} (?:the )?most\b",
    re.IGNORECASE,
)
_ASKS_FOR_EACH = re.compile(
    rf"\b(?:(?:which|what) (?P<kind>[\w -]+?)|who) {USED} (?:the )?(?:most|least)(?: often| frequently)?{NO_MORE}"
    rf"(?!.* or )|\b(?<!\bin )(?<!\bon )(?<!\bby )(?:each|every) (?P<each>[\w -]+?)(?: {USED}|,|{NO_MORE})",
    re.IGNORECASE,
)
_IS_NARROWED = re.compile(
    r"\b(?:in|per|on|before|after|within) (?:\w+ ){0,2}(?:chapter|section|part|page|act|scene|half|volume)s?\b"
    rf"|\b(?:does|do|did) (?!{THE_TEXT} |the author )[\w. ]+ (?:say|use|mention|write)\b",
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
    if is_about_mentions(request) or not can_say_yes_or_no(reader):
        return Result(declined=_NOT_UNDERSTOOD)
    return count_by_request(reader, request)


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
        return partial(_count_words, request=request, words=words)
    if asked := ASKS_FOR_RECORDS.search(request):
        return partial(count_records, request=request, asked=asked)
    if (words := quoted_in(request)) and not re.search(r"\bhow many \w", request, re.IGNORECASE):
        return partial(_count_words, request=request, words=words)
    is_of_items = re.search(r"\b(?:how many|number of|(?:count|tally) (?:the|all|every)) ", request, re.IGNORECASE)
    return partial(_count_items, request=request) if is_of_items and not is_about_mentions(request) else None


def _count_words(reader: Reader, request: str, words: list[str]) -> Result:
    """Each line says what was counted. Where that may not be what was meant, a note says so."""
    result = count_mentions(reader, words)
    if _IS_NARROWED.search(request):
        result.lines.append(("That is in all of the text: a count cannot be narrowed to a part or a speaker.", None))
    if not quoted_in(request) and any(first is None for _, first in result.lines[: len(set(words))]):
        result.lines.append(("If other words were meant, put them in quotation marks.", None))
    return result


def _count_items(reader: Reader, request: str) -> Result:
    items = find_items(reader, request)
    opening = f"About {len(items):,} were found." if items else NONE_FOUND
    lines = [(f"{opening} {ESTIMATE.format('picked them out piece by piece')}", None)]
    return Result([*lines, *((f"- {item.text}", item.sentence) for item in items)], first_item=1)


def _count_each(reader: Reader, kind: str) -> Result:
    """The model lists those of a kind, and code counts the mentions of each."""
    if not (items := find_items(reader, f"List all {kind}.")):
        return Result([(NONE_FOUND, None)])
    return Result(count_mentions(reader, [item.text for item in items]).lines, first_item=0)
