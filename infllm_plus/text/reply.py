"""From generated tokens to a reply's reasoning, text and tool calls, whole or as they come."""

import json
import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from infllm_plus.text.detokenizer import Detokenizer
from infllm_plus.text.messages import Message
from infllm_plus.text.reply_formats import KINDS, reply_format
from infllm_plus.text.tokens import any_of
from infllm_plus.text.tool_calls import calls_in

DEFAULT_REASONING_TOKENS = 4096
# Put inside a fence that the model spelt with ordinary tokens, as when it quotes the document, so that it stays text.
_BREAK = "\ufdd0"


class Delta(NamedTuple):
    """`kind` is "reasoning" or "text", with a piece of that, or "tool_call", with a whole call."""

    kind: str
    value: Any


class ReplyParser:
    """Feed it the tokens until `is_done`, and call `finish`. The deltas add up to `reasoning`, `text` and `tool_calls`.

    `cue` is the template's text at the end of the prompt, which may have opened the reasoning. With None, all is text.
    Calls are looked for only if there are `tools`. One that is cut or malformed is given as text. If the answer
    `is_one_call`, it is plain JSON with no tags. `read_json` makes `parsed` from the text of a reply that has ended.
    The reply ends before any of `stops`, at one of `end_ids`, or with `most_calls`. `max_reasoning_tokens` gives
    reasoning a budget of its own, and with None it counts towards `max_new_tokens`. `is_cut` says that one of those
    two limits ended the reply.
    """

    def __init__(
        self,
        tokenizer: Any,
        cue: str | None,
        *,
        tools: Sequence[Message] | None = None,
        stops: Sequence[str] = (),
        end_ids: Collection[int] = (),
        max_new_tokens: int | None = None,
        max_reasoning_tokens: int | None = None,
        follows_text: bool = False,
        most_calls: int | None = None,
        is_one_call: bool = False,
        read_json: Callable[[str], Any] | None = None,
    ) -> None:
        form, added = reply_format(tokenizer, cue, bool(tools) and not is_one_call), tokenizer.added_tokens_decoder
        self._parser = tokenizer.get_response_parser(form.template, prefix=form.prefix, tools=tools)
        self.tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer, follows_text)
        self._fences = {token: added[token].content for token in tokenizer.convert_tokens_to_ids(list(form.fences))}
        self._unspoken = any_of([_BREAK, *(text for token, text in self._fences.items() if added[token].special)])
        self._spellings, self._stops = _Watch(form.fences), _Watch(stops)
        self.end_ids, self._most_calls, self._read_json = end_ids, most_calls, read_json
        self._tools, self._calls, self._closings = tools or (), form.calls, _Watch(form.calls.closings)
        self._plain_call: str | None = "" if is_one_call else None
        self._limits = (max_new_tokens, max_reasoning_tokens if form.may_reason else None)

        self.tokens = self.reasoning_tokens = 0
        self.is_done = self.is_cut = False
        self.tool_calls: list[Message] = []
        self._deltas: list[Delta] = []
        self._taken = 0  # Of those deltas.
        self._kind = "text"  # Of the latest piece.
        self._space: str | None = ""  # White space that waits for a word. None drops it, as after reasoning.
        self._call: str | None = None  # The text of a call that is still open.
        self._has_words = {"reasoning": False, "text": False}
        edges = [event for event in self._parser.initial_events if event["type"] != "region_chunk"]
        self.is_reasoning = any(
            event["type"] == "region_open" and KINDS.get(event["field"]) == "reasoning" for event in edges[-1:]
        )

    @property
    def most_tokens(self) -> int:
        """Of reasoning and answer together, if there is a `max_new_tokens`."""
        return sum(filter(None, self._limits))

    @property
    def reasoning(self) -> str:
        return "".join(value for kind, value in self._deltas if kind == "reasoning")

    @property
    def text(self) -> str:
        return "".join(value for kind, value in self._deltas if kind == "text")

    @property
    def parsed(self) -> Any:
        is_whole = self.is_done and not self.is_cut and not self.tool_calls
        return self._read_json(self.text) if self._read_json and is_whole else None

    def message(self) -> Message:
        """The reply as a later prompt takes it. A model can emit a NUL byte, which no message may hold."""
        texts = {"content": self.text, "reasoning_content": self.reasoning}
        message: Message = {key: text.replace("\0", "\ufffd") for key, text in texts.items() if text}
        return (
            {"role": "assistant", "content": ""}
            | message
            | ({"tool_calls": self.tool_calls} if self.tool_calls else {})
        )

    def feed(self, ids: Iterable[int]) -> list[Delta]:
        """What is new and certain. Tokens after the reply's end, such as padding, are ignored."""
        for token in ids:
            if self.is_done:
                break
            if token in self._fences:
                self._parse(self._as_text(self._detokenizer.flush(), is_last=True))
                # The headers between reasoning and answer must not use up a short answer's limit.
                self.is_reasoning |= not (self._has_words["text"] or self.tool_calls or self._call is not None)
                self._parse(self._fences[token])
            elif token not in self.end_ids:
                self._parse(self._as_text(self._detokenizer.add(token)))
            self._count(token)
        return self._take()

    def finish(self) -> list[Delta]:
        """What was held back."""
        self._parse(self._as_text(self._detokenizer.flush(), is_last=True))
        if self.is_cut and self._call is not None:
            self._give_up_call()
        self._parse("", is_last=True)
        if self._plain_call is not None:
            self._end_plain_call(self._plain_call)
        if self._kind == "text":
            self._emit_text(self._space or "", is_last=True)
        self.is_done = True
        return self._take()

    def _count(self, token: int) -> None:
        most, most_reasoning = self._limits
        self.tokens += 1
        self.reasoning_tokens += self.is_reasoning
        self.is_done |= token in self.end_ids
        if most is None or self.is_done:
            return
        if most_reasoning is None:
            self.is_done = self.is_cut = self.tokens >= most
        else:
            is_spent = self.is_reasoning and self.reasoning_tokens >= most_reasoning
            self.is_done = self.is_cut = is_spent or self.tokens - self.reasoning_tokens >= most

    def _as_text(self, piece: str, is_last: bool = False) -> str:
        return self._spellings.pattern.sub(_broken, self._spellings.pass_on(piece, is_last))

    def _parse(self, piece: str, is_last: bool = False) -> None:
        piece = self._closings.pass_on(piece, is_last)
        if self._parser is None:
            self._emit("text", piece)
            return
        if self._call is not None:
            piece = self._closings.pattern.sub(self._as_text_in_a_string, piece)
        was_in_call = self._call is not None
        if self._call is not None:
            self._call += piece
        try:
            for event in self._parser.feed(piece) + (self._parser.finalize()[1] if is_last else []):
                kind = KINDS.get(event["field"])
                if kind != "tool_call":
                    if event["type"] == "region_chunk" and kind:
                        self._emit(kind, event["text"])
                    self.is_reasoning |= event["type"] == "region_open" and kind == "reasoning"
                elif event["type"] == "region_open":
                    self._call, self.is_reasoning, was_in_call = "", False, False
                elif event["type"] == "region_close":
                    self._emit_calls(self._calls.read(_without_breaks(event["value"])))
                elif not was_in_call:
                    self._call += event["text"]
        except (ValueError, KeyError, TypeError, SyntaxError, RecursionError, MemoryError):  # The last is from `ast`.
            self._give_up_call()

    def _as_text_in_a_string(self, closing: re.Match[str]) -> str:
        """A closing tag inside an argument, as in `{"page": "a </tool_call> b"}`, does not end the call."""
        is_quoted = self._calls.ends_in_a_string(f"{self._call}{closing.string[: closing.start()]}")
        return _broken(closing) if is_quoted else closing[0]

    def _end_plain_call(self, text: str) -> None:
        self._plain_call = None
        try:
            self._emit_calls(None if self.is_cut else json.loads(text))
        except (ValueError, RecursionError):
            self._emit("text", text)

    def _give_up_call(self) -> None:
        """The parser cannot go on after a failure, so the rest of the reply is text too."""
        self._emit("text", self._call or "")
        self._parser = self._call = None

    def _emit_calls(self, value: Any) -> None:
        # Mistral's template wants an id of nine letters or digits.
        calls = [call | {"id": secrets.token_hex(5)[:9]} for call in calls_in(value, self._tools)]
        self._switch("tool_call")
        self._call = None
        if self._stops.has_matched:
            return
        calls = calls[: self._most_calls and self._most_calls - len(self.tool_calls)]  # Some come in one list.
        self.tool_calls += calls
        self.is_done |= len(self.tool_calls) == self._most_calls
        self._deltas += [Delta("tool_call", call) for call in calls]

    def _emit(self, kind: str, piece: str) -> None:
        """White space beside a fence is layout, and is dropped. A reply without fences keeps every character."""
        piece = self._unspoken.sub("", piece)
        if kind == "text" and self._plain_call is not None:
            self._plain_call += piece
            self.is_reasoning &= not piece.strip()
            return
        if not (words := piece.rstrip()):
            if kind == self._kind and self._space is not None:
                self._space += piece
            return
        self._switch(kind)
        lead = "\n\n" * self._has_words[kind] + words.lstrip() if self._space is None else self._space + words
        self._space, self._has_words[kind], self.is_reasoning = piece[len(words) :], True, kind == "reasoning"
        if kind == "text":
            self._emit_text(lead)
        elif not self._stops.has_matched:
            self._deltas.append(Delta(kind, lead))

    def _switch(self, kind: str) -> None:
        if kind != self._kind:
            self._emit_text("", is_last=True)
            self._kind, self._space = kind, None

    def _emit_text(self, piece: str, is_last: bool = False) -> None:
        if self._stops.has_matched:
            return
        piece = self._stops.pass_on(piece, is_last)
        if found := self._stops.pattern.search(piece):
            piece = piece[: found.start()]
            self._stops.has_matched, self.is_done, self.is_cut = True, True, False
        if piece:
            self._deltas.append(Delta("text", piece))

    def _take(self) -> list[Delta]:
        new, self._taken = self._deltas[self._taken :], len(self._deltas)
        return new


def _broken(fence: re.Match[str]) -> str:
    return fence[0][0] + _BREAK + fence[0][1:]


def _without_breaks(value: Any) -> Any:
    return json.loads(json.dumps(value, ensure_ascii=False).replace(_BREAK, ""))


class _Watch:
    """Holds back the end of a text while it may be the start of one of `strings`."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = sorted(filter(None, strings))
        self._held = ""
        self.pattern, self.has_matched = any_of(self._strings), False

    def pass_on(self, piece: str, is_last: bool) -> str:
        """Any match lies wholly in one of the returned texts."""
        text = self._held + piece
        matched = max((found.end() for found in self.pattern.finditer(text)), default=0)
        begun = (start for start in range(matched, len(text)) if self._starts_one(text[start:]))
        end = len(text) if is_last else next(begun, len(text))
        self._held = text[end:]
        return text[:end]

    def _starts_one(self, text: str) -> bool:
        index = bisect_left(self._strings, text)
        return index < len(self._strings) and self._strings[index].startswith(text)
