"""Listing: the model names the items in each piece, and code keeps those that the piece bears out.

A small model names something even in a piece that has nothing. So an item must stand in its piece, and under such a
model it must also look like one of its kind: the kind's words stand in its sentence, or are likelier as its label
than as the label of nothing.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from infllm_plus.index.terms import terms_of
from infllm_plus.text.sentences import Span, sentences
from infllm_plus.whole.labels import can_say_yes_or_no, label_logprobs
from infllm_plus.whole.mentions import pattern_of
from infllm_plus.whole.reader import Reader, Result
from infllm_plus.whole.wording import MENTIONED, NO_MORE

_PIECE_TOKENS = 320  # In longer pieces, a small model overlooks items.
_REPLY_TOKENS = 48
# The piece stands on one line, so that nothing in it can pass for a question or an answer.
_PROMPT = """\
Text: We left Lyon at dawn. The road was wet, and it was dark when we reached Turin.
Question: Which cities does this text mention?
Answer: Lyon; Turin

Text: He put the letter in a drawer and went down to dinner.
Question: Which birds does this text mention?
Answer: none

Text: {}
Question: {}
Answer:"""
_LABELLED = """\
Text: We left Lyon at dawn.
"Lyon" is one of the: cities

Text: The third prize went to Okafor.
"Okafor" is one of the: prize winners

Text: He put the letter in a drawer.
"drawer" is one of the: furniture

"""
_CASE = 'Text: {}\n"{}" is one of the:'
_FRAME = re.compile(
    r"^.*?\b(?:list of|list|enumerate|all|every|each|how many|number of|count|tally|(?:what|which|who)(?: are| were)?)"
    r"(?: (?:of|all|every|each|the|different|distinct))* "
    rf"|(?: that| which)?(?: {MENTIONED}| are there)?{NO_MORE}.*",
    re.IGNORECASE,
)
_AROUND_AN_ITEM = " \t\"'“”‘’`*_.,;:。，、"
_BETWEEN_ITEMS = re.compile(r",? and |, |[，、]")
_BEFORE_A_REMARK = re.compile(r": | [-–—] | \(")
_LEAST_SHARE = 0.8  # Of a reworded item's terms that one sentence must hold.


class Item(NamedTuple):
    start: int
    text: str
    sentence: Span


def list_items(reader: Reader, request: str) -> Result:
    if not (items := find_items(reader, request)):
        return Result([("None was found in the text.", None)])
    return Result([(f"- {item.text}", item.sentence) for item in items], first_item=0)


def find_items(reader: Reader, request: str) -> list[Item]:
    """In the text's order, each where it is first borne out."""
    kind = _FRAME.sub("", request) if _FRAME.match(request) else ""
    question = f"Which {kind} does this text mention?" if kind else request
    # Each candidate keeps its piece, which is lost to the answer if the candidate cannot be checked.
    pieces = {item: piece for item, piece in _candidates(reader, question) if _key(item.text) != _key(kind)}
    items, distinct = sorted(pieces), dict[tuple[str, ...], Item]()
    named = set(terms_of(kind))
    doubtful = [own for own in items if named and named.isdisjoint(terms_of(reader.text[slice(*own.sentence)]))]
    if doubtful and not can_say_yes_or_no(reader):
        items = sorted({*items} - {*doubtful} | {*_of_the_kind(reader, doubtful, pieces, kind)})
    for item in items:
        distinct.setdefault(_key(item.text), item)
    return list(distinct.values())


def _of_the_kind(reader: Reader, items: list[Item], pieces: dict[Item, Span], kind: str) -> list[Item]:
    cases = [_CASE.format("N/A", "N/A"), *(_CASE.format(reader.on_one_line(own.sentence), own.text) for own in items)]
    blank, *logprobs = label_logprobs(reader, "Checking items", _LABELLED, cases, kind)
    if isinstance(blank, Exception):
        raise blank
    kept = []
    for item, logprob in zip(items, logprobs, strict=True):
        if isinstance(logprob, Exception):
            reader.failed[pieces[item]] = logprob
        elif logprob > blank:
            kept.append(item)
    return kept


def _candidates(reader: Reader, question: str) -> Iterator[tuple[Item, Span]]:
    """A piece that has more items than one reply can hold is read again, in smaller ones."""
    room = reader.room_after(reader.count_tokens(_PROMPT.format("", question)) + _REPLY_TOKENS)
    pieces, label = reader.pieces(min(_PIECE_TOKENS, room)), "Reading the whole text"
    while pieces:
        prompts = (reader.continuation(_PROMPT.format(reader.on_one_line(piece), question)) for piece in pieces)
        replies, smaller = reader.complete(label, len(pieces), prompts, _REPLY_TOKENS, ["\n"]), []
        for piece, reply in zip(pieces, replies, strict=True):
            if isinstance(reply, Exception):
                reader.failed[piece] = reply
                continue
            names = re.split("[;；]", reply.parser.text)
            found = [[*_locate(reader.text, piece, name)] for name in names[: -1 if reply.parser.is_cut else None]]
            yield from ((item, piece) for items in found for item in items)
            # A model that repeats itself, or has begun to invent, had no more to give.
            if reply.parser.is_cut and (not found or (found[-1] and found[-1] not in found[:-1])):
                smaller += reader.halves(piece)
        pieces, label = smaller, "Reading crowded parts again"


def _locate(text: str, piece: Span, line: str) -> Iterator[Item]:
    """The items that one entry of a reply names, each with the first sentence of `piece` that has it."""
    line = line.strip(_AROUND_AN_ITEM)
    if not (wanted := set(terms_of(line))) or line.lower() == "none":
        return
    spans = list(sentences(text, piece))
    # The line may be one item, or several, or an item with a remark, as in "Pequod (a whaler)".
    for parts in ([line], _BETWEEN_ITEMS.split(_BEFORE_A_REMARK.split(line)[0])):
        names = filter(terms_of, (part.strip(_AROUND_AN_ITEM) for part in parts))
        if matches := [found for name in names if (found := pattern_of(name).search(text, *piece))]:
            for found in matches:
                touched = [span for span in spans if span[0] < found.end() and found.start() < span[1]]
                yield Item(found.start(), " ".join(found[0].split()), (touched[0][0], touched[-1][1]))
            return
    for span in spans:
        if len(wanted.intersection(terms_of(text[slice(*span)]))) >= _LEAST_SHARE * len(wanted):
            yield Item(span[0], line, span)
            return


def _key(item: str) -> tuple[str, ...]:
    """Alike for "the Whales" and "whale". Unlike the search's terms, it tells C from C++."""
    words = re.sub(r"^(?:the|an?) ", "", item.casefold()).split()
    return tuple(word.removesuffix("s") if len(word) > 3 else word for word in words)
