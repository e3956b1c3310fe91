"""The first step of a search: score every sentence of the text by the question's words, with no model.

A sentence seldom holds all of a question's words, so each term counts at three ranges:

    score = sum over terms of  rarity * (0.2 * in the sentence + 0.45 * within 128 tokens + 0.4 * within 1,024)

The widest range finds the chapter or the paper that the question is about. All scores are [sentences].
"""

from collections.abc import Mapping

import numpy as np

from infllm_plus.index.words import Postings, Words
from infllm_plus.search.query import Query

_OWN_WEIGHT, _NEAR_WEIGHT, _FAR_WEIGHT = 0.2, 0.45, 0.4
_NEAR, _FAR = 128, 1024  # In tokens.
# As in BM25, repeats count for less and less. At these sums of weights, a range has half of what it can give.
_NEAR_HALF, _FAR_HALF = 0.5, 2.0
_MOST_TERMS = 128  # Of a long question, only the rarest count. That bounds the time of a search.
_MOST_SUGGESTIONS = 8  # For one term.
_HEADING_WEIGHT = 0.3
_RAREST_HEADING = 8.0  # Otherwise a heading of many words would outweigh everything else.
_PARAGRAPH_SHARE = 0.6
_STRETCH = 768  # In tokens.


def score_words(words: Words, query: Query) -> np.ndarray:
    """0 for a sentence that has none of the query's terms, nor of their suggestions, within the widest range."""
    rarities = words.rarities([*query.weights, *(term for own in query.suggested.values() for term in own)])
    scores = np.zeros(len(words))
    for term in sorted(query.weights, key=lambda term: -query.weights[term] * rarities.get(term, 1))[:_MOST_TERMS]:
        rarity, near = rarities.get(term, np.inf), np.zeros(len(words))
        if term in rarities:
            postings = words.postings(term)
            near = rarity * _near(words, postings)
            scores += query.weights[term] * rarity * _FAR_WEIGHT * _within(words, postings, _FAR, _FAR_HALF)
        # A suggestion stands in where the term itself is absent, and never counts for more than the term would.
        for other in [other for other in query.suggested.get(term, ()) if other in rarities][:_MOST_SUGGESTIONS]:
            worth = query.suggested[term][other] * min(rarity, rarities[other])
            near = np.maximum(near, worth * _near(words, words.postings(other)))
        scores += query.weights[term] * near
    return scores * (words.lengths > 0)


def score_headings(words: Words, weights: Mapping[int, float]) -> np.ndarray:
    """How well these terms name each sentence's heading: their share of it, squared, times their rarity."""
    shares, rarity = np.zeros((2, words.paragraphs[-1] + 1))
    for term, own in words.rarities(words.in_headings(weights)).items():
        headed = words.postings(term, in_headings=True).sentences
        shares[words.paragraphs[headed]] += weights[term] / words.heading_terms[headed]
        rarity[words.paragraphs[headed]] += own
    return (shares**2 * rarity.clip(max=_RAREST_HEADING))[words.paragraphs]


def with_headings(words: Words, query: Query, scores: np.ndarray) -> np.ndarray:
    """`scores`, raised for the paragraphs whose heading the question names."""
    return share_in_paragraphs(words, scores) + _HEADING_WEIGHT * score_headings(words, query.weights)


def share_in_paragraphs(words: Words, scores: np.ndarray) -> np.ndarray:
    """A short paragraph under a heading is about one thing, so its sentences take part of their score from it."""
    numbers = words.paragraphs
    means = np.bincount(numbers, scores * words.lengths)[numbers] / np.bincount(numbers, words.lengths)[numbers].clip(1)
    has_heading = np.bincount(numbers, words.heading_terms)[numbers] > 0
    return scores + _PARAGRAPH_SHARE * has_heading * (means - scores)


def in_stretches(words: Words, query: Query, scores: np.ndarray) -> np.ndarray:
    """For a broad question, `scores` that favour one unbroken stretch where good sentences are dense.

    Most turns of a discussion never name its topic. The best single sentence keeps its place, wherever it stands.
    """
    if not query.is_broad or not scores.any():
        return scores
    dense = spread(words.middles, scores**2 * words.lengths, _STRETCH, words.middles) * (words.lengths > 0)
    dense[scores.argmax()] = dense.max()
    return dense * scores.max() / dense.max()


def spread(places: np.ndarray, weights: np.ndarray, reach: float, at: np.ndarray) -> np.ndarray:
    """At each token of `at`, the sum of `weights * max(0, 1 - distance from places / reach)`.

    That sum of triangles is a line that bends only at their corners, so it is found there and interpolated.
    """
    corners = np.concatenate([places - reach, places, places + reach])
    order = corners.argsort(kind="stable")
    slopes = np.concatenate([weights, -2 * weights, weights])[order].cumsum() / reach
    heights = np.concatenate([[0], (slopes[:-1] * np.diff(corners[order])).cumsum()])
    return np.interp(at, corners[order], np.where(heights > 1e-6 * heights.max(), heights, 0))  # Rounding leaves dust.


def _near(words: Words, postings: Postings) -> np.ndarray:
    scores = _NEAR_WEIGHT * _within(words, postings, _NEAR, _NEAR_HALF)
    scores[postings.sentences] += _OWN_WEIGHT * postings.weights
    return scores


def _within(words: Words, postings: Postings, reach: int, half: float) -> np.ndarray:
    total = spread(words.middles[postings.sentences], postings.weights, reach, words.middles)
    return total / (total + half)
