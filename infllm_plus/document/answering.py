"""From a request that rests on passages to its `Answer`, with what bears that out."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from infllm_plus.document.answer import Answer, answer_of
from infllm_plus.document.content import Content
from infllm_plus.document.passages import Passage
from infllm_plus.document.support import Evidence
from infllm_plus.document.turn import passages_in_view
from infllm_plus.engine.patch import require_patch
from infllm_plus.generation import Prompt, Reply, make_request
from infllm_plus.methods.setup import Setup


def answer_from_passages(
    setup: Setup, content: Content | None, prompt: Prompt, reply: Reply, verdict: bool | None = None
) -> Answer:
    """`verdict` is for an answer that was judged while it was being written."""
    question, text = prompt.messages[-1]["content"], prompt.answer_prefix + reply.parser.text
    passages, length = passages_in_view(setup, content, prompt, reply.selections)
    answer = answer_of(reply.parser, question, passages, length, prompt.answer_prefix)
    if content is None:
        return answer
    evidence = _evidence(content, prompt, reply, passages)
    if _is_checked(content, prompt) and reply.parser.text.strip():
        is_supported = bool(evidence.verdict(text) if verdict is None else verdict)
        answer = replace(answer, is_supported=is_supported, citations=evidence.citations(text, is_supported))
    return replace(answer, coverage=evidence.coverage)


class Answering:
    """Run its `request`, then take its `answer()`. `keywords` are those of `Document.ask`.

    With `on_support` among them, the stream is held back until that has been told whether the text bears the answer
    out, which is known after its first claim.
    """

    def __init__(self, model: Any, content: Content | None, prompt: Prompt, keywords: dict[str, Any]) -> None:
        self._setup, self._content, self._prompt = require_patch(model).setup, content, prompt
        keywords = dict(keywords)
        self._stream: Callable[[str], object] | None = keywords.get("stream")
        self._on_support: Callable[[bool], object] | None = keywords.pop("on_support", None)
        self._held = ""
        self._verdict: bool | None = None
        if self._stream and self._on_support and _is_checked(content, prompt):
            keywords["stream"] = self._hold
        self.request = make_request(model, prompt, keywords)

    def answer(self) -> Answer:
        answer = answer_from_passages(self._setup, self._content, self._prompt, self.request.result(), self._verdict)
        if self._verdict is None:
            self._decide(answer.is_supported)
        self.release()
        return answer

    def release(self) -> None:
        """Stream what is held back, as after an interrupt."""
        held, self._held = self._held, ""
        if held and self._stream:
            self._stream(held)

    def _hold(self, piece: str) -> None:
        self._held += piece
        if self._verdict is None:
            self._decide(self._first_evidence.verdict(self._prompt.answer_prefix + self._held, is_finished=False))
        else:
            self.release()

    def _decide(self, verdict: bool | None) -> None:
        if verdict is not None:
            self._verdict = verdict
            if self._on_support:
                self._on_support(verdict)
            self.release()

    @cached_property
    def _first_evidence(self) -> Evidence:
        """What the question selected. A long answer may select more as it goes on."""
        assert self._content is not None
        reply = self.request.replies[0]
        passages, _ = passages_in_view(self._setup, self._content, self._prompt, reply.selections)
        return _evidence(self._content, self._prompt, reply, passages)


def _evidence(content: Content, prompt: Prompt, reply: Reply, passages: list[Passage]) -> Evidence:
    focus = reply.selections[0].focus if reply.selections else None
    return Evidence(content, passages, prompt.messages[-1]["content"], focus)


def _is_checked(content: Content | None, prompt: Prompt) -> bool:
    """After a tool's result, the answer rests on that and not on the document."""
    return content is not None and prompt.messages[-1]["role"] == "user"
