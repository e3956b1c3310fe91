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
from infllm_plus.generation import Prompt, make_request


class Answering:
    """Run its `request`, then take its `answer()`. `keywords` are those of `Document.ask`.

    With `on_support` among them, the stream is held back until that has been told whether the text bears the answer
    out, which is known after its first claim.
    """

    def __init__(self, model: Any, content: Content | None, prompt: Prompt, keywords: dict[str, Any]) -> None:
        self._setup, self._content, self._prompt = require_patch(model).setup, content, prompt
        self._question, keywords = prompt.messages[-1]["content"], dict(keywords)
        self._stream: Callable[[str], object] | None = keywords.get("stream")
        self._on_support: Callable[[bool], object] | None = keywords.pop("on_support", None)
        # After a tool's result, the answer rests on that and not on the document.
        self._is_checked = content is not None and prompt.messages[-1]["role"] == "user"
        self._held = ""
        self._verdict: bool | None = None
        if self._stream and self._on_support and self._is_checked:
            keywords["stream"] = self._hold
        self.request = make_request(model, prompt, keywords)

    def answer(self) -> Answer:
        parser, prefix = self.request.result().parser, self._prompt.answer_prefix
        passages, length = self._in_view()
        answer = answer_of(parser, self._question, passages, length, prefix)
        if self._content is None:
            return answer
        evidence = Evidence(self._content, passages, self._question)
        if not self._is_checked or not parser.text.strip():
            self.release()
            return replace(answer, coverage=evidence.coverage)
        if self._verdict is None:
            self._decide(evidence.verdict(prefix + parser.text))
        citations = evidence.citations(prefix + parser.text, bool(self._verdict))
        return replace(answer, coverage=evidence.coverage, is_supported=self._verdict, citations=citations)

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
        return Evidence(self._content, self._in_view()[0], self._question)

    def _in_view(self) -> tuple[list[Passage], int]:
        return passages_in_view(self._setup, self._content, self._prompt, self.request.replies[0].selections)
