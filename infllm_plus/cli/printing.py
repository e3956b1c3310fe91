"""Answers, passages and memory figures, as the commands print them."""

import json
import re
import sys
from dataclasses import asdict
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from infllm_plus.cli.terminal import excerpt, excerpt_lines
from infllm_plus.files.escaping import printable

if TYPE_CHECKING:
    from infllm_plus.document import Answer, Passage
    from infllm_plus.hf.cache import CacheStats

JSON_VERSION = 1
EXCERPT_CHARACTERS = 600
_PROSE_SUFFIXES = ("", ".txt", ".md", ".rst", ".tex")


def print_piece(text: str) -> None:
    print(printable(text), end="", flush=True)


def printers() -> dict[str, Any]:
    """`stream` and `stream_reasoning` for one answer. Reasoning is no part of it, so that goes to standard error."""
    is_reasoning = False

    def stream_reasoning(text: str) -> None:
        nonlocal is_reasoning
        print(("" if is_reasoning else "[Reasoning] ") + printable(text), end="", file=sys.stderr, flush=True)
        is_reasoning = True

    def stream(text: str) -> None:
        nonlocal is_reasoning
        if is_reasoning:
            print_note("\n")
        is_reasoning = False
        print_piece(text)

    return {"stream": stream, "stream_reasoning": stream_reasoning}


def print_note(text: str) -> None:
    """What is not an answer stays out of standard output."""
    print(printable(text), file=sys.stderr, flush=True)


def print_ending(answer: "Answer") -> None:
    print(flush=True)
    if answer.is_cut and answer.reasoning and not answer.text:
        print_note("[The reply was cut in its reasoning. A higher --max-reasoning-tokens allows more.]")
    elif answer.is_cut:
        print_note("[The answer was cut. A higher --max-new-tokens allows more.]")


def print_answer(answer: "Answer", passages: int) -> None:
    """One of several, under its question."""
    print_piece(f"> {answer.question}\n")
    if answer.reasoning:
        print_note(f"[Reasoning] {answer.reasoning}\n")
    print_piece(answer.answer_prefix + answer.text)
    print_ending(answer)
    print_passages(answer, passages)
    print(flush=True)


def print_json(answer: "Answer") -> None:
    record = {"version": JSON_VERSION, "question": answer.question, "answer": answer.text, "is_cut": answer.is_cut}
    record |= {"reasoning": answer.reasoning} if answer.reasoning else {}
    record |= {} if answer.parsed is None else {"parsed": answer.parsed}
    print(json.dumps(record | {"passages": [asdict(passage) for passage in answer.passages]}), flush=True)


def print_passages(answer: "Answer", count: int) -> None:
    for rank, passage in enumerate(answer.passages[:count], start=1):
        around = 0 if passage.peak is None else passage.peak - passage.start
        show = excerpt_lines if _is_code(passage) else excerpt
        print(f"\n[{rank}] {passage.place}\n{show(passage.text, EXCERPT_CHARACTERS, '    ', around)}")


def print_memory(stats: "CacheStats") -> None:
    print(f"Device memory: {stats.device_bytes:,} bytes, without the weights.")
    print(f"Host memory:   {stats.host_bytes:,} bytes.")
    if stats.disk_bytes:
        print(f"Disk:          {stats.disk_bytes:,} bytes.")
    print(f"Of these, the index takes {stats.index_bytes:,} bytes.")


def _is_code(passage: "Passage") -> bool:
    """By the file's ending, or by an indented line, as in a pipe or a notebook. Only prose is safe to wrap anew."""
    is_listing = passage.line is not None and PurePath(passage.source or "").suffix.lower() not in _PROSE_SUFFIXES
    return is_listing or (passage.page is None and re.search(r"\n[ \t]+\S", passage.text) is not None)
