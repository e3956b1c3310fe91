"""Whether a question needs a few passages or the whole text, and which plan then answers it.

This is paid on every question. So its wording decides where it can, then the places of its words in the text, and the
model sees only the rest: mostly other languages, and English that could be meant either way.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice

import numpy as np

from infllm_plus.errors import InputError
from infllm_plus.text.messages import Message
from infllm_plus.whole.reader import Reader
from infllm_plus.whole.wording import (
    asks_how_many,
    is_about_the_conversation,
    is_plainly_local,
    plan_by_wording,
    points_at_the_text,
    request_in,
)

SCOPES = ("auto", "passages", "whole")
PLANS = ("summary", "list", "count")
# A wrong "whole" costs minutes, so the model must be this sure. One that follows no examples never is.
_LEAST_PROBABILITY = 0.58
_LEAST_IF_POINTED = 0.3  # For a request that says "this book", or the like.
_WORD = re.compile(r"(?=([\u3040-\u30ff\u3400-\u9fff]{2}))|[^\W\u3040-\u30ff\u3400-\u9fff]{4,}")  # Or two characters.
_STEM = 6  # The letters of a word that are looked for, since its ending may differ in the text.
_RARE_COUNT, _RARE_EVERY = 8, 5000  # A rare word occurs at most 8 times, or once in 5,000 characters.
_CLOSE, _WORDS_TOGETHER = 150, 2  # Two words within 150 characters.
_EXAMPLES = """\
Does a request about a book need one fact, a summary of all of it, a list of everything, or a count?

Wer hat die Brücke gebaut?
Needs: fact

De quoi parle ce livre ?
Needs: summary

这座城市有多少人口？
Needs: fact

Dime todos los lugares que aparecen
Needs: list

What method did this study use?
Needs: fact

Quante recensioni sono negative?
Needs: count

boil it down for me
Needs: summary

¿Cuántos años duró la guerra?
Needs: fact

"""
_CASE = "{}\nNeeds:"


def check_scope(scope: object) -> None:
    if scope not in SCOPES:
        raise InputError(f'scope is {scope!r:.60}, which is unknown. Choose "auto", "passages" or "whole".')


def route(reader: Reader, questions: Sequence[str], scope: str = "auto") -> list[str | None]:
    """For each question one of `PLANS`, or None if passages are to answer it."""
    check_scope(scope)
    if scope == "passages":
        return [None] * len(questions)
    requests, is_forced = [request_in(question) for question in questions], scope == "whole"
    plans: list[str | None] = []
    unclear = {}
    for number, request in enumerate(requests):
        is_aside = not is_forced and is_about_the_conversation(request)
        plans.append(None if is_aside else plan_by_wording(request))
        if is_aside or plans[-1] or is_plainly_local(request):
            continue
        if points_at_the_text(request) or not points_at_one_place(request, reader.text):
            unclear[number] = request
    for (number, request), chances in zip(
        unclear.items(), plan_probabilities(reader, [*unclear.values()]), strict=True
    ):
        if chances.sum() >= (_LEAST_IF_POINTED if points_at_the_text(request) else _LEAST_PROBABILITY):
            plans[number] = "count" if asks_how_many(request) else PLANS[chances[:2].argmax()]
    if not is_forced:
        return plans
    # Any other question is answered from a summary that has it as its focus.
    return [plan or ("count" if asks_how_many(own) else "summary") for plan, own in zip(plans, requests, strict=True)]


def route_turn(reader: Reader | None, message: Message, scope: str) -> str | None:
    """As `route`, for a chat's last message. A chat without a document has no `reader`.

    A plan calls no tools, so a chat that has some takes one only when it is told to.
    """
    check_scope(scope)
    if reader is None or message["role"] != "user":
        if scope == "whole":
            raise InputError('scope "whole" needs a document, and a user\'s question about it. Leave it out.')
        return None
    return (
        None if scope == "auto" and reader.form.options.get("tools") else route(reader, [message["content"]], scope)[0]
    )


def points_at_one_place(request: str, text: str) -> bool:
    """Whether several of the request's words are rare in `text`, and stand close together there.

    That holds for most questions about one fact, in any language. "Sum it all up" names nothing in particular.
    """
    most, places = max(_RARE_COUNT, len(text) // _RARE_EVERY), []
    for word in _WORD.finditer(request):
        stem = word[1] or word[0][:_STEM]
        found = [own.start() for own in islice(re.finditer(re.escape(stem), text), most + 1)]
        places += [(place, word.start()) for place in found] if len(found) <= most else []
    places.sort()
    for first, (start, _) in enumerate(places):
        near = {word for _, word in places[first : bisect_left(places, (start + _CLOSE, 0))]}
        # Overlapping pairs of characters are one word.
        if sum(word - 1 not in near or (word - 2 in near and word + 1 not in near) for word in near) >= _WORDS_TOGETHER:
            return True
    return False


def plan_probabilities(reader: Reader, requests: Sequence[str]) -> np.ndarray:
    """[requests, plans]. A request that does not fit the window beside the examples gets zeros."""
    chances, cases = np.zeros((len(requests), len(PLANS))), [_CASE.format(request) for request in requests]
    fitting = [n for n, case in enumerate(cases) if reader.count_tokens(_EXAMPLES + case) + 2 < reader.window]
    for number, found in zip(fitting, reader.choose(None, _EXAMPLES, [cases[n] for n in fitting], PLANS), strict=True):
        if isinstance(found, Exception):
            raise found
        chances[number] = np.exp(found)
    return chances
