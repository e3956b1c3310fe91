"""Cutting token ids into sentences, which are the units that a search scores and returns.

A sequence keeps its ids and not its text, so the cuts are told from how each token is spelt. With no tokenizer the
spelling is unknown, and a "sentence" is a run of `PLAIN_SENTENCE` tokens.
"""

import re
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

LONGEST_SENTENCE = 64  # In tokens. A longer one, or a text with no full stops, is cut at the best place within it.
SHORTEST_SENTENCE = 4  # A shorter one, such as "Mr." or "3.", joins the next.
PLAIN_SENTENCE = 16


class Boundary(IntEnum):
    """What lies between two tokens. A greater one is a better place to cut."""

    INSIDE_A_WORD = 1
    WORD = 2
    CLAUSE = 3
    LINE = 4
    SENTENCE = 5
    PARAGRAPH = 6


_CLOSERS = r"""["'”’)\]」』）]*"""
_SPELLINGS = {
    "ends_in_stop": re.compile(rf"[.!?]{_CLOSERS}$"),
    "ends_sentence": re.compile(rf"(?:[.!?]{_CLOSERS}\s+|[。！？।؟]{_CLOSERS}\s*)$"),
    "ends_clause": re.compile(r"[,;:，、；：]\s*$"),
    "ends_line": re.compile(r"\n\s*$"),
    "ends_paragraph": re.compile(r"\n\s*\n\s*$"),
    "only_closes": re.compile(rf"^(?=.){_CLOSERS}$"),
    "starts_with_space": re.compile(r"^\s"),
    "starts_with_newline": re.compile(r"^[ \t]*[\r\n]"),
    "is_carriage_return": re.compile(r"\A\r\Z"),
}
_TRAITS = np.dtype([(name, bool) for name in _SPELLINGS])


class Spelling:
    """What a tokenizer's ids stand for. Each id is looked at when it first occurs, so tokens may be added later."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._letter = self.ids_of("x")[-1:]
        self._traits: dict[int, tuple[bool, ...]] = {}  # For each id, which of `_SPELLINGS` its text matches.

    def ids_of(self, text: str) -> list[int]:
        """Only for our own words, since a control token in a user's text would be taken as one."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def texts(self, runs: list[list[int]]) -> list[str]:
        """The text of each run of ids, without control tokens, whose names are no words of the text.

        A model may have more embeddings than its tokenizer has tokens.
        """
        if self.tokenizer.is_fast:  # Its backend skips unknown ids, and decodes a batch in one call.
            return self.tokenizer.backend_tokenizer.decode_batch(runs, skip_special_tokens=True)
        size = len(self.tokenizer)
        return [
            self.tokenizer.decode([token for token in run if token < size], skip_special_tokens=True) for run in runs
        ]

    def boundaries(self, ids: np.ndarray) -> np.ndarray:
        """The `Boundary` before each of `ids` and after the last, [tokens + 1]. The two ends count as paragraphs."""
        traits = self._traits_of(ids)
        # A carriage return that is a token of its own is passed over, so that CRLF is cut where a line feed is.
        kept = np.flatnonzero(~(traits["is_carriage_return"] & np.roll(traits["starts_with_newline"], -1)))
        before, after = traits[kept[:-1]], traits[kept[1:]]
        has_stopped = before["ends_in_stop"] | (before["only_closes"] & np.roll(before["ends_in_stop"], 1))
        # A sentence keeps the line breaks after it, so that passages which are joined again stay apart.
        ends_line = before["ends_line"] & ~after["starts_with_newline"]
        is_blank_line = before["ends_paragraph"] | (before["starts_with_newline"] & np.roll(before["ends_line"], 1))
        ends_sentence = before["ends_sentence"] | (has_stopped & after["starts_with_space"])
        kinds = {
            Boundary.PARAGRAPH: ends_line & is_blank_line,
            Boundary.SENTENCE: (ends_sentence & ~after["starts_with_newline"])
            | (ends_line & np.roll(ends_sentence, 1)),
            Boundary.LINE: ends_line,
            Boundary.CLAUSE: before["ends_clause"],
            Boundary.WORD: after["starts_with_space"],
        }
        inner = np.full(max(0, len(ids) - 1), Boundary.INSIDE_A_WORD)
        inner[kept[:-1]] = np.select(list(kinds.values()), list(kinds), Boundary.INSIDE_A_WORD)
        return np.pad(inner, 1, constant_values=Boundary.PARAGRAPH).astype(np.int8)

    def character_start(self, ids: np.ndarray, cut: int) -> int:
        """The last place up to `cut` that splits no character. Byte-level tokenizers spell some with four tokens."""
        places = range(cut, cut - 4, -1)
        texts = self.texts([ids[place : place + 4].tolist() for place in places])
        return next((place for place, text in zip(places, texts, strict=True) if text[:1] != "\ufffd"), cut)

    def _traits_of(self, ids: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(ids, return_inverse=True)
        new = [token for token in distinct.tolist() if token not in self._traits]
        # Each is decoded after a letter, since some tokenizers drop the space that a text starts with.
        letter, *texts = self.texts([self._letter, *([*self._letter, token] for token in new)])
        for token, text in zip(new, texts, strict=True):
            self._traits[token] = tuple(bool(pattern.search(text[len(letter) :])) for pattern in _SPELLINGS.values())
        return np.array([self._traits[token] for token in distinct.tolist()], _TRAITS)[places]

    def __deepcopy__(self, memo: dict) -> "Spelling":
        return self


@lru_cache(maxsize=4)
def spelling_of(tokenizer: Any) -> Spelling:
    return Spelling(tokenizer)


def cut_sentences(ids: np.ndarray, spelling: Spelling | None) -> tuple[np.ndarray, np.ndarray]:
    """The first token of each sentence, and whether that sentence opens a paragraph. Both are [sentences]."""
    if spelling is None:
        starts = np.arange(0, len(ids), PLAIN_SENTENCE)
        return starts, np.zeros(len(starts), bool)
    kinds, edges = spelling.boundaries(ids), [0]
    for edge in np.flatnonzero(kinds >= Boundary.SENTENCE)[1:].tolist():
        while edge - edges[-1] > LONGEST_SENTENCE:
            cut = _best_cut(kinds, edges[-1], edge)
            edges.append(cut if kinds[cut] > Boundary.INSIDE_A_WORD else spelling.character_start(ids, cut))
        if edge - edges[-1] >= SHORTEST_SENTENCE or kinds[edge] == Boundary.PARAGRAPH:
            edges.append(edge)
    starts = np.array([start for start, stop in pairwise(edges) if start < min(stop, len(ids))], int)
    return starts, kinds[starts] == Boundary.PARAGRAPH


def _best_cut(kinds: np.ndarray, start: int, stop: int) -> int:
    """Where to end a part of the long sentence from `start` to `stop`: at its last boundary of the best kind."""
    margin = LONGEST_SENTENCE // 4  # Neither part should be a scrap.
    last = min(start + LONGEST_SENTENCE, stop - margin)
    return last - int(kinds[start + margin : last + 1][::-1].argmax())
