"""Parts of English requests, from which the plans build the patterns that find what is to be listed or counted."""

import re

from infllm_plus.text.sentences import NOT_SHORTENED

_LONGEST_REQUEST = 400  # In characters. Of a longer message, only the two ends can be the request.

# A word for the text itself, and that word as in "this report" or "the whole meeting".
TEXT_WORD = (
    r"(?:text|doc|document|book|novel|story|tale|report|paper|article|essay|file|pdf|meeting|transcript|notes"
    r"|contract|manual|log|thread|list|table|data|dataset|script|thing|content|piece|material|corpus)s?"
)
THE_TEXT = rf"(?:(?:the|this|these|my|our|that) (?:whole |entire |full |attached |above |given )?{TEXT_WORD}|this|it)"
# What may follow a request without narrowing it down, as in "... in the whole book, in total?".
NO_MORE = (
    rf"(?:,? (?:(?:in|of|from|for|across|throughout|within) (?:all of )?{THE_TEXT}|(?:in )?here|in total|in all"
    rf"|overall|altogether|anywhere|throughout|please))*\s*(?:(?:(?-i:{NOT_SHORTENED})\.|[?!:])(?!\w)|\.?$)"
)
MENTIONED = (
    r"(?:(?:is |are |was |were |gets? |got )?(?:mentioned|named|cited|quoted|referenced|referred to|listed|brought up)"
    r"|(?:is|are) used|appears?|occurs?|(?:comes?|shows?|turns?|pops?) up)"
)
RECORD_WORD = (
    r"(?:records?|lines?|rows?|entry|entries|items?|reviews?|tickets?|requests?|messages?|e-?mails?|comments?|posts?"
    r"|tweets?|quer(?:y|ies)|questions?|responses?|answers?|complaints?|paragraphs?|sentences?|files?|pages?)"
)
_THE_CONVERSATION = re.compile(
    r"\b(?:your (?:\w+ )?(?:answer|reply|response|summary|list)|(?:our|this) (?:chat|conversation)|you (?:just )?"
    r"(?:said|wrote|listed|mentioned)|(?:summari[sz]e|list|count) (?:that|them|those)\W*$)",
    re.IGNORECASE,
)


def request_in(message: str) -> str:
    """On one line, and short enough for any pattern to be quick."""
    half = _LONGEST_REQUEST // 2
    ends = message if len(message) <= _LONGEST_REQUEST else f"{message[:half]} {message[-half:]}"
    return " ".join(ends.replace("’", "'").split())


def is_about_the_conversation(request: str) -> bool:
    """As "Summarise your last answer", which needs none of the text."""
    return bool(_THE_CONVERSATION.search(request))
