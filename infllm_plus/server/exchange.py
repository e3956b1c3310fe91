"""One request, from its jobs' submission to its last byte."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from infllm_plus.generation.worker import Worker
from infllm_plus.server.errors import ApiError
from infllm_plus.server.guard import CLIENT_LEFT, json_response
from infllm_plus.server.job import Event, Job, Started, Token
from infllm_plus.server.metrics import Metrics
from infllm_plus.server.responses import Responses

KEEP_ALIVE_SECONDS = 15.0  # A long reading yields no token for minutes, and clients hang up on a silent stream.


class Exchange:
    def __init__(self, worker: Worker, metrics: Metrics, watchers: set[asyncio.Task]) -> None:
        self._worker, self._metrics, self._watchers = worker, metrics, watchers
        self._began: float | None = time.monotonic()
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event] = asyncio.Queue()

        def emit(event: Event) -> None:
            with suppress(RuntimeError):  # A second Ctrl-C closes the loop while jobs still run.
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._events, self.emit = events, emit

    async def respond(self, request: Request, jobs: list[Job], model: str) -> Response:
        self._responses, self._unfinished = Responses(jobs, model), sum(len(job.parsers) for job in jobs)
        for job in jobs:
            self._worker.submit(job.request)
        self._watchers.add(watcher := asyncio.create_task(self._cancel_at_the_end(request, jobs)))
        watcher.add_done_callback(self._watchers.discard)  # The loop itself holds a task only weakly.
        body, tokens, started = jobs[0].body, [], 0
        # A stream begins only once its jobs fit, so that a refusal still has its status.
        while started < len(jobs) if body.stream else self._unfinished:
            if isinstance(event := self._note(await self._events.get()), Token):
                tokens.append(event)
            started += isinstance(event, Started)
        if not body.stream:
            return json_response(self._responses.whole(tokens))
        lines = self._stream(tokens, body.stream_options.include_usage)
        return StreamingResponse(lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _cancel_at_the_end(self, request: Request, jobs: list[Job]) -> None:
        """ASGI reports a disconnect when the client leaves, and also once the response has been sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        for job in jobs:
            self._worker.cancel(job.request)
        self._events.put_nowait(ApiError("The client left.", status=CLIENT_LEFT))

    async def _stream(self, earlier: list[Token], has_usage: bool) -> AsyncIterator[str]:
        for chunk in filter(None, map(self._responses.chunk, earlier)):
            yield _line(chunk)
        while self._unfinished:
            try:
                event = self._note(await asyncio.wait_for(self._events.get(), KEEP_ALIVE_SECONDS))
            except asyncio.TimeoutError:
                yield ": reading\n\n"
            except ApiError as error:
                self._metrics.failures.inc(error.status >= 500)
                yield _line(error.body())
                return
            else:
                if isinstance(event, Token) and (own := self._responses.chunk(event)):
                    yield _line(own)
        if has_usage:
            yield _line(self._responses.usage_chunk())
        yield "data: [DONE]\n\n"

    def _note(self, event: Event) -> Started | Token:
        if isinstance(event, ApiError):
            raise event
        if isinstance(event, Started):
            self._responses.cached_tokens += event.cached_tokens
            self._metrics.prompt_tokens.inc(event.prompt_tokens)
            self._metrics.cached_tokens.inc(event.cached_tokens)
            return event
        if self._began is not None:
            self._metrics.first_token.observe(time.monotonic() - self._began)
            self._began = None
        self._metrics.generated_tokens.inc()
        self._unfinished -= event.finish_reason is not None
        return event


def _line(content: Any) -> str:
    return f"data: {json.dumps(content)}\n\n"
