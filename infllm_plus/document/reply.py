"""From the generated tokens to the answer's text, whole or as it comes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from infllm_plus.hf.prompts import encode_text


class ReplyDecoder:
    def __init__(self, tokenizer: Any, follows_text: bool) -> None:
        self._tokenizer = tokenizer
        # Sentencepiece drops the space that opens a text, which a reply needs when it continues an answer prefix.
        self._anchor = encode_text(tokenizer, "x") if follows_text else []
        self._anchor_length = len(tokenizer.decode(self._anchor))

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(self._anchor + ids, skip_special_tokens=True)[self._anchor_length :]


class ReplyStreamer:
    """A streamer for `generate()` whose pieces add up to the answer. `TextStreamer` loses a space after a newline."""

    def __init__(self, decoder: ReplyDecoder, callback: Callable[[str], object]) -> None:
        self._decoder, self._callback = decoder, callback
        self._ids: list[int] | None = None
        self._sent = 0

    def put(self, tokens: Tensor) -> None:
        if self._ids is None:  # The prompt comes first.
            self._ids = []
            return
        self._ids += tokens.flatten().tolist()
        # The next token may complete a character, or take back a space.
        self._send(self._decoder.decode(self._ids).rstrip("\ufffd "))

    def end(self) -> None:
        self._send(self._decoder.decode(self._ids or []))

    def _send(self, text: str) -> None:
        if piece := text[self._sent :]:
            self._sent = len(text)
            self._callback(piece)
