"""The text of tokens that come one by one. transformers' `TextStreamer` loses a space after a newline."""

from typing import Any

from infllm_plus.text.tokens import encode_text

CONTEXT_TOKENS = 32  # A token changes the text of far fewer tokens before it.


class Detokenizer:
    """Its pieces add up to the text of all the tokens, less the special ones."""

    def __init__(self, tokenizer: Any, follows_text: bool) -> None:
        self._tokenizer = tokenizer
        # Sentencepiece drops the space that opens a text, which a reply needs when it continues another.
        self._after_text = encode_text(tokenizer, "x")
        self._restart(self._after_text if follows_text else [])

    def add(self, token: int) -> str:
        """The new text that no later token can change, by completing a character or taking back a space."""
        self._ids.append(token)
        text = self._decode(self._ids)
        piece = text.rstrip("\ufffd ")[self._sent :]
        self._sent += len(piece)
        if len(self._ids) > 2 * CONTEXT_TOKENS:
            self._forget_early_tokens(text)
        return piece

    def flush(self) -> str:
        """The text that was held back. Later tokens follow it."""
        piece = self._decode(self._ids)[self._sent :]
        self._restart(self._after_text)
        return piece

    def _restart(self, anchor: list[int]) -> None:
        self._anchor, self._anchor_length = anchor, len(self._tokenizer.decode(anchor))
        self._ids: list[int] = []  # The latest only, so that a token costs the same however long the reply is.
        self._sent = 0  # Characters of the text of those.

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(self._anchor + ids, skip_special_tokens=True)[self._anchor_length :]

    def _forget_early_tokens(self, text: str) -> None:
        """Cut where the rest reads as it does in the whole `text`, and so not inside a character."""
        unsent = len(text) - self._sent
        if unsent < 0 or text.endswith("\ufffd"):
            return
        for kept in range(CONTEXT_TOKENS, 2 * CONTEXT_TOKENS):
            ending = self._decode(self._ids[-kept:])
            if len(ending) > unsent and text.endswith(ending):
                self._ids, self._sent = self._ids[-kept:], len(ending) - unsent
                return
