"""Whether a question needs a few passages or the whole text, and which plan then answers it.

This is paid on every question, so it goes by the wording (intent.py) and by the places of the question's words in the
text. The model sees only requests in a language that intent.py has no examples of.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice

import numpy as np

from infllm_plus.errors import InputError
from infllm_plus.text.messages import Message
from infllm_plus.text.sentences import sentences
from infllm_plus.whole.counting import counter_for
from infllm_plus.whole.intent import INTENTS, intent_probabilities, is_familiar
from infllm_plus.whole.mentions import words_to_count
from infllm_plus.whole.reader import Reader
from infllm_plus.whole.wording import is_about_the_conversation, request_in

SCOPES = ("auto", "passages", "whole")
PLANS = INTENTS[1:]
# How likely a plan must be. A wrong "whole" costs minutes, so where there is cause for doubt it must be likelier.
_LEAST, _LEAST_IN_DOUBT = 0.38, 0.8
_LEAST_BY_MODEL = 0.58  # A model that follows no examples is never this sure.
_WORD = re.compile(r"(?=([\u3040-\u30ff\u3400-\u9fff]{2}))|[^\W\u3040-\u30ff\u3400-\u9fff]{4,}")  # Or two characters.
_ENGLISH = re.compile(r"\b(?:the|what|which|who|how|does|is)\b", re.IGNORECASE)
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
    requests = [request_in(question) for question in questions]
    if scope == "whole":  # A question that asks for no plan is answered from a summary that has it as its focus.
        return [_judge(reader, request) or "summary" for request in requests]
    return [None if is_about_the_conversation(request) else _judge(reader, request) for request in requests]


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


def plan_by_wording(request: str, least: float = _LEAST) -> str | None:
    """The plan that `request` asks for, as "list" for "Name every ship".

    Context would drown a short request, so the first and the last sentence are also judged alone.
    """
    said = [request[slice(*span)] for span in sentences(request)]
    ends = [(own, max(least, _LEAST_IN_DOUBT)) for own in (said[-1], said[0])] if len(said) > 1 else []
    for text, needed in [(request, least), *ends]:
        if (chances := intent_probabilities(text)[1:]).max() >= needed:
            return PLANS[chances.argmax()]
    return None


def _judge(reader: Reader, request: str) -> str | None:
    if plan := plan_by_wording(request, _LEAST_IN_DOUBT):
        return plan
    plan = plan_by_wording(request)
    if plan == "count" and words_to_count(request):
        return plan  # The words of a name stand together in the text, so their places say nothing here.
    if (not plan and is_familiar(request)) or points_at_one_place(request, reader.text):
        return None
    if plan == "count" and _ENGLISH.search(request) and not counter_for(request):
        return None  # It only sounds like a count, as "Which plan costs more?" does.
    return plan or _plan_by_model(reader, request)


def _plan_by_model(reader: Reader, request: str) -> str | None:
    case = _CASE.format(request)
    if reader.count_tokens(_EXAMPLES + case) + 2 >= reader.window:
        return None
    [logprobs] = reader.choose(None, _EXAMPLES, [case], PLANS)
    if isinstance(logprobs, Exception):
        raise logprobs
    return PLANS[logprobs.argmax()] if np.exp(logprobs).sum() >= _LEAST_BY_MODEL else None
