"""The BM25 baseline: cut a row's text to the passages that share most words with its question."""

from collections.abc import Callable
from os.path import commonprefix
from typing import Any

from benchmark.bm25 import Passages, tokens_in
from infllm_plus.errors import InputError


def cut_by_bm25(
    tokenizer: Any, encode: Callable[[dict[str, str]], list[int]], fields: dict[str, str], room: int
) -> list[int]:
    """A prompt of at most `room` tokens. All that surrounds the text stays whole."""
    if len(ids := encode(fields)) <= room:
        return ids
    text, question = ("DOC", "Q") if "DOC" in fields else ("context", "input")
    if not fields[question].strip():
        raise InputError("This row has no question for BM25 to search by. Run its task without --bm25.")
    frame = encode(fields | {text: ""})
    head = len(commonprefix([ids, frame]))
    end = len(ids) - len(commonprefix([ids[head:][::-1], frame[head:][::-1]]))
    budget = room - head - len(ids[end:])
    if budget < 2:
        raise InputError("The instructions, question and answer leave no room for a passage. Raise max_len.")
    chosen = Passages(tokenizer, ids[:end], head, budget).best_for(fields[question], budget)
    return ids[:head] + tokens_in(ids, chosen) + ids[end:]
