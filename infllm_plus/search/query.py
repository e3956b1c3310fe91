"""A question as the word index takes it: terms with weights, and other terms that the model suggests for them.

"Who owns a hound?" shares no word with "Ada has a dog". But tokens of like meaning have like input embeddings, so the
model can suggest "dog" without running a single layer.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from infllm_plus.index.reader import Reader
from infllm_plus.index.sentences import Spelling
from infllm_plus.index.words import hashed_terms, terms_in
from infllm_plus.search.question import Part

_NEIGHBOURS = 32
_SHORTEST_SUGGESTION = 3  # In characters. Single letters lie near every word.
# In "What did she say when they discussed prices?", the text need not say "say" or "discuss". Where such a word is
# rare, as in a transcript, it would otherwise count for more than the topic.
_VERBS_OF_TELLING = frozenset(
    hashed_terms(
        "say said tell told talk discuss mention explain describe summarise summarize think thought opinion regarding"
    )
)
_TELLING_WEIGHT = 0.2
_ASKS_FOR_A_DISCUSSION = re.compile(r"\b(?:discuss|summari[sz]|talk\w* about|opinion)", re.IGNORECASE)


class Query(NamedTuple):
    weights: dict[int, float]  # For each term.
    suggested: dict[int, dict[int, float]]  # For some terms, others with their cosines, the most alike first.
    is_broad: bool = False  # It asks for the course of a discussion, and not for a fact.
    context: frozenset[int] = frozenset()  # The terms that only an earlier turn has.


def make_query(parts: Sequence[Part], spelling: Spelling | None, reader: Reader | None = None) -> Query:
    """With no `reader` there are no suggestions."""
    weights: dict[int, float] = {}
    own: set[int] = set()
    for part in sorted(parts, key=lambda part: part.weight):
        terms = terms_in(part.ids, spelling)
        weights |= dict.fromkeys(terms, part.weight)
        if not part.is_context:
            own.update(terms)
    weights |= {term: _TELLING_WEIGHT * weights[term] for term in _VERBS_OF_TELLING.intersection(weights)}
    asked = spelling.texts([part.ids for part in parts if part.weight == 1]) if spelling else []
    is_broad = any(map(_ASKS_FOR_A_DISCUSSION.search, asked))
    context = frozenset(weights) - own
    if reader is None:
        return Query(weights, {}, is_broad, context)
    # Only a token that is a whole word has the word's meaning.
    tokens = {token: term for part in parts for token in part.ids if (term := _term_of(token, spelling)) in weights}
    suggested: dict[int, dict[int, float]] = {}
    for term, neighbours in zip(tokens.values(), reader.similar_tokens(list(tokens), _NEIGHBOURS), strict=True):
        for neighbour, cosine in neighbours.items():
            if (other := _term_of(neighbour, spelling)) not in (None, term):
                suggested.setdefault(term, {}).setdefault(other, cosine)
    return Query(weights, suggested, is_broad, context)


def _term_of(token: int, spelling: Spelling | None) -> int | None:
    if spelling is None:
        return token
    terms = hashed_terms(word := spelling.texts([[token]])[0])
    return terms[0] if len(terms) == 1 and len(word.strip()) >= _SHORTEST_SUGGESTION else None
