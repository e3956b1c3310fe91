"""Each token's text and bytes, for log-probabilities."""

import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from infllm_plus.text.tokens import encode_text

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Spellings(dict[int, tuple[str, bytes]]):
    """Filled as tokens are asked for. The bytes matter where a token holds only part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Sentencepiece drops the space that opens a text, so each token is decoded after another.
        self._anchor = encode_text(tokenizer, "x")
        self._anchor_length = len(tokenizer.decode(self._anchor))

    def __missing__(self, token: int) -> tuple[str, bytes]:
        text = self._tokenizer.decode([*self._anchor, token], clean_up_tokenization_spaces=False)[self._anchor_length :]
        spelt = text.encode()
        if "\ufffd" in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch(r"<0x(\w\w)>", piece):
                spelt = bytes.fromhex(byte[1])
            elif set(piece) <= _BYTE_OF.keys():
                spelt = bytes(_BYTE_OF[character] for character in piece)
        return self.setdefault(token, (text, spelt))
