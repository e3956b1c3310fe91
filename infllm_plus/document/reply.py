"""From the generated tokens to the answer's text, whole or as it comes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from infllm_plus.hf.prompts import encode_text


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
        self._ids: list[int] | None = None
        self.sent = ""

    def put(self, tokens: Tensor) -> None:
        if self._ids is None:  # The prompt comes first.
            self._ids = []
            return
        self._ids += tokens.flatten().tolist()
        self._send(self._decoder.settled(self._ids))

    def end(self) -> None:
        self._send(self._decoder.decode(self._ids or []))

    def _send(self, text: str) -> None:
        if piece := text[len(self.sent) :]:
            self.sent = text
            self._callback(piece)
