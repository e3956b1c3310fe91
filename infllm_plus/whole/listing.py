"""Listing: the model names candidates in each piece, and code keeps those that stand there and are of the kind.

A small model names something even in a piece that has nothing, and overlooks what is there. So candidates are taken
generously, and `kinds.py` then checks each in its own sentence.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from infllm_plus.generation import Reply
from infllm_plus.index.terms import terms_of
from infllm_plus.text.sentences import Span, sentences
from infllm_plus.whole.intent import INTENTS, intent_probabilities
from infllm_plus.whole.kinds import Mention, are_of_the_kind, terms_of_kind
from infllm_plus.whole.mentions import pattern_of
from infllm_plus.whole.reader import Reader, Result
from infllm_plus.whole.wording import MENTIONED, NO_MORE

NONE_FOUND = "None was found in the text."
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
_FRAME = re.compile(
    r"^.*?\b(?:list of|list|enumerate|extract|identify|find|^name|(?:show|give|tell) me(?! a)"
    r"|all|every|each|how many|number of|count|tally|(?:what|which|who)(?: are| were)?)"
    r"(?: (?:of|all|every|each|the|different|distinct|which|what|how many|(?:names|number) of))* "
    rf"|(?: that| which)?(?: {MENTIONED}| are there)?{NO_MORE}.*",
    re.IGNORECASE,
)
_AROUND_AN_ITEM = " \t\"'“”‘’`*_.,;:。，、"
_BETWEEN_ITEMS = re.compile(r",? and |, |[，、]")
_BEFORE_A_REMARK = re.compile(r": | [-–—] | \(")
_WORD_OR_NAME = re.compile(r"(?<=[a-z,] )[A-Z]\w+(?: [A-Z]\w+)+|[^\W_]+(?:-[^\W_]+)*")
_RUNNERS_UP, _MOST_NEAR, _LEAST_NEAR = 64, 2, 0.01  # Tokens that are looked at, words that are taken, a probability.
_MOST_TRIES = 2
_CONTEXT = 80  # Characters on each side.
_LEAST_SHARE = 0.8  # Of a reworded item's terms that one sentence must hold.


class Item(NamedTuple):
    start: int
    text: str
    sentence: Span


def list_items(reader: Reader, request: str) -> Result:
    if not (items := find_items(reader, request)):
        return Result([(NONE_FOUND, None)])
    return Result([(f"- {item.text}", item.sentence) for item in items], first_item=0)


def find_items(reader: Reader, request: str) -> list[Item]:
    """In the text's order, each where it is first borne out."""
    kind = _kind_in(request)
    # Each candidate keeps its piece, which is lost to the answer if the candidate cannot be checked.
    pieces = {item: piece for item, piece in _candidates(reader, request, kind) if _key(item.text) != _key(kind)}
    items, distinct = sorted(pieces), dict[tuple[str, ...], Item]()
    for item in _checked(reader, items, pieces, kind) if kind else items:
        distinct.setdefault(_key(item.text), item)
    return list(distinct.values())


def _kind_in(request: str) -> str:
    """ "ships", from "I like it. List all the ships mentioned." It is empty where the wording is unknown."""
    said = [request[slice(*span)] for span in sentences(request)] or [request]
    asking = max(said, key=lambda own: intent_probabilities(own)[INTENTS.index("list") :].sum())
    return _FRAME.sub("", asking) if _FRAME.match(asking) else ""


def _checked(reader: Reader, items: list[Item], pieces: dict[Item, Span], kind: str) -> Iterator[Item]:
    """A name that keeps coming up is checked in its first few sentences, and wherever the kind is named beside it."""
    named, tries, mentions = terms_of_kind(kind), Counter[tuple[str, ...]](), {}
    for item in items:
        names_kind = not named.isdisjoint(terms_of(reader.text[slice(*item.sentence)]))
        tries[_key(item.text)] += not names_kind
        if names_kind or tries[_key(item.text)] <= _MOST_TRIES:
            mentions[item] = Mention(item.text, _context(reader.text, item), names_kind)
    for item, verdict in zip(mentions, are_of_the_kind(reader, [*mentions.values()], kind), strict=True):
        if isinstance(verdict, Exception):
            reader.failed[pieces[item]] = verdict
        elif verdict:
            yield item


def _context(text: str, item: Item) -> str:
    """Its sentence on one line, and of a long one only the words around it."""
    (first, last), start = item.sentence, item.start
    low, high = max(first, start - _CONTEXT), min(last, start + len(item.text) + _CONTEXT)
    words = text[low:high].split()
    return " ".join(words[low > first : len(words) - (high < last)] if len(words) > 4 else words)


def _candidates(reader: Reader, request: str, kind: str) -> Iterator[tuple[Item, Span]]:
    """A piece that has more items than one reply can hold is read again, in smaller ones."""
    question = f"Which {kind} does this text mention?" if kind else request
    room = reader.room_after(reader.count_tokens(_PROMPT.format("", question)) + _REPLY_TOKENS)
    pieces, label = reader.pieces(min(_PIECE_TOKENS, room)), "Reading the whole text"
    pieces, first_token = list(dict.fromkeys(_with_telling_sentences(reader, pieces, kind))), cache(reader.first_token)
    while pieces:
        prompts = (reader.continuation(_PROMPT.format(reader.on_one_line(piece), question)) for piece in pieces)
        replies, smaller = reader.complete(label, len(pieces), prompts, _REPLY_TOKENS, ["\n"], _RUNNERS_UP), []
        for piece, reply in zip(pieces, replies, strict=True):
            if isinstance(reply, Exception):
                start, end = next(reversed(reader.failed), (0, 0))
                if not start <= piece[0] < piece[1] <= end:  # A sentence of a piece that has failed adds nothing.
                    reader.failed[piece] = reply
                continue
            names = re.split("[;；]", reply.parser.text)
            found = [[*_locate(reader.text, piece, name)] for name in names[: -1 if reply.parser.is_cut else None]]
            yield from ((item, piece) for items in found for item in items)
            # Without a kind nothing can be checked, so only what the model did name is taken.
            for word in _nearly_named(reader.text[slice(*piece)], reply, first_token) if kind else ():
                if not any(word.casefold() in item.text.casefold() for items in found for item in items):
                    yield from ((item, piece) for item in _locate(reader.text, piece, word))
            # A model that repeats itself, or has begun to invent, had no more to give.
            if reply.parser.is_cut and (not found or (found[-1] and found[-1] not in found[:-1])):
                smaller += reader.halves(piece)
        pieces, label = smaller, "Reading crowded parts again"


def _with_telling_sentences(reader: Reader, pieces: list[Span], kind: str) -> Iterator[Span]:
    """Each piece, and then each of its sentences that names the kind. Alone, such a one seldom loses its item."""
    named = terms_of_kind(kind)
    for piece in pieces:
        yield piece
        yield from (own for own in sentences(reader.text, piece) if named & {*terms_of(reader.text[slice(*own)])})


def _nearly_named(piece: str, reply: Reply, first_token: Callable[[str], int]) -> list[str]:
    """The piece's words with which the reply was likeliest to begin.

    Asked for birds, a small model writes "sparrow" for a piece with a heron. But of the piece's own words, "heron"
    then comes first nine times in ten.
    """
    chances, scores = {token: math.exp(logprob) for own in reply.logprobs[:1] for token, logprob in own.top}, {}
    for word in filter(terms_of, dict.fromkeys(_WORD_OR_NAME.findall(piece))):
        scores[word] = sum(chances.get(token, 0) for token in {*map(first_token, (word, word.lower(), word.title()))})
    return [word for word in sorted(scores, key=lambda word: -scores[word])[:_MOST_NEAR] if scores[word] > _LEAST_NEAR]


def _locate(text: str, piece: Span, line: str) -> Iterator[Item]:
    """The items that one entry of a reply names, each with the first sentence of `piece` that has it."""
    line = line.strip(_AROUND_AN_ITEM)
    spans = list(sentences(text, piece))
    if not (wanted := set(terms_of(line))):  # A stop word, unless it has a capital inside a sentence, as "Will" may.
        inside = re.compile(rf"(?<=[a-z,]\s){line}\b") if re.fullmatch("[A-Z][a-z]+", line) else None
        yield from (Item(own.start(), line, span) for span in spans if inside and (own := inside.search(text, *span)))
    if not wanted or line.lower() == "none":
        return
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
    """Alike for "the whales" and "Whale". Unlike the search's terms, it tells C from C++, and William from Williams."""
    words = re.sub(r"(?i)^(?:the|an?) ", "", item).split()
    return tuple(_singular(word) if word.islower() and len(word) > 3 else word.casefold() for word in words)


def _singular(word: str) -> str:
    return re.sub(r"ies?$", "y", re.sub(r"(?:(?<=ss|ch|sh|to|go)e|(?<=x)e|(?<!s))s$", "", word))
