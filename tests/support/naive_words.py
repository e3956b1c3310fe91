"""The words' score of docs/method.md for token ids, by plain loops. It shares no code with the package."""

import math
from itertools import pairwise

import numpy as np

SENTENCE = 16


def terms(ids):
    return [*ids, *pairwise(ids)]


def middles(length):
    return [(start + min(length, start + SENTENCE)) / 2 for start in range(0, length, SENTENCE)]


def word_scores(text, asked, suggested=None):
    """For each run of 16 tokens. `asked` are runs of ids, and `suggested` has {id: {other id: cosine}}."""
    sentences = [terms(text[start : start + SENTENCE]) for start in range(0, len(text), SENTENCE)]
    mean_length, places = sum(map(len, sentences)) / len(sentences), middles(len(text))

    def rarity(term):
        holders = sum(term in sentence for sentence in sentences)
        return math.log(1 + (len(sentences) - holders + 0.5) / (holders + 0.5)) if holders else None

    def profile(term):
        own = [s.count(term) / (s.count(term) + 1.2 * (0.5 + 0.5 * len(s) / mean_length)) for s in sentences]

        def within(reach, half):
            near = np.clip(1 - abs(np.subtract.outer(places, places)) / reach, 0, None) @ own
            return near / (near + half)

        return 0.2 * np.array(own) + 0.45 * within(128, 0.5), 0.4 * within(1024, 2)

    scores = np.zeros(len(sentences))
    for term in {term for run in asked for term in terms(run)}:
        near, far = (rarity(term) * part for part in profile(term)) if rarity(term) else (0, 0)
        others = [(other, cosine) for other, cosine in (suggested or {}).get(term, {}).items() if rarity(other)]
        for other, cosine in others[:8]:
            near = np.maximum(near, cosine * min(rarity(term) or math.inf, rarity(other)) * profile(other)[0])
        scores += near + far
    return scores
