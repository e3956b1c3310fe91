"""Rewrites as plain text what anydoc would drop or misread in RTF, and removes what the document no longer says."""

import re
import warnings

from infllm_plus.files import limits
from infllm_plus.files.characters import LEVEL, LOWERED, RAISED, TICKS

_TOKEN = re.compile(rb"\\([a-zA-Z]+)(-?\d+)? ?|\\'..|\\.|[{}]|[^\\{}]+", re.DOTALL)
_PICTURE = re.compile(rb"(?:[0-9a-fA-F]{64,}\s{0,2}){4,}|[0-9a-fA-F]{256,}")
_SHIFTS = {b"super": RAISED, b"up": RAISED, b"sub": LOWERED, b"nosupersub": LEVEL, b"plain": LEVEL}
_CHARACTERS = re.compile(rb"u|par|line|tab|e[mn]dash|bullet|[lr](dbl)?quote|footnote")
# Without these words, their groups are ordinary text. A list's numbers are then those that the writer showed.
_DROPPED = re.compile(rb"(head|foot)er[lrf]?|listtext|pntext|ls|pnlvl\w*")


def prepare(data: bytes, name: str) -> bytes:
    if len(data) > limits.MAX_MARKUP_BYTES:
        limits.check_markup(len(data) - sum(len(picture[0]) for picture in _PICTURE.finditer(data)), name)
    output, at = bytearray(), data.index(b"{")
    # The state of each open group: its shift, and the reasons, such as b"deleted", for which its text is not shown.
    groups: list[tuple[str, frozenset[bytes]]] = [(LEVEL, frozenset())]
    form: dict[bytes, bytes] = {}
    while token := _TOKEN.match(data, at):
        text, word, number, at = token[0], token[1] or b"", token[2], token.end()
        shift, unseen = groups[-1]
        if text == b"{":
            groups.append(groups[-1])
        elif text == b"}":
            groups.pop()
            if len(groups) == 1:
                return bytes(output + text)
        elif word in (b"deleted", b"v"):
            groups[-1] = shift, unseen - {word} if number == b"0" else unseen | {word}
        elif word in _SHIFTS:
            groups[-1] = LEVEL if number == b"0" else _SHIFTS[word], frozenset() if word == b"plain" else unseen
        elif word == b"bin":
            text, at = b"", at + max(int(number or 0), 0)
        elif word.startswith(b"ff"):
            form[word] = number
        elif word == b"fldrslt" and form.pop(b"fftype", None) == b"1":
            state = form.pop(b"ffres", b"25")  # 25 stands for the box's default.
            text += _escaped(TICKS[(form.get(b"ffdefres") if state == b"25" else state) == b"1"])
        elif text == rb"\*" and data.startswith(rb"\annotation", at):
            text = b""
        elif word == b"annotation":
            text = rb"\footnote Comment: "
        elif unseen and (_CHARACTERS.fullmatch(word) or not word and text != rb"\*") or _DROPPED.fullmatch(word):
            text = b"{}"  # An empty group ends the control word before it.
        output += text + (_escaped(groups[-1][0]) if groups[-1][0] != shift else b"")
    warnings.warn(f"{name} is cut short, so that text may be missing. Save it again.", stacklevel=2)
    return bytes(output)


def _escaped(character: str) -> bytes:
    return rb"{\uc0\u%d}" % ord(character)
