"""Further hops: a question seldom names its later evidence, but the paragraph that it finds first often does.

"When was the director of Metropolis born?" finds the film. That paragraph names Fritz Lang and lacks "born", so the
next search is for those words together. It goes on while some of the question's terms are still not found.
"""

import re

import numpy as np

from infllm_plus.index.index import Index
from infllm_plus.index.words import Words, hashed_terms
from infllm_plus.search.query import Query
from infllm_plus.search.shortlist import score_headings, score_words, share_in_paragraphs

_MOST_HOPS = 3
_MOST_NAMES = 48  # The rarest of a paragraph's.
_NAME = re.compile(r"\b[^\W\d_]\w+")
_NAME_WEIGHT, _HEADING_WEIGHT = 0.35, 0.5  # Beside the question's missing terms, which have 1.
# A hop's best paragraph gets this share of the best score, plus the share of the question that is still not found.
_LEAST_SHARE, _MOST_SHARE = 0.4, 0.9
_SHARPNESS = 1.5


def hop(index: Index, words: Words, query: Query, scores: np.ndarray) -> np.ndarray:
    """`scores`, raised for the sentences that the best paragraphs lead to. With no tokenizer, no names are known."""
    if index.spelling is None or not scores.any():
        return scores
    asked = words.rarities(query.weights)
    is_read, links, seen = np.zeros(len(words), bool), np.zeros(len(words)), set[int]()
    for _ in range(_MOST_HOPS):
        best = _paragraph_around(words, int(np.where(is_read, -1, scores).argmax()))
        is_read[best] = True
        [text] = index.spelling.texts([index.ids.read(*words.edges[[best.start, best.stop]].tolist()).tolist()])
        seen |= (terms := set(hashed_terms(text)))
        if not (missing := {term: query.weights[term] for term in asked if term not in seen}):
            break
        names = set(hashed_terms(" ".join(word for word in _NAME.findall(text) if word[0].isupper()))) - asked.keys()
        headings = score_headings(words, dict.fromkeys(sorted(terms), 1.0))
        links = np.maximum(links, _NAME_WEIGHT * _score_names(words, names) + _HEADING_WEIGHT * headings)
        found = np.where(is_read, 0, links + share_in_paragraphs(words, score_words(words, Query(missing, {}))))
        unfound = sum(asked[t] * missing[t] for t in missing) / sum(asked[t] * query.weights[t] for t in asked)
        top = scores.max() * min(_MOST_SHARE, _LEAST_SHARE + unfound)
        scores = np.maximum(scores, top * (found / max(found.max(), 1e-9)) ** _SHARPNESS)
    return scores


def _paragraph_around(words: Words, sentence: int) -> slice:
    """Its sentences. One that stands alone, as in a long paragraph, is read with its two neighbours."""
    first, stop = (int(words.paragraphs.searchsorted(words.paragraphs[sentence], side)) for side in ("left", "right"))
    return slice(first, stop) if stop - first > 1 else slice(max(0, first - 1), min(len(words), stop + 1))


def _score_names(words: Words, names: set[int]) -> np.ndarray:
    """For each paragraph, sqrt(sum of its names' rarity^2), which favours one rare name over many common ones."""
    rarities, squares = words.rarities(sorted(names)), np.zeros(words.paragraphs[-1] + 1)
    for name in sorted(rarities, key=lambda name: -rarities[name])[:_MOST_NAMES]:
        squares[words.paragraphs[words.postings(name).sentences]] += rarities[name] ** 2
    return np.sqrt(squares)[words.paragraphs]
