"""A conversation as its template shows it, with the place of each message and with users' text kept as text."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.text.templates import ChatTemplate
from infllm_plus.text.tokens import Piece, any_of, encoder_of

# No message holds a NUL, so marks made of it pass through a template and cannot be forged.
_MARK = re.compile("\0([^\0]*)\0")
_DOCUMENT = "\0document\0"


class Transcript(NamedTuple):
    """`opening` precedes the document, and `pieces` follow it. Without a document, they are all there is.

    `places` says where in the `text` of those pieces each message stands, or what the template has left of it.
    """

    opening: list[Piece]
    pieces: list[Piece]
    text: str
    places: dict[int, range]


class Transcriber:
    def __init__(self, tokenizer: Any, conv_type: str | None, system: str | None) -> None:
        self.template = ChatTemplate(tokenizer, conv_type)
        self._special = encoder_of(tokenizer).controls
        self.special_strings = any_of(self._special)
        self._system = system and self._escape(system)

    def transcribe(self, messages: Sequence[str], has_document: bool) -> Transcript:
        marked = [self._mark(number, message) for number, message in enumerate(messages)]
        marked[0] = (_DOCUMENT + self.template.joint if has_document else self.template.joint.lstrip()) + marked[0]
        *opening, rest = self.template.render(self._system, marked).split(_DOCUMENT)
        pieces, ends = self._unmark(rest)
        if len(opening) != has_document or len(messages) - 1 not in ends:
            raise UnsupportedModelError(
                "The tokenizer's chat template leaves out the document or the latest message. "
                "Set conv_type to use another template."
            )
        text = "".join(piece.text for piece in pieces)
        places = {number: _place(text, end, messages[number].strip()) for number, end in ends.items()}
        return Transcript(self._unmark("".join(opening))[0], pieces, text, places)

    def _escape(self, text: str) -> str:
        return self.special_strings.sub(lambda match: f"\0special {self._special.index(match[0])}\0", text)

    def _mark(self, number: int, message: str) -> str:
        """Only its end: a template may trim a message, or cut the reasoning from its start."""
        words = message.rstrip()
        return f"{self._escape(words)}\0end {number}\0{message[len(words) :]}"

    def _unmark(self, marked: str) -> tuple[list[Piece], dict[int, int]]:
        first, *parts = _MARK.split(marked)
        pieces, ends, length = [Piece(first)], {}, len(first)
        for mark, following in zip(parts[::2], parts[1::2], strict=True):
            kind, number = mark.split()
            if kind == "end":
                ends[int(number)] = length
            else:
                pieces.append(Piece(self._special[int(number)], is_literal=True))
                length += len(pieces[-1].text)
            pieces.append(Piece(following))
            length += len(following)
        return pieces, ends


def _place(text: str, end: int, message: str) -> range:
    shown = text[max(0, end - len(message)) : end]
    return range(end - len(shown if shown == message else commonprefix([shown[::-1], message[::-1]])), end)
