"""Tokenizing that never lets a user's text become a control token."""

from typing import Any


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """The ids of `text` alone. A string such as `<|im_end|>` in it stays ordinary text."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before plain text: usually BOS, or nothing."""
    bare, marked = encode_text(tokenizer, "x"), tokenizer.encode("x")
    return marked[: marked.index(bare[0])]


def encode_markup(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)
