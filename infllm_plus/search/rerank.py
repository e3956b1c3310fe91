"""Reranking: the model reads the shortlist and then the question, and a few heads' attention says what answers it.

This follows QRHead (Zhang et al., 2025, arXiv 2506.09944). The pass stops at the deepest of those heads, which
index/rerank_heads.py finds. Attention is [heads, the question's tokens, the shortlist's tokens].
"""

from collections.abc import Sequence

import numpy as np
import torch

from infllm_plus.index.index import Index
from infllm_plus.index.reader import Reader
from infllm_plus.index.rerank_heads import SINK_TOKENS, attention_of
from infllm_plus.index.words import Words
from infllm_plus.search.question import Part
from infllm_plus.search.shortlist import share_in_paragraphs, spread

_LONGEST_QUESTION = 128  # Of a longer one, the tokens of most weight are read, and of those the last.
_FOCUS_TOKENS = 24
_REACHES = (48, 192)  # In tokens. One sentence seldom holds all the evidence, so its neighbours share its attention.


def rerank_sizes(trained_window: int) -> tuple[int, int]:
    """The most tokens of the shortlist, and of the question after it."""
    return min(1536, trained_window // 2), min(_LONGEST_QUESTION, max(1, trained_window // 8))


def rerank(
    index: Index, reader: Reader, words: Words, shortlist: np.ndarray, parts: Sequence[Part], scores: np.ndarray
) -> tuple[np.ndarray, float | None]:
    """New scores for all sentences: up to 1 by attention for those of `shortlist`, and up to 1 by `scores`.

    Also the attention's *focus*: the share of it in its densest few tokens. It is low where nothing answers.
    """
    by_words, middles = _up_to_one(scores), words.middles[shortlist]
    if not len(shortlist):
        return by_words, None
    sentence_of, of_tokens = _attention(index, reader, words, shortlist, parts)
    received, by_attention = np.bincount(sentence_of, of_tokens), np.zeros(len(words))
    by_attention[shortlist] = sum(_up_to_one(spread(middles, received, reach, middles)) ** 0.5 for reach in _REACHES)
    focus = np.convolve(of_tokens, np.ones(_FOCUS_TOKENS)).max() / max(of_tokens.sum(), 1e-30)
    return _up_to_one(share_in_paragraphs(words, by_attention)) + by_words, float(focus)


def _attention(
    index: Index, reader: Reader, words: Words, shortlist: np.ndarray, parts: Sequence[Part]
) -> tuple[np.ndarray, np.ndarray]:
    """For each token of `shortlist`: its sentence's place there, and what it gets from the question in all heads."""
    gap, cue = (index.spelling.ids_of(text) if index.spelling else [] for text in ("\n\n", "\n\nQuestion:\n"))
    text, sentence_of = index.ids.read(0, SINK_TOKENS).tolist(), [-1] * min(SINK_TOKENS, len(index.ids))
    for number, sentence in enumerate(shortlist.tolist()):
        between = gap if number and shortlist[number - 1] != sentence - 1 else []
        own = index.ids.read(*words.edges[sentence : sentence + 2].tolist()).tolist()
        text += between + own
        sentence_of += [-1] * len(between) + [number] * len(own)
    longest = rerank_sizes(index.retriever.trained_window)[1]
    asked = [(token, part.weight) for part in parts for token in part.ids]
    asked = [asked[n] for n in sorted(sorted(range(len(asked)), key=lambda n: asked[n][1])[-longest:])]
    row, weights = (torch.tensor(own, device="cpu") for own in zip(*asked, strict=True))
    received = attention_of(index.retriever, reader, torch.tensor(text + cue, device="cpu"), row, weights.float())
    is_own = np.array(sentence_of) >= 0
    return np.array(sentence_of)[is_own], received[: len(text)].numpy()[is_own]


def _up_to_one(scores: np.ndarray) -> np.ndarray:
    return scores / max(scores.max(), 1e-30)
