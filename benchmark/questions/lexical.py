"""BM25 with stemming and stop words, for Chinese too."""

import re

import bm25s
import numpy as np
import Stemmer

from benchmark.bm25 import CHINESE
from infllm_plus.errors import InputError

# Most Chinese words have two characters, so each character counts as a word, and so does each pair.
_WORD = f"[{CHINESE}]|[^\\W{CHINESE}]+"
_PAIR = re.compile(f"(?=([{CHINESE}]{{2}}))")


class LexicalIndex:
    """`language` is that of the stemmer and the stop words. Neither touches Chinese."""

    def __init__(self, texts: list[str], language: str) -> None:
        self._stemmer = Stemmer.Stemmer(language)
        # The longer English list has the question words, such as "which" and "did".
        self._stop_words = "en_plus" if language == "english" else language
        if not any(words := self._words(texts)):
            raise InputError("The text has no words for BM25 to rank. Leave bm25 out of --methods.")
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
