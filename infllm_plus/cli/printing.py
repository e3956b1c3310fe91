"""Answers, passages and memory figures, as the commands print them."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from infllm_plus.cli.terminal import excerpt, printable

if TYPE_CHECKING:
    from infllm_plus.document import Answer
    from infllm_plus.hf.cache import CacheStats

JSON_VERSION = 1
EXCERPT_CHARACTERS = 600


def print_piece(text: str) -> None:
    print(printable(text), end="", flush=True)


def print_note(text: str) -> None:
    """What is not an answer stays out of standard output."""
    print(printable(text), file=sys.stderr, flush=True)


def print_ending(answer: "Answer") -> None:
    print(flush=True)
    if answer.is_cut:
        print_note("[The answer was cut. A higher --max-new-tokens allows more.]")


def print_json(answer: "Answer") -> None:
    record = {"version": JSON_VERSION, "question": answer.question, "answer": answer.text, "is_cut": answer.is_cut}
    print(json.dumps(record | {"passages": [asdict(passage) for passage in answer.passages]}), flush=True)


def print_passages(answer: "Answer", count: int) -> None:
    for rank, passage in enumerate(answer.passages[:count], start=1):
        around = 0 if passage.peak is None else passage.peak - passage.start
        print(f"\n[{rank}] {printable(passage.place)}\n{excerpt(passage.text, EXCERPT_CHARACTERS, '    ', around)}")


def print_memory(stats: "CacheStats") -> None:
    print(f"Device memory: {stats.device_bytes:,} bytes, without the weights.")
    print(f"Host memory:   {stats.host_bytes:,} bytes.")
    if stats.disk_bytes:
        print(f"Disk:          {stats.disk_bytes:,} bytes.")
    print(f"Of these, the index takes {stats.index_bytes:,} bytes.")
