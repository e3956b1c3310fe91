"""The lexical baseline's choice of passages, by BM25 and within a budget of tokens."""

from collections.abc import Sequence
from typing import Any

import bm25s

from infllm_plus.errors import InputError

PASSAGE_TOKENS = 128
CHINESE = r"\u3400-\u9fff"  # Its characters, for use between brackets in a pattern.
# Chinese has no spaces, so each of its characters counts as a word.
_WORD = rf"[{CHINESE}]|[^\W{CHINESE}]{{2,}}"
Span = tuple[int, int]


class Passages:
    """Those of `ids` from the token `first` on. A small `budget` shortens them, so that several fit."""

    def __init__(self, tokenizer: Any, ids: list[int], first: int, budget: int) -> None:
        size = max(2, min(PASSAGE_TOKENS, budget // 4))
        # They overlap by half, so that a fact on the edge of one lies whole in another.
        self._spans = [(start, min(start + size, len(ids))) for start in range(first, len(ids), size // 2)]
        words = _words([tokenizer.decode(ids[slice(*span)]) for span in self._spans])
        if not any(words):
            raise InputError("The text has no words for BM25 to rank. Leave BM25 out for it.")
        self._index = bm25s.BM25()
        self._index.index(words, show_progress=False)

    def best_for(self, question: str, budget: int) -> list[Span]:
        ranks, _ = self._index.retrieve(_words([question]), k=len(self._spans), show_progress=False)
        return best_passages([self._spans[rank] for rank in ranks[0]], budget)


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


def _words(texts: list[str]) -> list[list[str]]:
    return bm25s.tokenize(texts, token_pattern=_WORD, stopwords="en", return_ids=False, show_progress=False)
