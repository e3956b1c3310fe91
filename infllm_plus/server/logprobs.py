"""A token's log-probability under the model itself, before any penalty or temperature, and its spelling."""

import re
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from infllm_plus.generation import request
from infllm_plus.text.tokens import encode_text

_LEAST = -9999.0  # The protocol's stand-in for minus infinity, which JSON lacks.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Logprob(NamedTuple):
    token: str
    logprob: float
    bytes: list[int]  # A token may hold only part of a character.


class Logprobs:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Sentencepiece drops the space that opens a text, so each token is decoded after another.
        self._anchor = encode_text(tokenizer, "x")
        self._anchor_length = len(tokenizer.decode(self._anchor))

    def of(self, scored: request.Logprob) -> list[Logprob]:
        """That of the token, and then those of the likeliest tokens."""
        return [self._entry(token, max(logprob, _LEAST)) for token, logprob in [scored[:2], *scored.top]]

    def _entry(self, token: int, logprob: float) -> Logprob:
        text = self._tokenizer.decode([*self._anchor, token], clean_up_tokenization_spaces=False)[self._anchor_length :]
        if "\ufffd" in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch(r"<0x(\w\w)>", piece):
                return Logprob(text, logprob, [int(byte[1], 16)])
            if set(piece) <= _BYTE_OF.keys():
                return Logprob(text, logprob, [_BYTE_OF[character] for character in piece])
        return Logprob(text, logprob, list(text.encode()))
