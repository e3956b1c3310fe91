"""Answers, passages and memory figures, as the commands print them."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from infllm_plus.cli.terminal import excerpt, excerpt_lines
from infllm_plus.cli.waiting import waiting
from infllm_plus.files.escaping import printable

if TYPE_CHECKING:
    from infllm_plus.document import Answer, Passage
    from infllm_plus.hf.cache import CacheStats

JSON_VERSION = 1
EXCERPT_CHARACTERS = 600
_PROSE_SUFFIXES = ("", ".txt", ".md", ".rst", ".tex")


def print_piece(text: str) -> None:
    print(printable(text), end="", flush=True)


@contextmanager
def printers(prefix: str = "") -> Iterator[dict[str, Any]]:
    """The callbacks for one answer that starts with `prefix`. Only its text goes to standard output.

    Until the first of them is called, a terminal shows how long the wait has been.
    """
    is_reasoning = False

    def stream_reasoning(text: str) -> None:
        nonlocal is_reasoning
        end_wait()
        print(("" if is_reasoning else "[Reasoning] ") + printable(text), end="", file=sys.stderr, flush=True)
        is_reasoning = True

    def stream(text: str) -> None:
        nonlocal is_reasoning
        end_wait()
        if is_reasoning:
            print_note("\n")
        is_reasoning = False
        print_piece(text)

    def on_support(is_supported: bool) -> None:
        stream("")
        _print_support(is_supported)
        print_piece(prefix)

    with waiting("Looking for the answer") as end_wait:
        yield {"stream": stream, "stream_reasoning": stream_reasoning, "on_support": on_support}


def print_note(text: str) -> None:
    """What is not an answer stays out of standard output."""
    print(printable(text), file=sys.stderr, flush=True)


def print_ending(answer: "Answer") -> None:
    print(flush=True)
    if answer.is_cut and answer.reasoning and not answer.text:
        print_note("[The reply was cut in its reasoning. A higher --max-reasoning-tokens allows more.]")
    elif answer.is_cut:
        print_note("[The answer was cut. A higher --max-new-tokens allows more.]")
    uncited = [str(number) for number, own in enumerate(answer.citations, start=1) if own.passage is None]
    if uncited and answer.is_supported and answer.scope == "passages":
        print_note(f"[Nothing was found in the text for sentence{'s' * (len(uncited) > 1)} {', '.join(uncited)}.]")


def print_answer(answer: "Answer", passages: int) -> None:
    """One of several, under its question."""
    print_piece(f"> {answer.question}\n")
    if answer.reasoning:
        print_note(f"[Reasoning] {answer.reasoning}\n")
    _print_support(answer.is_supported)
    print_piece(answer.answer_prefix + answer.text)
    print_ending(answer)
    print_passages(answer, passages)
    print(flush=True)


def print_json(answer: "Answer") -> None:
    record = {"version": JSON_VERSION, "question": answer.question, "answer": answer.text, "is_cut": answer.is_cut}
    record |= {"reasoning": answer.reasoning} if answer.reasoning else {}
    record |= {} if answer.parsed is None else {"parsed": answer.parsed}
    record |= answer.grounds()
    print(json.dumps(record | {"passages": [asdict(passage) for passage in answer.passages]}), flush=True)


def print_passages(answer: "Answer", count: int) -> None:
    """First those that bear the answer out, and then those that the model looked at most."""
    cited = list(dict.fromkeys(citation.passage for citation in answer.citations if citation.passage))
    others = (one for one in answer.passages if not any(one.start < own.end and own.start < one.end for own in cited))
    for rank, passage in enumerate([*cited, *others][:count], start=1):
        around = 0 if passage.peak is None else passage.peak - passage.start
        show = excerpt_lines if _is_code(passage) else excerpt
        print(f"\n[{rank}] {passage.place}\n{show(passage.text, EXCERPT_CHARACTERS, '    ', around)}")


def print_memory(stats: "CacheStats") -> None:
    print(f"Device memory: {stats.device_bytes:,} bytes, without the weights.")
    print(f"Host memory:   {stats.host_bytes:,} bytes.")
    if stats.disk_bytes:
        print(f"Disk:          {stats.disk_bytes:,} bytes.")
    print(f"Of these, the index takes {stats.index_bytes:,} bytes.")


def _print_support(is_supported: bool | None) -> None:
    from infllm_plus.document.answer import UNSUPPORTED  # It imports torch, which --help should not wait for.

    if is_supported is False:
        print_note(f"[{UNSUPPORTED}]")


def _is_code(passage: "Passage") -> bool:
    """By the file's ending, or by an indented line, as in a pipe or a notebook. Only prose is safe to wrap anew."""
    is_listing = passage.line is not None and PurePath(passage.source or "").suffix.lower() not in _PROSE_SUFFIXES
    return is_listing or (passage.page is None and re.search(r"\n[ \t]+\S", passage.text) is not None)
