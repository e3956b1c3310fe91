"""The entries of a chat, typed at a terminal or piped in."""

import codecs
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

from infllm_plus.errors import InputError
from infllm_plus.files.encodings import decode
from infllm_plus.files.limits import MAX_FILE_BYTES
from infllm_plus.files.reading import STANDARD_INPUT, read_bytes, standard_input

FENCE = '"""'
# Takes a prompt, and gives None at the end of the input.
LineReader = Callable[[str], str | None]
# A path such as /usr/bin is no command.
_COMMAND = re.compile(r"\s*/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)


class Entry(NamedTuple):
    """A message, or what follows a command."""

    text: str
    command: str | None = None


def next_entry(read_line: LineReader) -> Entry | None:
    """The next line that is not blank. One that opens a fence goes on until the fence closes."""
    while (entry := read_line("> ")) is not None and not entry.strip():
        pass
    if entry is None:
        return None
    command, fence, first = entry.lstrip().partition(FENCE)
    if not fence or command.strip() not in ("", "/edit") or FENCE in first.rstrip().removesuffix(FENCE):
        return _parse(entry)
    lines = [first]
    while not lines[-1].rstrip().endswith(FENCE):
        if (line := read_line(". ")) is None:
            raise InputError(f"The input ended inside a message that opened with {FENCE}. Close it with {FENCE}.")
        lines.append(line)
    text = "\n".join(lines).rstrip().removesuffix(FENCE).strip("\n")
    return Entry(text, "edit" if command else None)


def _parse(line: str) -> Entry:
    if match := _COMMAND.fullmatch(line):
        return Entry(match[2] or "", match[1].lower())
    is_escaped = line.startswith("//") and _COMMAND.fullmatch(line[1:])
    return Entry(line[1:] if is_escaped else line)


def typed_lines() -> LineReader:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.input import create_input
    from prompt_toolkit.output import create_output

    # Standard input may have held the document, and the prompt is no part of answers that go to a file.
    keys, screen = (
        create_input(always_prefer_tty=True),
        create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    session: PromptSession[str] = PromptSession(input=keys, output=screen)

    def read_line(prompt: str) -> str | None:
        with suppress(EOFError):
            return session.prompt(prompt)
        return None

    return read_line


def piped_lines(encoding: str | None) -> LineReader:
    lines = _decoded_lines(encoding)
    return lambda prompt: next(lines, None)


def _decoded_lines(encoding: str | None) -> Iterator[str]:
    """A pipe is read a line at a time, so that a program can wait for each answer. UTF-16 cannot be cut that way."""
    stream = standard_input()
    start = b"" if stream.seekable() else stream.peek(4)[:4]  # type: ignore[attr-defined]
    if stream.seekable() or b"\0" in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield from _lines_of(read_bytes(STANDARD_INPUT), "standard input", encoding)
        return
    for number in count(1):
        if not (line := stream.readline(MAX_FILE_BYTES)):
            return
        yield from _lines_of(line, f"line {number} of standard input", encoding)


def _lines_of(data: bytes, name: str, encoding: str | None) -> list[str]:
    """`encoding` may have been named for the document, and would garble messages in UTF-8."""
    return decode(data, name, encoding, keeps_utf8=True).removesuffix("\n").split("\n")


@contextmanager
def interrupts_only_when(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """People press Ctrl-C twice. The second must not cut short what the first began, such as keeping a turn."""

    def interrupt(*_: object) -> None:
        if is_wanted() and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
