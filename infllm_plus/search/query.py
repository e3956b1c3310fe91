"""A question as the word index takes it: terms with weights, and other terms that the model suggests for them.

"Who owns a hound?" shares no word with "Ada has a dog". But tokens of like meaning have like input embeddings, so the
model can suggest "dog" without running a single layer.
"""

from collections.abc import Sequence
from typing import NamedTuple

from infllm_plus.index.reader import Reader
from infllm_plus.index.sentences import Spelling
from infllm_plus.index.words import terms_in
from infllm_plus.search.question import Part

_NEIGHBOURS = 32
_SHORTEST_SUGGESTION = 3  # In characters. Single letters lie near every word.


class Query(NamedTuple):
    weights: dict[int, float]  # For each term.
    suggested: dict[int, dict[int, float]]  # For some terms, others with their cosines, the most alike first.


def make_query(parts: Sequence[Part], spelling: Spelling | None, reader: Reader | None = None) -> Query:
    """With no `reader` there are no suggestions."""
    weights: dict[int, float] = {}
    for part in sorted(parts, key=lambda part: part.weight):
        weights |= dict.fromkeys(terms_in(part.ids, spelling), part.weight)
    if reader is None:
        return Query(weights, {})
    # Only a token that is a whole word has the word's meaning.
    tokens = {token: term for part in parts for token in part.ids if (term := _term_of(token, spelling)) in weights}
    suggested: dict[int, dict[int, float]] = {}
    for term, neighbours in zip(tokens.values(), reader.similar_tokens(list(tokens), _NEIGHBOURS), strict=True):
        for neighbour, cosine in neighbours.items():
            if (other := _term_of(neighbour, spelling)) not in (None, term):
                suggested.setdefault(term, {}).setdefault(other, cosine)
    return Query(weights, suggested)


def _term_of(token: int, spelling: Spelling | None) -> int | None:
    terms = terms_in([token], spelling)
    is_word = spelling is None or len(spelling.texts([[token]])[0].strip()) >= _SHORTEST_SUGGESTION
    return terms[0] if len(terms) == 1 and is_word else None
