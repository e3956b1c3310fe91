"""A baseline's selection: rank overlapping windows of the text, and take the best until the budget is spent."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from benchmark.bm25 import Span
from benchmark.questions.measures import Retrieval
from benchmark.questions.product import Content, in_characters, passages_of
from infllm_plus.question_sets.texts import SEPARATOR

_OVERLAPS = 3  # Each token lies in this many windows, so evidence on the edge of one is in the middle of another.


class Index(Protocol):
    nbytes: int

    def scores(self, question: str) -> np.ndarray:
        """One for each of the texts that the index was made from."""


class WindowRetriever:
    """`scope` is the range of tokens to choose from, and `size` a window's length in tokens."""

    def __init__(self, content: Content, scope: Span, size: int, make_index: Callable[[list[str]], Index]) -> None:
        (first, end), self._content = scope, content
        self._windows = [(start, min(start + size, end)) for start in range(first, end, max(1, size // _OVERLAPS))]
        self.index = make_index([content.text[slice(*in_characters(content, window))] for window in self._windows])

    def retrieve(self, question: str, budgets: Sequence[int], most: int) -> tuple[Retrieval, str]:
        """Also gives the passages of the best `most` tokens as one text, in their own order, for a model to read."""
        ranked = [self._windows[number] for number in np.argsort(-self.index.scores(question), kind="stable")]
        selected = {n: [in_characters(self._content, span) for span in fill_budget(ranked, n)] for n in budgets}
        passages = passages_of(self._content, fill_budget(ranked, most))
        excerpt = SEPARATOR.join(self._content.text[start:end].strip() for start, end in sorted(passages))
        return Retrieval(selected, passages[0]), excerpt


def fill_budget(ranked: Sequence[Span], budget: int) -> list[Span]:
    """The leading windows, whose union has exactly `budget` tokens if there are as many. The last keeps its middle."""
    taken: set[int] = set()
    spans = []
    for start, end in ranked:
        middle = (start + end - 1) / 2
        middle_first = sorted((at for at in range(start, end) if at not in taken), key=lambda at: abs(at - middle))
        if new := middle_first[: budget - len(taken)]:
            taken.update(new)
            spans.append((min(new), max(new) + 1))
        if len(taken) == budget:
            break
    return spans
