"""From text to the terms that the word index holds: `parseHeaders of RFC-822` gives parsehead, pars, header, rfc, 822.

The same rules serve the text and the question, so a question's quotes and operators are only punctuation.
"""

import re
import unicodedata
from functools import lru_cache
from itertools import chain

import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS

# Chinese, Japanese, Korean, Thai, Lao, Burmese and Khmer, whose words spaces do not separate.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
_VOWEL_SIGNS = r"\u0900-\u0963\u0966-\u0dff"  # With the letters of Indian scripts, where `\w` would split a word.
# A number keeps its separators, so that 3.14 and 1,024 are each one term.
_WORD = re.compile(rf"[{_UNSPACED}]+|\d+(?:[.,]\d+)+|(?:[^\W{_UNSPACED}]|[{_VOWEL_SIGNS}])+")
_VERSION = re.compile(r"[a-zA-Z](\d+(?:\.\d+)+)")  # As in v1.2.3 and python3.11.
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_PARTS_OF_A_NAME = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")  # XMLHttp2_request has XML, Http, 2 and request.
_ACCENTS = re.compile(r"[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]")
_THOUSANDS = re.compile(r",(?=\d{3}\b)")
_NEGATION = re.compile(r"\b[wd]on['’]t\b", re.IGNORECASE)
_STOP_WORDS = frozenset(STOPWORDS_EN_PLUS) - {"won", "don"}  # The list has them as the halves of those negations.
_LONGEST_CACHED_WORD = 40
# A short line with no punctuation at its end. Wrapped prose has longer lines, or goes on in lower case.
_HEADING = re.compile(r"[ \t]*([^\n]{0,59}[^\s.,;:!?\"'”’。！？])[ \t\r]*\n(?![a-z])")


def terms_of(text: str) -> list[str]:
    """With repeats. Accents and case make no difference."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
    words = _WORD.findall(_NEGATION.sub(" ", text)) + _VERSION.findall(text)
    return list(chain.from_iterable((_cached if len(w) <= _LONGEST_CACHED_WORD else _terms_of_word)(w) for w in words))


def heading_of(paragraph: str) -> str:
    """The heading that a paragraph starts with, or an empty text."""
    return found[1] if (found := _HEADING.match(paragraph)) else ""


def _terms_of_word(word: str) -> tuple[str, ...]:
    if _IS_UNSPACED.match(word):  # Most of their words have one character or two, so each counts, and each pair.
        return (*word, *(word[start : start + 2] for start in range(len(word) - 1)))
    if word[0].isdigit() and not word.isalnum() and "_" not in word:
        # Other commas may separate a row's fields, as in 4711,2020,5. One or two digits are more likely decimals.
        fields = [] if "," not in (number := _THOUSANDS.sub("", word)) else word.split(",")
        fields += word.split(".") if word.count(".") > 1 else []  # A date, as 15.03.2024.
        return (number, *(field for field in fields if len(field) > 2))
    parts = _PARTS_OF_A_NAME.findall(word) if word.isascii() else word.split("_")
    # parseHeader and parse_header share the whole name, and "the header's parser" finds its parts.
    forms = [word.replace("_", ""), *(parts if len(parts) > 1 else ())]
    kept = [form.casefold() for form in forms if form and (form.casefold() not in _STOP_WORDS or _is_acronym(form))]
    return tuple(Stemmer.Stemmer("english", 0).stemWords(kept))  # A stemmer may not be shared between threads.


def _is_acronym(word: str) -> bool:
    """As WHO, IT and the D of a vitamin, which are no stop words."""
    return word.isupper() and word not in ("A", "I")


_cached = lru_cache(maxsize=1 << 17)(_terms_of_word)
