"""Text and file names on their way to a terminal, where control characters are to be shown and not obeyed."""

import os
import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A name could also forge a line, turn the rest of its line round, or hold bytes that are not UTF-8.
_NOT_IN_NAMES = re.compile(r"[\t\n\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(_escape, text)


def printable_name(name: str | os.PathLike[str]) -> str:
    """Always one line."""
    return _NOT_IN_NAMES.sub(_escape, printable(os.fspath(name)))


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"
