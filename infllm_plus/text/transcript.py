"""A conversation as its template shows it, with the place of each message and with users' text kept as text."""

import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from os.path import commonprefix
from typing import Any, NamedTuple

from infllm_plus.errors import InputError, UnsupportedModelError
from infllm_plus.files import check_text
from infllm_plus.text.messages import Message, turns
from infllm_plus.text.templates import ChatTemplate, Options
from infllm_plus.text.tokens import Piece, any_of, encoder_of

_DOCUMENT, _QUOTE, _END = range(3)  # The kinds of mark.
_DEEPEST_NESTING = 64
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


class Transcript(NamedTuple):
    """`opening` precedes the document, and `pieces` follow it. Without a document, they are all there is.

    `places` says where in the `text` of those pieces each message stands, or what the template has left of it.
    `cue` is the template's own text at the end, which asks for the reply.
    """

    opening: list[Piece]
    pieces: list[Piece]
    text: str
    places: dict[int, range]
    cue: str


class Transcriber:
    """Sends marks through the template: for the document, for each quoted control token, and for a message's end.

    A mark is a long random number, so no text holds it, and filters such as `tojson` leave it as it is.
    """

    def __init__(
        self,
        tokenizer: Any,
        conv_type: str | None,
        system: str | None,
        options: Options | None = None,
        now: datetime | None = None,
    ) -> None:
        self._controls = encoder_of(tokenizer).controls
        self._quotes = any_of(self._controls)
        self._secret = str(10**30 + secrets.randbelow(10**30))
        self.template = ChatTemplate(tokenizer, conv_type, self._escape(options or {}), now)
        self._system = [] if system is None else [{"role": "system", "content": self._escape(system)}]

    def trims(self) -> bool:
        """Whether the template takes white space from the start of the first message."""
        return len({self.template.render(self._system + turns(text)) for text in ("\n x", "x")}) == 1

    def transcribe(self, messages: Sequence[Message], has_document: bool) -> Transcript:
        """`messages` are as `checked_messages` gives them. A document opens the first, which must be a user's."""
        messages = [self._with_reasoning_apart(message) for message in messages]
        escaped = self._escape(messages)
        *opening, pieces = self._render(escaped, has_document)[0]
        text = "".join(piece.text for piece in pieces)
        # A mark may change what a template makes of a message. So this second rendering only finds the ends.
        marked, ends = self._render([self._with_end(*entry) for entry in enumerate(escaped)], has_document)
        if (shown := "".join(piece.text for piece in marked[-1])) != text:
            same = len(commonprefix([shown, text]))
            ends = {n: end if end <= same else max(0, end + len(text) - len(shown)) for n, end in ends.items()}
        lost = [n for n, message in enumerate(messages) if n not in ends and message["content"].strip()]
        lost = [n for n in lost if n == len(messages) - 1 or messages[n]["role"] in ("system", "tool")]
        if lost or len(opening) != has_document:
            what = f"message {lost[0] + 1}, of the role {messages[lost[0]]['role']}" if lost else "the document"
            raise UnsupportedModelError(
                f"The tokenizer's chat template leaves out {what}. Move that, or set conv_type to use another template."
            )
        places = {number: _place(text, end, messages[number]["content"].strip()) for number, end in ends.items()}
        cue = text[max([*ends.values(), len(text) - len(pieces[-1].text)]) :]
        return Transcript(opening[0] if opening else [], pieces, text, places, cue)

    def _with_reasoning_apart(self, message: Message) -> Message:
        """A template that looks for `</think>` in an earlier answer would miss it, now that it is quoted text."""
        is_inline = message["role"] == "assistant" and "</think>" in self.template.source
        if is_inline and "reasoning_content" not in message and (found := _INLINE_REASONING.match(message["content"])):
            return message | {"reasoning_content": found[1].strip(), "content": message["content"][found.end() :]}
        return message

    def _mark(self, kind: int, number: int = 0) -> str:
        return f"{self._secret}{kind}{number:09}"

    def _escape(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            check_text(value, "A message or a template option", may_be_blank=True)
            return self._quotes.sub(lambda quote: self._mark(_QUOTE, self._controls.index(quote[0])), value)
        if value is None or isinstance(value, int | float):
            return value
        if not isinstance(value, Mapping | list | tuple) or depth > _DEEPEST_NESTING:
            raise InputError(
                f"Messages, tools and template options must be JSON data of at most {_DEEPEST_NESTING} levels, and "
                f"this {type(value).__name__} is not. Convert it."
            )
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item, depth + 1) for key, item in value.items()}
        return [self._escape(item, depth + 1) for item in value]

    def _with_end(self, number: int, message: Message) -> Message:
        """Only its end is marked: a template may trim a message, or cut the reasoning from its start."""
        content = message["content"]
        words = content.rstrip()
        return message | {"content": words + self._mark(_END, number) + content[len(words) :]} if words else message

    def _render(self, messages: list[Message], has_document: bool) -> tuple[list[list[Piece]], dict[int, int]]:
        """The pieces before and after the document's place, and the characters of the last at which messages end."""
        messages, joint = list(messages), self.template.joint
        if (first := next((n for n, message in enumerate(messages) if message["role"] == "user"), None)) is not None:
            lead = self._mark(_DOCUMENT) + joint if has_document else joint.lstrip()
            messages[first] = messages[first] | {"content": lead + messages[first]["content"]}
        start, *parts = re.split(rf"{self._secret}(\d)(\d{{9}})", self.template.render(self._system + messages))
        sides, ends, length = [[Piece(start)]], {}, len(start)
        for kind, number, following in zip(map(int, parts[::3]), map(int, parts[1::3]), parts[2::3], strict=True):
            if kind == _DOCUMENT:
                sides.append([])
                length = 0
            elif kind == _END:
                ends[number] = length
            else:
                sides[-1].append(Piece(self._controls[number], is_literal=True))
                length += len(self._controls[number])
            sides[-1].append(Piece(following))
            length += len(following)
        return sides, ends


def _place(text: str, end: int, message: str) -> range:
    shown = text[max(0, end - len(message)) : end]
    return range(end - len(shown if shown == message else commonprefix([shown[::-1], message[::-1]])), end)
