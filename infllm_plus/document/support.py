"""Whether the passages in view bear an answer out, and which of them bears out each sentence.

It compares words, and calls no model. A sentence is borne out by a few neighbouring sentences of the text that hold
its words. The answer's first claim must also stand next to the words of the question: a model that has no evidence
often copies something true from elsewhere in its view. The more the search's attention gathered at one place, the
fewer words need match.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from infllm_plus.document.content import Content
from infllm_plus.document.passages import Extent, Passage, cut_passages
from infllm_plus.index.terms import terms_of
from infllm_plus.text.sentences import Span, sentences

_SENTENCES_TOGETHER = 3
_LEAST_SHARE = 0.6  # Of a sentence's terms, in the passage that is cited for it.
# For an answer's first claim: of `Match.asked` and of `Match.said`, and of their sum. A right answer stands near more
# than a third of its question's terms 97 times in 100.
_LEAST_OF_EACH, _LEAST_MATCH = 0.25, 1.15
# The sum that is needed falls by this weight times log(focus / the usual one), and moves by half a share at most.
_FOCUS_WEIGHT, _USUAL_FOCUS, _MOST_FOR_FOCUS = 0.55, 0.16, 0.5
# Words about the text and the asking, which the text itself need not hold.
_FRAMING = frozenset(
    terms_of(
        "according based text passage document article story paper context excerpt information provided given mention "
        "state say said describe discuss suggest indicate answer question yes no please tell name many much kind type"
    )
)
# "What did she hear?" is answered by "she heard", and no stemmer joins the two.
_IRREGULAR_VERBS = (
    "become/became begin/began/begun bring/brought build/built buy/bought catch/caught choose/chose/chosen "
    "come/came draw/drew/drawn drink/drank eat/ate/eaten fall/fell/fallen feel/felt fight/fought find/found "
    "fly/flew/flown get/got give/gave/given go/went/gone grow/grew/grown hear/heard hide/hid/hidden hold/held "
    "keep/kept know/knew/known lead/led leave/left lose/lost make/made meet/met pay/paid ride/rode run/ran "
    "see/saw/seen sell/sold send/sent sing/sang/sung sit/sat speak/spoke/spoken stand/stood steal/stole/stolen "
    "take/took/taken teach/taught tell/told think/thought throw/threw/thrown wear/wore/worn win/won "
    "write/wrote/written "
)
_INFINITIVES = {form: forms[0] for forms in map(terms_of, _IRREGULAR_VERBS.split()) for form in forms}
_DECLINES = re.compile(
    r"\b(?:text|passage|document|article|context|story|information)s? (?:(?:you )?provided |given |above )?"
    r"(?:does|do|did)(?: not|n't) (?:\w+ )?(?:mention|say|state|specif|provid|contain|give|includ)"
    r"|\bno (?:mention|information)\b|\bI (?:do not|don't) (?:know|have)"
    r"|\bnot (?:\w+ )?(?:mentioned|stated|specified|provided|given) in the (?:\w+ )?(?:text|passage|document|context)",
    re.IGNORECASE,
)
_INK = re.compile(r"\S")
_Window = tuple[Span, set[str]]  # Some of the text, and its terms.
_JSON_KEY = re.compile(r'"[^"\n]*"\s*:|\b(?:true|false|null)\b')


@dataclass(frozen=True)
class Citation:
    """One `sentence` of an answer, and the `passage` of the document that bears it out, if any does."""

    sentence: str
    passage: Passage | None


class Match(NamedTuple):
    """The shares of the question's terms, and of the terms that a sentence adds to them, that stand in `span`."""

    asked: float = 0.0
    said: float = 0.0
    span: Span | None = None

    def is_enough(self, focus: float | None) -> bool:
        credit = 0.0 if not focus else _FOCUS_WEIGHT * math.log(focus / _USUAL_FOCUS)
        least = _LEAST_MATCH - max(-_MOST_FOR_FOCUS, min(_MOST_FOR_FOCUS, credit))
        return min(self.asked, self.said) >= _LEAST_OF_EACH and self.asked + self.said >= least


class Evidence:
    """The `passages` in which the answer to `question` was looked for. Those of a chat's own turns are left out.

    `focus` is that of the search which found them, as in `Selection`.
    """

    def __init__(
        self, content: Content, passages: Sequence[Passage], question: str, focus: float | None = None
    ) -> None:
        self._focus = focus
        self._content, passages = content, [own for own in passages if own.end <= len(content.text)]
        self.coverage = 1 - _unread_length(content.text, passages) / len(content.text)
        # "Answer in one sentence" is no part of what is asked.
        parts = sentences_of(question)
        self._asked = _terms(" ".join([part for part in parts if part.endswith(("?", "？"))] or parts))
        self._windows = _windows(content.text, [(own.start, own.end) for own in passages])
        # The text's opening and end are in view even when the search finds nothing, and then bear nothing out.
        has_found = self.coverage == 1 or any(own.selected for own in passages)
        if not has_found and not any(self._asked & terms for _, terms in self._windows):
            self._windows = []

    def match(self, sentence: str) -> Match:
        """The shortest window with the greatest sum of the two shares. With no terms to look for, a share is 1."""
        said = _terms(sentence) - self._asked
        matches = (Match(_share(self._asked, terms), _share(said, terms), span) for span, terms in self._windows)
        return max(matches, key=lambda own: own.asked + own.said, default=Match())

    def verdict(self, answer: str, is_finished: bool = True) -> bool | None:
        """Whether the first sentence that claims anything is borne out. None while that is still being written."""
        said = sentences_of(answer)
        for sentence in said if is_finished else said[:-1]:
            if _DECLINES.search(sentence):
                return False
            if self._claims(sentence):
                return self.match(sentence).is_enough(self._focus)
        return (bool(said) and self.match("").is_enough(self._focus)) if is_finished else None

    def citations(self, answer: str, is_supported: bool) -> list[Citation]:
        """Up to the first claim they follow the verdict. Later sentences need not be near the question's words."""
        cited, has_claimed = [], False
        for sentence in sentences_of(answer):
            if has_claimed:
                span = _best_holder(_terms(sentence), self._windows)
            else:
                span = self.match(sentence).span if is_supported else None
            cited.append(cite(self._content, sentence, span))
            has_claimed |= self._claims(sentence)
        return cited

    def _claims(self, sentence: str) -> bool:
        return bool(_terms(sentence) - self._asked) and not sentence.endswith((":", "："))


def summary_citations(content: Content, pieces: Iterable[Span], summary: str) -> list[Citation]:
    """A summary's sentence may stand for a whole piece of the text, which is then cited if no part of it will do."""
    said = [(sentence, _terms(sentence)) for sentence in sentences_of(summary)]
    best: list[_Window] = [((0, 0), set())] * len(said)
    for piece in pieces:  # Only the best pieces' terms are kept, so the memory does not grow with the text.
        terms = _terms(content.text[slice(*piece)])
        for number, (_, own) in enumerate(said):
            if len(own & terms) > len(own & best[number][1]):
                best[number] = (piece, terms)
    return [
        cite(content, sentence, _best_holder(own, _windows(content.text, [piece[0]])) or _best_holder(own, [piece]))
        for (sentence, own), piece in zip(said, best, strict=True)
    ]


def cite(content: Content, sentence: str, span: Span | None) -> Citation:
    """A span that crosses a file or a page gives the passage with more of it."""
    extents = [] if span is None else [Extent(*span, 1.0, selected=True)]
    return Citation(sentence, next(iter(cut_passages(content.text, extents, content.sources, widens=False)), None))


def sentences_of(answer: str) -> list[str]:
    return [answer[slice(*span)] for span in sentences(answer, lines_end=True)]


def _windows(text: str, spans: Iterable[Span]) -> list[_Window]:
    """Each run of a few sentences within one of `spans`, the shortest first."""
    windows: list[_Window] = []
    for span in spans:
        own = [(sentence, _terms(text[slice(*sentence)])) for sentence in sentences(text, span)]
        for length in range(1, _SENTENCES_TOGETHER + 1):
            for run in (own[first : first + length] for first in range(len(own) - length + 1)):
                windows.append(((run[0][0][0], run[-1][0][1]), set().union(*(terms for _, terms in run))))
    return sorted(windows, key=lambda window: window[0][1] - window[0][0])


def _best_holder(said: set[str], windows: Sequence[_Window]) -> Span | None:
    """The first of the windows that hold most of a sentence's terms, if those are enough to bear it out."""
    span, terms = max(windows, key=lambda window: len(said & window[1]), default=(None, set()))
    return span if said and _share(said, terms) >= _LEAST_SHARE else None


def _unread_length(text: str, passages: Sequence[Passage]) -> int:
    """Of the gaps between `passages`, but for those that are only blanks."""
    edges = [0, *sorted(edge for own in passages for edge in (own.start, own.end)), len(text)]
    return sum(end - start for start, end in zip(edges[::2], edges[1::2], strict=True) if _INK.search(text, start, end))


def _terms(text: str) -> set[str]:
    """The keys of an answer in JSON are the schema's words, and not the text's."""
    return {_INFINITIVES.get(term, term) for term in terms_of(_JSON_KEY.sub(" ", text)) if term not in _FRAMING}


def _share(wanted: set[str], terms: set[str]) -> float:
    return len(wanted & terms) / len(wanted) if wanted else 1.0
