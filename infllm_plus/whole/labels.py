"""Letting the model say which records, or which items, are of a kind.

A model that can answer yes or no is simply asked. One of a few hundred million parameters cannot: it says much the same
of everything. It still knows what a text is about, so there the measure is how likely the kind's own words are as the
text's label.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from infllm_plus.index.terms import terms_of
from infllm_plus.whole.reader import Reader

_YES_OR_NO = """\
Text: the strap broke after two days
Is it about deliveries? No

Text: who won the match last night
Is it about sport? Yes

"""
# Questions with known answers, which tell the two kinds of model apart.
_TRIAL = {
    ("Dreadful film, I left early.", "Is it negative?"): True,
    ("Dreadful film, I left early.", "Is it about cooking?"): False,
    ("my tooth has ached since monday", "Is it about health?"): True,
    ("my tooth has ached since monday", "Does it ask for a refund?"): False,
    ("A lovely stay, we will be back!", "Is it a complaint?"): False,
    ("please send my money back", "Does it ask for a refund?"): True,
}
_CLEAR_MARGIN = 1.0  # Of log P(Yes) - log P(No), with the right sign, in each trial.


def can_say_yes_or_no(reader: Reader) -> bool:
    cases = [f"Text: {text}\n{question}" for text, question in _TRIAL]
    if reader.count_tokens(_YES_OR_NO + max(cases, key=len)) >= reader.window:
        return False
    found = reader.choose(None, _YES_OR_NO, cases, ["Yes", "No"])
    return all(
        not isinstance(own, Exception) and (own[0] - own[1]) * (1 if is_yes else -1) > _CLEAR_MARGIN
        for own, is_yes in zip(list(found), _TRIAL.values(), strict=True)
    )


def say_yes_or_no(reader: Reader, label: str, cases: Sequence[tuple[str, str]]) -> list[bool | Exception]:
    """Each case is a text on one line, and a question about it."""
    found = reader.choose(label, _YES_OR_NO, [f"Text: {text}\n{asked}" for text, asked in cases], ["Yes", "No"])
    return [own if isinstance(own, Exception) else bool(own[0] > own[1]) for own in found]


def content_words(kind: str) -> list[str]:
    """Its words, without stop words and numbers."""
    return [word for word in re.findall(r"[^\W\d_]{2,}", kind) if terms_of(word)]


def label_logprobs(
    reader: Reader, label: str, examples: str, cases: Sequence[str], kind: str
) -> Iterator[float | Exception]:
    """log P(the label after `examples + case` starts with one of the words of `kind`), for each case."""
    words = content_words(kind) or [kind]
    forms = [form for word in words for form in (word, word.removesuffix("s"), word.removesuffix("s") + "s")]
    distinct = list({reader.first_token(form): form for form in forms}.values())
    for found in reader.choose(label, examples, cases, distinct):
        yield found if isinstance(found, Exception) else float(np.logaddexp.reduce(found))


def typical_logprob(found: Sequence[float | Exception]) -> float:
    """sum(p * log p) / sum(p), from `label_logprobs`.

    That is the log-probability at the cases that are of the kind, since they hold most of the sum. So a threshold
    below it serves a rare word as well as a common one.
    """
    logprobs = np.array([own for own in found if not isinstance(own, Exception)])
    return float(np.average(logprobs, weights=np.exp(logprobs - logprobs.max())))
