"""The one thread that touches the model. Between two passes of the engine, jobs join and leave."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from infllm_plus.engine.admission import admit, could_fit_alone, try_to_admit
from infllm_plus.engine.engine import Engine
from infllm_plus.engine.heads import find_heads
from infllm_plus.engine.notice import tell_span_once
from infllm_plus.engine.patch import require_patch
from infllm_plus.engine.sequence import Output, Sequence
from infllm_plus.hf.forward import run_head
from infllm_plus.methods.step import Phase
from infllm_plus.plan.shape import Workload
from infllm_plus.server.errors import ApiError, failure
from infllm_plus.server.job import Job, Started
from infllm_plus.server.limits import Limits
from infllm_plus.server.prefixes import Match, Prefix, Prefixes
from infllm_plus.server.run import Run
from infllm_plus.text.prompt import shared_length


class Worker:
    """Other threads may call `submit`, `cancel` and `stop`, and count `waiting`, `runs` and the idle `prefixes`."""

    def __init__(self, model: Any, limits: Limits, document: Prefix | None) -> None:
        self._patch = patch = require_patch(model)
        self._limits = limits
        self._chunk = admit(patch, patch.setup, Workload(((0, 1),)))
        self._largest_chunk: int | None = None  # Since a larger one ran out of memory.
        find_heads(patch, patch.setup, self._chunk)  # Later, it would hold up every running request.
        self._engine = Engine(patch, self._chunk)
        self.prefixes = Prefixes(patch.setup, limits.caches, document)
        self.waiting: list[Job] = []
        self.runs: dict[Job, Run] = {}
        self._may_start = False  # Whether anything has changed for the waiting jobs.
        self._has_failed = False
        self._inbox: SimpleQueue[tuple[str, Job] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._loop, name="infllm-plus engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._inbox.put(("submit", job))

    def cancel(self, job: Job) -> None:
        """It does nothing to a job that has ended."""
        self._inbox.put(("cancel", job))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    @torch.no_grad()
    def _loop(self) -> None:
        while self._take_messages():
            self._start_waiting_jobs()
            with self._failing(*self.runs):  # The engine deals with a failed pass. This is for what they all share.
                if self.runs:
                    self._step()
            if self._has_failed:
                self._has_failed = False
                gc.collect()  # A failed sequence and its error's traceback hold each other.

    def _take_messages(self) -> bool:
        """Wait for one if there is nothing else to do. Returns whether to go on."""
        while not self._inbox.empty() or not (self.runs or self.waiting):
            self._largest_chunk = self._largest_chunk if self.runs else None
            if (message := self._inbox.get()) is None:
                return False
            if message[0] == "submit":
                self.waiting.append(message[1])
                self._may_start = True
            else:
                self._drop(message[1])
            del message  # Or its prompt would stay until the next one comes.
        return True

    def _step(self) -> None:
        scheduler, step = self._engine.scheduler, self._patch.sizes.exc_block_size
        decoding = sum(sequence.phase is Phase.DECODE for sequence in scheduler.running)
        most = min(self._chunk, self._largest_chunk or self._chunk)
        # While replies are being decoded, a reading goes one step at a time, and their tokens share its pass.
        scheduler.most_tokens = most = min(most, step + decoding) if decoding else most
        logits = self._logits(self._engine.step() if scheduler.running else [])  # A reading may need no pass.
        if scheduler.most_tokens < most:
            self._largest_chunk = scheduler.most_tokens
        for job, run in list(self.runs.items()):
            with self._failing(job):
                run.go_on(logits, self._keep)
                if not run.sequences:
                    self._drop(job)

    def _logits(self, outputs: list[Output]) -> dict[Sequence, Tensor]:
        """[vocabulary] for each sequence that is due for a token."""
        reading = {run.reader for run in self.runs.values() if run.is_reading}
        due = [output for output in outputs if output.sequence.phase is None and output.sequence not in reading]
        if not due:
            return {}
        states = torch.stack([output.states[0][-1] for output in due])[None]
        logits = run_head(self._patch.model, due[0].states_class(last_hidden_state=states))[0].float()
        return {output.sequence: own for output, own in zip(due, logits, strict=True)}

    def _start_waiting_jobs(self) -> None:
        """In order of arrival. Only a job that waits for another's reading is passed over."""
        may_start, self._may_start = self._may_start, False
        for job in list(self.waiting) if may_start else ():
            with self._failing(job):
                if sum(len(own.parsers) for own in [*self.runs, job]) > self._limits.running:
                    return
                end = self.prefixes.edge(job.prompt.ids, job.prompt.question_start)
                match = self.prefixes.find(job.prompt.ids, end)
                if not self._is_being_read(job, match.length, end) and not self._start(job, match):
                    return

    def _is_being_read(self, job: Job, held: int, end: int) -> bool:
        """Whether to wait for another job's reading. Two readings take turns, so waiting pays up to twice the gain."""
        for run in self.runs.values():
            if run.reader and run.is_reading and self.prefixes.most:
                shared = min(end, run.read_end, shared_length(run.job.prompt.ids, job.prompt.ids))
                if run.read_end - run.reader.length <= 2 * (self.prefixes.edge(job.prompt.ids, shared) - held):
                    return True
        return False

    def _start(self, job: Job, match: Match) -> bool:
        """False if it must wait for the memory that running jobs hold."""
        patch, prefixes, source = self._patch, self.prefixes, match.prefix
        lasting = min(match.length, shared_length(prefixes.document.ids, job.prompt.ids)) if prefixes.document else 0
        # First of all, since idle caches must not be dropped for a job that can never fit.
        if not could_fit_alone(patch, patch.setup, self._workload({job: lasting})):
            raise _too_large(job)
        if self._make_room({job: match.length}, source):
            sequence = source.sequence.fork() if source else Sequence(patch.setup)
        elif self.runs:
            return False
        elif source and source is not prefixes.document:  # There may be room for it, if not for a copy.
            prefixes.idle.remove(source)
            if not self._make_room({job: match.length}, None, taken=source.sequence):
                self._may_start = True  # It starts from nothing, once this cache has gone.
                return False
            sequence = source.sequence
        else:
            raise _too_large(job)
        sequence.crop(match.length)
        tell_span_once(patch, len(job.prompt.ids))
        self.waiting.remove(job)
        job.emit(Started(len(job.prompt.ids), match.length))
        self.runs[job] = Run(job, sequence, match.shared, patch, self._engine, prefixes)
        return True

    def _keep(self, job: Job, reader: Sequence) -> None:
        """Keep a fork of what has been read so far, if the budgets allow."""
        ids, self._may_start = job.prompt.ids[: reader.length], True
        if self.prefixes.most and not self.prefixes.holds(ids):
            self.prefixes.drop_starts_of(ids, reader)
            if self._make_room({}, None, more_rows=1):
                self.prefixes.add(ids, reader.fork())

    def _make_room(
        self, joining: dict[Job, int], source: Prefix | None, more_rows: int = 0, taken: Sequence | None = None
    ) -> bool:
        """Drop idle caches other than `source` until every job could reach its `max_tokens`."""
        held = {job: min(own.length for own in run.sequences) for job, run in self.runs.items()}
        busy = {sequence for run in self.runs.values() for sequence in run.sequences} | ({taken} if taken else set())
        work = self._workload(held | joining, more_rows)
        while (chunk := try_to_admit(self._patch, self._patch.setup, work, busy)) is None:
            if not self.prefixes.drop_oldest(but=source):
                return False
        self._chunk = chunk
        return True

    def _workload(self, held: dict[Job, int], more_rows: int = 0) -> Workload:
        """`held` are the tokens that each job has taken in. A job's replies share its prompt."""
        reads = tuple(
            (max(tokens, len(job.prompt.ids)) if n else tokens, len(job.prompt.ids) + job.max_tokens)
            for job, tokens in held.items()
            for n in range(len(job.parsers))
        )
        question = max(len(job.prompt.ids) - job.prompt.question_start for job in held)
        decoded = max(job.max_tokens for job in held)
        return Workload(reads, len(reads) + more_rows, question=question, generates=True, decoded=decoded)

    def _drop(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        for sequence in self.runs.pop(job).sequences if job in self.runs else ():
            self._engine.scheduler.remove(sequence)
        self._may_start = True

    @contextmanager
    def _failing(self, *jobs: Job) -> Iterator[None]:
        """An error inside ends these jobs, and no others."""
        try:
            yield
        except Exception as error:
            refusal = failure(error)
            self._has_failed |= not isinstance(error, ApiError)
            for job in jobs:
                self._drop(job)
                job.emit(refusal)


def _too_large(job: Job) -> ApiError:
    return ApiError(
        f"A prompt of {len(job.prompt.ids):,} tokens, with n={len(job.parsers)} and max_tokens={job.max_tokens:,}, "
        "does not fit this server's memory. Lower one of those, or start it with more memory or a spill_dir.",
        code="context_length_exceeded",
    )
