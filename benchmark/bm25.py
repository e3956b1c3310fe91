"""The baseline: BM25 with stemming and stop words, for Chinese too, and its passages within a budget of tokens."""

import re
from collections.abc import Sequence
from typing import Any

import bm25s
import numpy as np
import Stemmer

from infllm_plus.errors import InputError

PASSAGE_TOKENS = 128
CHINESE = r"\u3400-\u9fff"  # Its characters, for use between brackets in a pattern.
# Most Chinese words have two characters, so each character counts as a word, and so does each pair.
_WORD = f"[{CHINESE}]|[^\\W{CHINESE}]+"
_PAIR = re.compile(f"(?=([{CHINESE}]{{2}}))")
Span = tuple[int, int]


class LexicalIndex:
    """`language` is that of the stemmer and the stop words. Neither touches Chinese."""

    def __init__(self, texts: list[str], language: str = "english") -> None:
        self._stemmer = Stemmer.Stemmer(language)
        # The longer English list has the question words, such as "which" and "did".
        self._stop_words = "en_plus" if language == "english" else language
        if not any(words := self._words(texts)):
            raise InputError("The text has no words for BM25 to rank. Leave BM25 out for it.")
        self._bm25 = bm25s.BM25()
        self._bm25.index(words, show_progress=False)
        self.nbytes = sum(self._bm25.scores[part].nbytes for part in ("data", "indices", "indptr"))

    def scores(self, question: str) -> np.ndarray:
        return self._bm25.get_scores_from_ids(self._bm25.get_tokens_ids(self._words([question])[0]))

    def _words(self, texts: list[str]) -> list[list[str]]:
        stems = bm25s.tokenize(
            texts,
            token_pattern=_WORD,
            stopwords=self._stop_words,
            stemmer=self._stemmer,
            return_ids=False,
            show_progress=False,
        )
        return [own + _PAIR.findall(text) for own, text in zip(stems, texts, strict=True)]


class Passages:
    """Those of `ids` from the token `first` on. A small `budget` shortens them, so that several fit."""

    def __init__(self, tokenizer: Any, ids: list[int], first: int, budget: int) -> None:
        size = max(2, min(PASSAGE_TOKENS, budget // 4))
        # They overlap by half, so that a fact on the edge of one lies whole in another.
        self._spans = [(start, min(start + size, len(ids))) for start in range(first, len(ids), size // 2)]
        self._index = LexicalIndex([tokenizer.decode(ids[slice(*span)]) for span in self._spans])

    def best_for(self, question: str, budget: int) -> list[Span]:
        ranks = np.argsort(-self._index.scores(question), kind="stable")
        return best_passages([self._spans[rank] for rank in ranks], budget)


def best_passages(ranked: Sequence[Span], budget: int) -> list[Span]:
    """The leading passages whose union has at most `budget` tokens."""
    taken: set[int] = set()
    for count, span in enumerate(ranked):
        taken.update(range(*span))
        if len(taken) > budget:
            return list(ranked[:count])
    return list(ranked)


def tokens_in(ids: list[int], spans: Sequence[Span]) -> list[int]:
    """In their original order, each once."""
    return [ids[position] for position in sorted({position for span in spans for position in range(*span)})]
