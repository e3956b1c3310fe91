"""The prompt around a document: tokenized once, then continued with each question as if written in one piece."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.text.messages import turns
from infllm_plus.text.reply_formats import answer_opening
from infllm_plus.text.templates import Options, merged_options
from infllm_plus.text.tokens import Piece, encoder_of, int_array
from infllm_plus.text.transcript import Transcriber, Transcript

# Tokens can merge across the join with the question, so this much of the document's end is tokenized again.
REJOINED_CHARACTERS = 512


class ChatPrompt(NamedTuple):
    """A conversation's tokens. `starts[i]` is the character of `transcript.text` at which `ids[i]` starts.

    `transcript.places` says where each message stands in that text, and `transcript.cue` is for `ReplyParser`.
    """

    ids: array
    starts: array
    transcript: Transcript

    def token_at(self, character: int) -> int:
        """The first token that holds part of this character."""
        index = max(0, bisect_right(self.starts, character) - 1)
        return bisect_left(self.starts, self.starts[index])

    @property
    def question_start(self) -> int:
        """The first token of the last message that has any text."""
        places = self.transcript.places
        return self.token_at(places[max(places)].start) if places else 0


class PromptFormat:
    """The template's opening, the document, the conversation that follows, and any start of the answer."""

    def __init__(
        self,
        tokenizer: Any,
        conv_type: str | None,
        system: str | None = None,
        options: Options | None = None,
        now: datetime | None = None,
    ) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise UnsupportedModelError(
                "Passages need a fast tokenizer, which reports character offsets. "
                "Set tokenizer_path to a checkpoint that has a tokenizer.json."
            )
        self.tokenizer, self.conv_type, self.system, self.options = tokenizer, conv_type, system, dict(options or {})
        self._encoder = encoder_of(tokenizer)
        self.transcriber = Transcriber(tokenizer, conv_type, system, self.options, now)
        self.template = self.transcriber.template
        self.template.warn_of_unused_options()
        self.opening = self.transcriber.transcribe(turns("x"), has_document=True).opening
        self._trims = self.transcriber.trims()

    def varied(self, system: str | None, options: Options | None) -> "PromptFormat":
        """Under this system prompt, if it is not None, and with these options over its own."""
        system, options = self.system if system is None else system, merged_options(self.options, options)
        if (system, options) == (self.system, self.options):
            return self
        return PromptFormat(self.tokenizer, self.conv_type, system, options, self.template.now)

    def answer_pieces(self, cue: str, answer_prefix: str) -> tuple[Piece, Piece]:
        """What takes a prompt that ends in `cue` past any reasoning, and then the answer's first words, if given."""
        if self.template.is_completion and answer_prefix and not answer_prefix[0].isspace():
            answer_prefix = " " + answer_prefix
        return Piece(answer_opening(self.tokenizer, cue) if answer_prefix else ""), Piece(answer_prefix, True)

    def encode_document(self, text: str) -> tuple[array, array]:
        """The prompt's ids up to the end of `text`, and the character of `text` at which each token starts."""
        *opening, message = self._up_to_the_end_of(text)
        ids, starts = self._encoder.encode([*opening, message])
        in_place, trimmed = np.asarray(starts), len(text) - len(message.text)
        in_place += trimmed - sum(len(piece.text) for piece in opening)
        in_place.clip(trimmed, out=in_place)  # The opening's tokens stand at the start.
        return ids, starts

    def encode_extension(self, text: str, ids: array, starts: array, more: str) -> tuple[int, array, array]:
        """`encode_document(text + more)`, given that of `text`, and how many of the `ids` stay as they are."""
        kept, new_ids, from_the_end = self.encode_sequel(text, ids, [Piece(more, is_literal=True)])
        new_starts = (np.asarray(from_the_end) + len(text) + len(more)).clip(starts[0])
        return kept, ids[:kept] + new_ids, starts[:kept] + int_array(new_starts)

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
        return [*self.opening, Piece(text.lstrip() if self._trims else text, is_literal=True)]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest common prefix of two sequences of one type.

    Slices compare at the speed of C, which matters at a million tokens.
    """
    most = min(len(first), len(second))
    if first[:most] == second[:most]:
        return most
    return bisect_left(range(most), True, key=lambda index: first[: index + 1] != second[: index + 1])
