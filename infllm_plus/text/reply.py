"""From the generated tokens to the answer's text, whole or as it comes."""

from collections.abc import Callable
from typing import Any

from infllm_plus.text.tokens import encode_text

CONTEXT_TOKENS = 32  # A token changes the text of far fewer tokens before it.


class ReplyDecoder:
    """The reply ends before `stop`, if there is one."""

    def __init__(self, tokenizer: Any, follows_text: bool, stop: str | None = None) -> None:
        self._tokenizer, self.stop = tokenizer, stop
        # Sentencepiece drops the space that opens a text, which a reply needs when it continues an answer prefix.
        self._anchor = encode_text(tokenizer, "x") if follows_text else []
        self._anchor_length = len(tokenizer.decode(self._anchor))

    def decode(self, ids: list[int]) -> str:
        text = self._whole(ids)
        return text.partition(self.stop)[0] if self.stop else text

    def settled(self, ids: list[int]) -> str:
        """What no later token can change: it may complete a character or the stop, or take back a space."""
        text, stop = self.decode(ids), self.stop or ""
        begun = next((stop[:length] for length in range(len(stop), 0, -1) if text.endswith(stop[:length])), "")
        return text.removesuffix(begun).rstrip("\ufffd ")

    def has_stopped(self, ids: list[int]) -> bool:
        return self.stop is not None and self.stop in self._whole(ids)

    def _whole(self, ids: list[int]) -> str:
        return self._tokenizer.decode(self._anchor + ids, skip_special_tokens=True)[self._anchor_length :]


class ReplyStreamer:
    """A streamer for `generate()` whose pieces add up to the answer. `TextStreamer` loses a space after a newline."""

    def __init__(self, decoder: ReplyDecoder, callback: Callable[[str], object]) -> None:
        self._decoder, self._callback = decoder, callback
        self._has_prompt = False
        self._pieces: list[str] = []
        self._ids: list[int] = []  # The latest only, so that a token costs the same however long the reply is.
        self._sent_length = 0  # Of the text of those.

    @property
    def sent(self) -> str:
        return "".join(self._pieces)

    def put(self, tokens: Any) -> None:
        if not self._has_prompt:  # It comes first.
            self._has_prompt = True
            return
        self._ids += tokens.flatten().tolist()
        self._send(self._decoder.settled(self._ids))
        if len(self._ids) > 2 * CONTEXT_TOKENS and not self._decoder.has_stopped(self._ids):
            self._forget_early_tokens()

    def end(self) -> None:
        self._send(self._decoder.decode(self._ids))

    def _send(self, text: str) -> None:
        if piece := text[self._sent_length :]:
            self._sent_length = len(text)
            self._pieces.append(piece)
            self._callback(piece)

    def _forget_early_tokens(self) -> None:
        """Cut where the rest reads as it does in the whole, and so not inside a character."""
        text = self._decoder.decode(self._ids)
        unsent = len(text) - self._sent_length
        if unsent < 0 or text.endswith("\ufffd"):
            return
        for kept in range(CONTEXT_TOKENS, 2 * CONTEXT_TOKENS):
            ending = self._decoder.decode(self._ids[-kept:])
            if len(ending) > unsent and text.endswith(ending):
                self._ids, self._sent_length = self._ids[-kept:], len(ending) - unsent
                return
