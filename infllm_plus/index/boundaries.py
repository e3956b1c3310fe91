"""Where paragraphs, sentences and lines end, told from token ids, so that a selection can cut its passages there."""

import re
from collections.abc import Callable
from enum import IntEnum
from typing import Any


class Boundary(IntEnum):
    """A greater one is a better place to cut a passage."""

    NONE = 0
    LINE = 1
    SENTENCE = 2
    PARAGRAPH = 3


BoundaryBetween = Callable[[int, int], Boundary]  # For two neighbouring token ids.

_STOP = re.compile(r"""[.!?]["'”’)\]]*(\s*)$""")
_STOP_WITH_NO_SPACE_AFTER = re.compile(r"""[。！？]["”’」』）]*\s*$""")
_BLANK_LINE = re.compile(r"\n\s*\n\s*$")
_MAY_END = re.compile(r"[.!?。！？\n]")


class SentenceBoundaries:
    """Called with two neighbouring token ids, it says what lies between them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._vocabulary = tokenizer, len(tokenizer)
        self._texts: dict[int, str] = {}

    def __call__(self, before: int, after: int) -> Boundary:
        if before not in self._texts:
            self._texts[before] = self._decode(before)
        if not _MAY_END.search(text := self._texts[before]):
            return Boundary.NONE
        if "\n" in text and (_BLANK_LINE.search(text) or self._decode(after).startswith(("\n", "\r"))):
            return Boundary.PARAGRAPH
        if _STOP_WITH_NO_SPACE_AFTER.search(text):
            return Boundary.SENTENCE
        # The next token is decoded in company, since some tokenizers drop the space that a text starts with.
        if (stop := _STOP.search(text)) and (stop[1] or self._decode(before, after)[len(text) :][:1].isspace()):
            return Boundary.SENTENCE
        return Boundary.LINE if "\n" in text else Boundary.NONE

    def _decode(self, *ids: int) -> str:
        """A model may have more embeddings than its tokenizer has tokens."""
        known = [token for token in ids if token < self._vocabulary]
        return self._tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def __deepcopy__(self, memo: dict) -> "SentenceBoundaries":
        return self
