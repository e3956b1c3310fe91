"""Whether a list's candidates are of the kind that was asked for, as "heron" is for "birds"."""

from collections.abc import Sequence
from typing import NamedTuple

from infllm_plus.index.terms import terms_of
from infllm_plus.whole.labels import can_say_yes_or_no, content_words, label_logprobs, say_yes_or_no, typical_logprob
from infllm_plus.whole.reader import Reader

# Without the kind among the groups, the model would call a heron one of the birds, and never one of the animals.
_LABELLED = """\
Each word goes into one of these groups: {}, ships, prize winners, furniture, feelings, other words.

Text: The Argo sailed at dawn.
"Argo" is one of the: ships

Text: The third prize went to Okafor.
"Okafor" is one of the: prize winners

Text: He put the letter in a drawer.
"drawer" is one of the: furniture

"""
_CASE = 'Text: {}\n"{}" is one of the:'
_VAGUE = frozenset(terms_of("person people thing item name"))
# Two common kinds have words of several meanings, so the model is offered plainer ones too.
_PLAINER = {"character": "people", "place": "cities, countries", "location": "cities, countries"}
_NAMED_BONUS, _BELOW_TYPICAL, _LEAST = 2.0, 1.5, -3.0  # In log-probability.
_LABEL = "Checking items"


class Mention(NamedTuple):
    item: str
    sentence: str
    names_kind: bool  # The sentence has one of the kind's words.


def _telling_words(kind: str) -> list[str]:
    """Those that tell it from others: "arrested" in "people who were arrested"."""
    words = content_words(kind)
    return [word for word in words if _VAGUE.isdisjoint(terms_of(word))] or words


def terms_of_kind(kind: str) -> set[str]:
    """A sentence that has one of these names the kind."""
    return set(terms_of(" ".join(_telling_words(kind))))


def are_of_the_kind(reader: Reader, mentions: Sequence[Mention], kind: str) -> list[bool | Exception]:
    """A model that cannot say yes or no is asked for each item's label, which should be one of the kind's words."""
    if not mentions:
        return []
    if can_say_yes_or_no(reader):
        return say_yes_or_no(
            reader, _LABEL, [(own.sentence, f'Is "{own.item}" one of the {kind}?') for own in mentions]
        )
    groups = ", ".join([*filter(None, [_PLAINER.get(kind.casefold().removesuffix("s"))]), kind])
    scores: dict[Mention, float | Exception] = {}
    # Where the sentence says "married", it is enough that the item is one of the "people" who were.
    for words, bonus in ((" ".join(_telling_words(groups)) or kind, 0.0), (groups, _NAMED_BONUS)):
        own = list(dict.fromkeys(mention for mention in mentions if mention.names_kind == bool(bonus)))
        cases = [_CASE.format(mention.sentence, mention.item) for mention in own]
        found = label_logprobs(reader, _LABEL, _LABELLED.format(groups), cases, words)
        for mention, logprob in zip(own, found, strict=True):
            scores[mention] = logprob if isinstance(logprob, Exception) else min(0.0, logprob + bonus)
    least = max(_LEAST, typical_logprob([_LEAST, *scores.values()]) - _BELOW_TYPICAL)
    return [own if isinstance(own, Exception) else own > least for own in map(scores.__getitem__, mentions)]
