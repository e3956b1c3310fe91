"""The prompt around a document: tokenized once, then continued with each question as if written in one piece."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from infllm_plus.errors import InputError, UnsupportedModelError
from infllm_plus.text.templates import encode_chat
from infllm_plus.text.tokens import Piece, encoder_of, int_array
from infllm_plus.text.transcript import Transcriber

# Tokens can merge across the join with the question, so this much of the document's end is tokenized again.
REJOINED_CHARACTERS = 512


class PromptFormat:
    """The template's opening, the document, the conversation that follows, and any start of the answer."""

    def __init__(self, tokenizer: Any, conv_type: str | None, system: str | None = None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise UnsupportedModelError(
                "Passages need a fast tokenizer, which reports character offsets. "
                "Set tokenizer_path to a checkpoint that has a tokenizer.json."
            )
        self._encoder = encoder_of(tokenizer)
        self.transcriber = Transcriber(tokenizer, conv_type, system)
        self._opening = self.transcriber.transcribe(["x"], has_document=True).opening
        self._trims = encode_chat(tokenizer, "\n x \n", conv_type) == encode_chat(tokenizer, "x", conv_type)
        if system is not None:  # A template with no system role puts that prompt in front, where it shields the text.
            self._trims &= not self.transcriber.template.folds_system

    def encode_document(self, text: str) -> tuple[array, array]:
        """The prompt's ids up to the end of `text`, and the character of `text` at which each token starts."""
        *opening, message = self._up_to_the_end_of(text)
        ids, starts = self._encoder.encode([*opening, message])
        in_place, trimmed = np.asarray(starts), len(text) - len(message.text)
        in_place += trimmed - sum(len(piece.text) for piece in opening)
        in_place.clip(trimmed, out=in_place)  # The opening's tokens stand at the start.
        return ids, starts

    def encode_question(
        self, text: str, ids: Sequence[int], question: str, answer_prefix: str, n_local: int | None = None
    ) -> tuple[int, array]:
        """How many of the document's `ids` stay as they are, and the ids that follow those: at most `n_local`."""
        if self.transcriber.template.is_completion and answer_prefix and not answer_prefix[0].isspace():
            answer_prefix = " " + answer_prefix
        if n_local is None or not self._encoder.is_longer(question.strip() + answer_prefix, n_local):
            pieces = self.transcriber.transcribe([question], has_document=True).pieces
            kept, rest, _ = self.encode_sequel(text, ids, [*pieces, Piece(answer_prefix, is_literal=True)])
            if n_local is None or len(rest) <= n_local:
                return kept, rest
        raise InputError(
            f"The question is too long with its template and answer prefix: the local window holds {n_local:,} tokens. "
            "Shorten it, move its material into the document, or raise n_local."
        )

    def encode_sequel(self, text: str, ids: Sequence[int], pieces: list[Piece]) -> tuple[int, array, array]:
        """How many of the document's `ids` stay before `pieces`, and the rest as `encode` gives it.

        Only the last few can change. The template's opening stays as it was read, whatever it would show today.
        """
        excerpts = [[Piece(text[-REJOINED_CHARACTERS:], is_literal=True)]] * (len(text) > REJOINED_CHARACTERS)
        for before in [*excerpts, self._up_to_the_end_of(text)]:
            (alone, _), (joined, starts) = self._encoder.encode(before), self.encode([*before, *pieces])
            shared = shared_length(alone, joined)
            # An excerpt may start inside a word; it stands for the document only where the two end alike.
            ending = alone[max(shared - 1, 0) :]
            if int_array(ids[-len(ending) :]) == ending and (shared or len(alone) == len(ids)):
                return len(ids) - len(alone) + shared, joined[shared:], starts[shared:]
        return len(ids), *self.encode(pieces)  # The document's end was tokenized by other rules, and is left so.

    def encode(self, pieces: Sequence[Piece]) -> tuple[array, array]:
        """Ids, and the characters at which they start, counted back from the end as negative indices."""
        ids, starts = self._encoder.encode(pieces)
        return ids, int_array(np.asarray(starts) - sum(len(piece.text) for piece in pieces))

    def _up_to_the_end_of(self, text: str) -> list[Piece]:
        return [*self._opening, Piece(text.lstrip() if self._trims else text, is_literal=True)]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest common prefix of two sequences of one type.

    Slices compare at the speed of C, which matters at a million tokens.
    """
    most = min(len(first), len(second))
    if first[:most] == second[:most]:
        return most
    return bisect_left(range(most), True, key=lambda index: first[: index + 1] != second[: index + 1])
