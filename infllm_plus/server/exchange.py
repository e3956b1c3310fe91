"""One request, from its jobs' submission to its last byte."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from infllm_plus.generation.request import Started
from infllm_plus.generation.worker import Worker
from infllm_plus.server.completions import Wire
from infllm_plus.server.errors import ApiError, failure
from infllm_plus.server.guard import CLIENT_LEFT, json_response
from infllm_plus.server.job import Event, Job, Token
from infllm_plus.server.metrics import Metrics

KEEP_ALIVE_SECONDS = 15.0  # A long reading yields no token for minutes, and clients hang up on a silent stream.


class Exchange:
    """Of many prompts, only as many are submitted as can run at once. So other clients never queue behind them all."""

    def __init__(self, worker: Worker, metrics: Metrics, watchers: set[asyncio.Task]) -> None:
        self._worker, self._metrics, self._watchers = worker, metrics, watchers
        self._began: float | None = time.monotonic()
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event] = asyncio.Queue()

        def emit(event: Event) -> None:
            with suppress(RuntimeError):  # A second Ctrl-C closes the loop while jobs still run.
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._events, self.emit = events, emit

    async def respond(self, request: Request, jobs: list[Job], wire: Wire, streams: bool) -> Response:
        self._wire, self._unsent, self._replies_of_a_job = wire, deque(jobs), len(jobs[0].parsers)
        self._unfinished, self._free_places = len(jobs) * self._replies_of_a_job, self._worker.loop.places
        self._detour = jobs[0].detour
        self._submit()
        self._watchers.add(watcher := asyncio.create_task(self._cancel_at_the_end(request, jobs)))
        watcher.add_done_callback(self._watchers.discard)  # The loop itself holds a task only weakly.
        tokens, unstarted = [], len(jobs) - len(self._unsent)
        # A stream begins only once its first jobs fit, so that a refusal still has its status.
        while unstarted if streams else self._unfinished:
            if (token := self._note(await self._events.get())) is None:
                unstarted -= 1
            else:
                tokens.append(token)
        if not streams:
            return await run_in_threadpool(lambda: json_response(wire.whole(tokens)))
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(self._stream(tokens), media_type="text/event-stream", headers=headers)

    def _submit(self) -> None:
        while self._unsent and self._free_places >= self._replies_of_a_job:
            self._free_places -= self._replies_of_a_job
            if (job := self._unsent.popleft()).detour:
                job.detour.start(self._worker)
            else:
                self._worker.submit(job.request)
            self._metrics.prompt_tokens.inc(job.prompt_tokens)

    async def _cancel_at_the_end(self, request: Request, jobs: list[Job]) -> None:
        """ASGI reports a disconnect when the client leaves, and also once the response has been sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._unsent.clear()
        for job in jobs:
            if job.detour:
                job.detour.cancelled.set()
            if not job.request.done.is_set():
                self._worker.cancel(job.request)
        self._events.put_nowait(ApiError("The client left.", status=CLIENT_LEFT))

    async def _stream(self, earlier: list[Token]) -> AsyncIterator[str]:
        yield self._wire.begin() + "".join(map(self._wire.add, earlier))
        while self._unfinished:
            try:
                token = self._note(await asyncio.wait_for(self._events.get(), KEEP_ALIVE_SECONDS))
            except asyncio.TimeoutError:
                yield f": {self._detour.progress.line if self._detour else 'reading'}\n\n"
            except ApiError as error:
                self._metrics.failures.inc(error.status >= 500)
                yield self._wire.fail(error)
                return
            else:
                if token and (lines := self._wire.add(token)):
                    yield lines
        yield self._wire.end()

    def _note(self, event: Event) -> Token | None:
        """None for a job's start."""
        if isinstance(event, Exception):
            raise failure(event)
        if isinstance(event, Started):
            self._wire.cached_tokens += event.cached_tokens
            self._metrics.cached_tokens.inc(event.cached_tokens)
            return None
        if self._began is not None:
            self._metrics.first_token.observe(time.monotonic() - self._began)
            self._began = None
        self._metrics.generated_tokens.inc()
        if event.finish_reason is not None:
            self._unfinished, self._free_places = self._unfinished - 1, self._free_places + 1
            self._submit()
        return event
