"""A chat about the server's document, which may prove to need the whole text."""

import io
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from infllm_plus.document.answer import Answer
from infllm_plus.document.content import Content
from infllm_plus.document.whole import answer_whole
from infllm_plus.generation import Request
from infllm_plus.generation.request import Started
from infllm_plus.generation.worker import Worker
from infllm_plus.server.bodies import ChatBody
from infllm_plus.whole.reader import Reader
from infllm_plus.whole.routing import route_turn

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class _LastLine(io.StringIO):
    """Takes a progress bar's output, and keeps only its latest state."""

    line = "reading"

    def write(self, text: str) -> int:
        self.line = " ".join(text.split()) or self.line
        return len(text)


class Detour:
    """Routes the question of `request`, and then runs a plan for it, or submits it as it is.

    Both may wait for the worker, so this has a thread of its own. `keywords` are `max_new_tokens` and `schema`, and
    `emit` gets `Started` and then the `Answer`, or an error.
    """

    def __init__(
        self,
        body: ChatBody,
        request: Request,
        content: Content,
        keywords: dict[str, Any],
        emit: Callable[[Any], object],
    ) -> None:
        self._body, self._request, self._content, self._emit = body, request, content, emit
        self._keywords = keywords | {name: own for name, own in request.sampling.options.items() if name in _SAMPLING}
        self.cancelled, self.progress = threading.Event(), _LastLine()

    def start(self, worker: Worker) -> None:
        threading.Thread(target=self._run, args=(worker,), name="infllm-plus plan", daemon=True).start()

    def _run(self, worker: Worker) -> None:
        prompt, scope = self._request.prompt, self._body.scope
        assert prompt.form is not None

        def generate(requests: Any) -> Any:
            return worker.generate(requests, self.cancelled)

        try:
            reader = Reader(worker.loop.model, prompt.form, self._content, self.progress, generate, worker.share)
            if plan := route_turn(reader, prompt.messages[-1], scope):
                self._emit(Started(0))
                question, sampling = prompt.messages[-1]["content"], self._request.sampling
                answer = answer_whole(reader, self._content, question, plan, scope, "", self._keywords, sampling)
                self._request.replies[0].parser.tokens = reader.count_tokens(answer.text)
                self._emit(self._up_to_a_stop(answer))
                return
            worker.submit(self._request)
            if self.cancelled.is_set():  # The client left while the question was being routed.
                worker.cancel(self._request)
        except InterruptedError:
            pass
        except Exception as error:
            self._emit(error)

    def _up_to_a_stop(self, answer: Answer) -> Answer:
        """Code writes a list or a count, so no parser has seen it."""
        ends = [answer.text.index(stop) for stop in self._body.stop if stop in answer.text]
        return replace(answer, text=answer.text[: min(ends)], is_cut=False) if ends else answer
