"""The prompt around a document: tokenized once, then continued with each question as if written in one piece."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.text.templates import encode_chat
from infllm_plus.text.transcript import Piece, Transcriber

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
        self._tokenizer = tokenizer
        self.transcriber = Transcriber(tokenizer, conv_type, system)
        self._opening = self.transcriber.transcribe(["x"], has_document=True).opening
        self._trims = encode_chat(tokenizer, "\n x \n", conv_type) == encode_chat(tokenizer, "x", conv_type)
        if system is not None:  # A template with no system role puts that prompt in front, where it shields the text.
            self._trims &= not self.transcriber.template.folds_system

    def encode_document(self, text: str) -> tuple[list[int], list[int]]:
        """The prompt's ids up to the end of `text`, and the character of `text` at which each token starts."""
        message = text.lstrip() if self._trims else text
        ids, starts = self.encode([*self._opening, Piece(message, is_literal=True)])
        return ids, [min(max(start + len(message), 0), len(message)) + len(text) - len(message) for start in starts]

    def encode_question(self, text: str, ids: list[int], question: str, answer_prefix: str) -> tuple[int, list[int]]:
        """How many of the document's `ids` stay as they are, and the ids that follow those."""
        if self.transcriber.template.is_completion and answer_prefix and not answer_prefix[0].isspace():
            answer_prefix = " " + answer_prefix
        pieces = self.transcriber.transcribe([question], has_document=True).pieces
        return self.encode_sequel(text, ids, [*pieces, Piece(answer_prefix, is_literal=True)])[:2]

    def encode_sequel(self, text: str, ids: list[int], pieces: list[Piece]) -> tuple[int, list[int], list[int]]:
        """How many of the document's `ids` stay before `pieces`, and the rest as `encode` gives it."""
        if len(text) > REJOINED_CHARACTERS:
            end = Piece(text[-REJOINED_CHARACTERS:], is_literal=True)
            alone, _ = self.encode([end])
            joined, starts = self.encode([end, *pieces])
            shared = shared_length(alone, joined)
            # The excerpt may start inside a word; it stands for the document only where the two agree.
            if shared and ids[-(len(alone) - shared + 1) :] == alone[shared - 1 :]:
                return len(ids) - len(alone) + shared, joined[shared:], starts[shared:]
        message = Piece(text.lstrip() if self._trims else text, is_literal=True)
        whole, starts = self.encode([*self._opening, message, *pieces])
        kept = shared_length(ids, whole)
        return kept, whole[kept:], starts[kept:]

    def encode(self, pieces: Sequence[Piece]) -> tuple[list[int], list[int]]:
        """Ids, and the characters at which they start, counted back from the end as negative indices."""

        def must_stand_apart(piece: Piece) -> bool:
            return piece.is_literal and bool(self.transcriber.special_strings.search(piece.text))

        ids: list[int] = []
        starts: list[int] = []
        offset = -sum(len(piece.text) for piece in pieces)
        for as_text, run in groupby(pieces, must_stand_apart):
            text = "".join(piece.text for piece in run)
            encoded = self._tokenizer(
                text, add_special_tokens=False, split_special_tokens=as_text, return_offsets_mapping=True, verbose=False
            )
            ids += encoded["input_ids"]
            starts += [offset + start for start, _ in encoded["offset_mapping"]]
            offset += len(text)
        return ids, starts


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest common prefix. Slices compare at the speed of C, which matters at a million tokens."""
    most = min(len(first), len(second))
    if first[:most] == second[:most]:
        return most
    return bisect_left(range(most), True, key=lambda index: first[: index + 1] != second[: index + 1])
