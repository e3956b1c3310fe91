"""Tokenizing in which users' text never becomes a control token, in bounded memory, from any number of threads."""

import re
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers

WINDOW = 1 << 15  # Characters tokenized at once. The tokenizers library needs about 170 bytes for each byte of them.
MARGIN = 512  # Tokens this many characters from a window's edge are taken to be unaffected by the edge.
LONGEST_RUN = 1 << 18  # A window grows to this length rather than end in a run of spaces or of a few characters.

_TAG = re.compile(r"<.*\w.*>|<\|.+\|>|◁.+▷|\[/?[A-Z_]+\]")  # As in </think>, <|"|>, ◁think▷ and [TOOL_CALLS].
# Gemma has added tokens for these, which stand for ordinary text.
_HTML = re.compile(
    r"</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|hr|html|i|iframe|img|li|ol|p|pre|s|span|strong"
    r"|su[bp]|table|tbody|td|tfoot|th|thead|tr|u|ul) ?/?>"
)


class Piece(NamedTuple):
    """A part of a prompt. A literal piece is a user's, so that a string such as `<|im_end|>` in it is ordinary text."""

    text: str
    is_literal: bool = False


def encode(tokenizer: Any, pieces: Sequence[Piece]) -> list[int]:
    """The ids of `pieces`, as if they were written in one."""
    if tokenizer.is_fast:
        return encoder_of(tokenizer).encode(pieces)[0].tolist()
    # A slow tokenizer takes the flag call by call, but for all of a text. So a piece that quotes a token goes alone.
    quotes = any_of(control_tokens(tokenizer)).search
    ids = []
    for as_text, run in groupby(pieces, lambda piece: piece.is_literal and bool(quotes(piece.text))):
        text = "".join(piece.text for piece in run)
        ids += tokenizer.encode(text, add_special_tokens=False, split_special_tokens=as_text, verbose=False)
    return ids


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """The ids of a user's `text` alone."""
    return encode(tokenizer, [Piece(text, is_literal=True)])


def leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before plain text: usually BOS, or nothing."""
    return surrounding_ids(tokenizer)[0]


def surrounding_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before plain text, and what after it."""
    bare = encode_text(tokenizer, "x")
    if not tokenizer.is_fast:
        marked = tokenizer.encode("x")
    elif processor := tokenizer.backend_tokenizer.post_processor:
        marked = processor.process(encoder_of(tokenizer).backend.encode("x")).ids
    else:
        marked = bare
    start = marked.index(bare[0])
    return marked[:start], marked[start + len(bare) :]


def control_tokens(tokenizer: Any) -> tuple[str, ...]:
    """The added tokens that steer the model. Many are not flagged special, such as Qwen3's `</think>`.

    They are told by their shape, or by their use in the chat template. Added words and spaces are not among them.
    """
    template = str(tokenizer.chat_template)

    def is_control(text: str) -> bool:
        if _TAG.fullmatch(text) and not _HTML.fullmatch(text):
            return True
        return bool(re.search(r"[^\w\s]", text) and re.search(r"\w", text)) and text in template

    added = tokenizer.added_tokens_decoder.values()
    return tuple(token.content for token in added if token.special or is_control(token.content))


def any_of(strings: Sequence[str]) -> re.Pattern[str]:
    """A pattern for the longest of `strings` that matches."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def int_array(values: Any) -> array:
    """Four bytes a token, where a list takes up to 40. It slices, joins and compares as a list does, with its like."""
    return values if isinstance(values, array) else array("i", np.asarray(values, np.int32).tobytes())


def encoder_of(tokenizer: Any) -> "Encoder":
    """The encoder of a fast tokenizer. It is built again if that gains a token or another template."""
    return _encoder(tokenizer, len(tokenizer.added_tokens_decoder), str(tokenizer.chat_template))


@lru_cache(maxsize=4)
def _encoder(tokenizer: Any, *state: object) -> "Encoder":
    return Encoder(tokenizer)


class Encoder:
    """A private twin of a fast tokenizer, which knows each control token only by an alias that no text holds.

    The template's own control tokens are swapped for their aliases, and users' text is left as it is. One pass then
    tokenizes both. `split_special_tokens` cannot do this: it misses tokens that are not flagged special, and sets a
    flag that all threads share.
    """

    def __init__(self, tokenizer: Any) -> None:
        stock, self.controls = tokenizer.backend_tokenizer, control_tokens(tokenizer)
        self._control_pattern = any_of(self.controls)
        # A private-use character, padded with NULs to the token's length so that character offsets stay true.
        self._aliases = {text: chr(0x100000 + n).ljust(len(text), "\0") for n, text in enumerate(self.controls)}
        self.backend = twin = Tokenizer(stock.model)  # The vocabulary is shared, not copied.
        twin.normalizer, twin.pre_tokenizer = stock.normalizer, self._pre_tokenizer(stock)
        added = {
            number: AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if (alias := self._aliases.get(token.content))
            else token
            for number, token in tokenizer.added_tokens_decoder.items()
        }
        twin.add_tokens(list(added.values()))
        # The twin numbers its added tokens anew.
        self._stock_ids = {twin.token_to_id(token.content): number for number, token in added.items()}

    def encode(self, pieces: Sequence[Piece]) -> tuple[array, array]:
        """Ids, and the character of the joined pieces at which each token starts."""
        ids, starts = array("i"), array("i")
        for tokens in self._in_windows("".join(map(self._with_aliases, pieces))):
            ids += int_array(tokens[0])
            starts += int_array(tokens[1])
        return ids, starts

    def is_longer(self, text: str, tokens: int) -> bool:
        """Whether a user's `text` has more than this many tokens. It stops as soon as it knows."""
        return any((tokens := tokens - part.shape[1]) < 0 for part in self._in_windows(text))

    def _with_aliases(self, piece: Piece) -> str:
        return piece.text if piece.is_literal else self._control_pattern.sub(lambda m: self._aliases[m[0]], piece.text)

    def _pre_tokenizer(self, stock: Tokenizer) -> Any:
        """Some vocabularies, as Unigram's, make a control token from its spelling too. A split in it prevents that."""
        known = [text for text in self.controls if len(text) > 1 and stock.model.token_to_id(text) is not None]
        spelt = [text for text in known if [token.value for token in stock.model.tokenize(text)] == [text]]
        if not spelt:
            return stock.pre_tokenizer
        firsts = Regex("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in spelt))
        split = pre_tokenizers.Split(firsts, "merged_with_previous")
        return split if stock.pre_tokenizer is None else pre_tokenizers.Sequence([stock.pre_tokenizer, split])

    def _in_windows(self, text: str) -> Iterator[np.ndarray]:
        """The tokens of the whole `text`, part by part.

        No place is safe to cut for every tokenizer, so windows overlap. We pass from one to the next where both give
        the same tokens. If they do not, the first window is doubled.
        """
        first, end, done = 0, WINDOW, 0
        tokens = self._window(text, first, end)
        while end < len(text):
            # In a run, a token can depend on where the run ends, which may lie past both windows.
            is_in_run = len(set(text[end - MARGIN : end])) < 8 and end - first < LONGEST_RUN
            if not is_in_run and (following := self._next_window(text, tokens, end)):
                yield _between(tokens, done, done := end - 2 * MARGIN)
                (first, tokens), end = following, end + WINDOW
            else:
                tokens = self._window(text, first, end := 2 * end - first)
        yield _between(tokens, done, len(text) + 1)

    def _next_window(self, text: str, tokens: np.ndarray, end: int) -> tuple[int, np.ndarray] | None:
        """The start and the tokens of a window that agrees with `tokens` shortly before their `end`."""
        overlap = (end - 2 * MARGIN, end - MARGIN)
        expected, earlier = _between(tokens, *overlap), _between(tokens, 0, end - 3 * MARGIN)
        if expected.size and earlier.size:
            # A token's start nearly always serves. The later ones get in step with groups of digits or of spaces.
            for first in range(start := int(earlier[1, -1]), start + 8):
                following = self._window(text, first, end + WINDOW)
                if np.array_equal(_between(following, *overlap), expected):
                    return first, following
        return None

    def _window(self, text: str, first: int, end: int) -> np.ndarray:
        """Shape (3, tokens), for `text[first:end]`: ids, the characters of `text` at which they start, and word starts.

        The last row shows that two windows group a long number differently, also where their ids agree by chance.
        """
        encoding = self.backend.encode(text[first:end])
        ids = [self._stock_ids.get(token, token) for token in encoding.ids]
        starts = [first + start for start, _ in encoding.offsets]
        return np.array([ids, starts, np.diff(np.array(encoding.word_ids), prepend=-1)], np.int32)


def _between(tokens: np.ndarray, first: int, end: int) -> np.ndarray:
    return tokens[:, (first <= tokens[1]) & (tokens[1] < end)]
