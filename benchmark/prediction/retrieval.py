"""The BM25 baseline: cut a row's text to the passages that share most words with its question."""

from collections.abc import Callable
from typing import Any

from benchmark.bm25 import Passages, tokens_in
from infllm_plus.errors import InputError
from infllm_plus.text.tokens import encode_text

_CHOICES = ("C_", "OPTION_")


def cut_by_bm25(
    tokenizer: Any, encode: Callable[[dict[str, str]], list[int]], fields: dict[str, str], room: int
) -> list[int]:
    """A prompt of at most `room` tokens. The template is filled anew, since its tokens merge with the text's."""
    if len(prompt := encode(fields)) <= room:
        return prompt
    text, question = ("DOC", "Q") if "DOC" in fields else ("context", "input")
    query = " ".join(value for name, value in fields.items() if name == question or name.startswith(_CHOICES))
    if not query.strip():
        raise InputError("This row has no question for BM25 to search by. Run its task without --bm25.")
    ids, budget = encode_text(tokenizer, fields[text]), room - len(encode(fields | {text: ""}))
    passages = Passages(tokenizer, ids, 0, budget) if budget > 0 else None
    while passages and (kept := tokens_in(ids, passages.best_for(query, budget))):
        if len(prompt := encode(fields | {text: tokenizer.decode(kept)})) <= room:
            return prompt
        budget = len(kept) - 1  # The seams took tokens of their own.
    raise InputError("The instructions, question and answer leave no room for a passage. Raise max_len.")
