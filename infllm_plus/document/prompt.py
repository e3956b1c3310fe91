"""The prompt around a document: tokenized once, then continued with each question as if written in one piece."""

from typing import Any

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.hf.prompts import chat_frame, encode_chat, leading_ids

# Tokens can merge across the join with the question, so this much of the document's end is tokenized again.
REJOINED_CHARACTERS = 512


class PromptFormat:
    """`before`, the document, `joint`, the question, `after`, and any start of the answer."""

    def __init__(self, tokenizer: Any, conv_type: str | None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise UnsupportedModelError(
                "Passages need a fast tokenizer, which reports character offsets. "
                "Set tokenizer_path to a checkpoint that has a tokenizer.json."
            )
        self._tokenizer = tokenizer
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        frame = chat_frame(tokenizer, conv_type)
        self._joint = "\n\n" if frame else "\n\nQuestion: "
        self._before: str = frame[0] if frame else tokenizer.decode(leading_ids(tokenizer))
        self._after = frame[1] if frame else "\nAnswer:"
        self._is_completion = frame is None
        self._trims = encode_chat(tokenizer, "\n x \n", conv_type) == encode_chat(tokenizer, "x", conv_type)

    def encode_document(self, text: str) -> tuple[list[int], list[int]]:
        """The prompt's ids up to the end of `text`, and the character of `text` at which each token starts."""
        message = text.lstrip() if self._trims else text
        ids, starts = self._encode(self._before, message, "")
        return ids, [min(max(start, 0), len(message)) + len(text) - len(message) for start in starts]

    def encode_question(self, text: str, ids: list[int], question: str, answer_prefix: str) -> tuple[int, list[int]]:
        """How many of the document's `ids` stay as they are, and the ids that follow those."""
        closing = self._joint + (question.rstrip() if self._trims else question)
        if self._is_completion and answer_prefix and not answer_prefix[0].isspace():
            answer_prefix = " " + answer_prefix
        if len(text) > REJOINED_CHARACTERS:
            end = text[-REJOINED_CHARACTERS:]
            alone, _ = self._encode("", end, "")
            joined, _ = self._encode("", end + closing, self._after, answer_prefix)
            shared = _shared_length(alone, joined)
            # The excerpt may start inside a word; it stands for the document only where the two agree.
            if shared and ids[-(len(alone) - shared + 1) :] == alone[shared - 1 :]:
                return len(ids) - len(alone) + shared, joined[shared:]
        message = text.lstrip() if self._trims else text
        whole, _ = self._encode(self._before, message + closing, self._after, answer_prefix)
        kept = _shared_length(ids, whole)
        return kept, whole[kept:]

    def _encode(self, before: str, message: str, after: str, reply: str = "") -> tuple[list[int], list[int]]:
        """Ids, and their starts counted from that of `message`. Only the frame can yield a control token."""
        if any(special in message or special in reply for special in self._special):
            pieces = [(before, False), (message, True), (after, False), (reply, True)]
        else:
            pieces = [(before + message + after + reply, False)]
        ids: list[int] = []
        starts: list[int] = []
        offset = -len(before)
        for piece, as_text in pieces:
            encoded = self._tokenizer(
                piece,
                add_special_tokens=False,
                split_special_tokens=as_text,
                return_offsets_mapping=True,
                verbose=False,
            )
            ids += encoded["input_ids"]
            starts += [offset + start for start, _ in encoded["offset_mapping"]]
            offset += len(piece)
        return ids, starts


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
