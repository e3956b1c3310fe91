"""One job's course on the engine: read the text, ask the question, and decode each reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infllm_plus.document.generation import as_tensor
from infllm_plus.document.passages import Passage, attended_tokens
from infllm_plus.engine.engine import Engine
from infllm_plus.engine.finite import check_logits
from infllm_plus.engine.patch import Patch
from infllm_plus.engine.sequence import Sequence
from infllm_plus.hf.state import BatchState, Selection
from infllm_plus.methods.step import Call
from infllm_plus.server.job import Job, Token
from infllm_plus.server.prefixes import Prefixes
from infllm_plus.server.sampling import Sampler

# Where a sequence cannot go back, forks are also kept this many steps before the question, for other endings.
_STEPS_BACK = (1, 4, 16)


@dataclass(eq=False)
class _Reply:
    number: int
    sequence: Sequence
    sampler: Sampler
    trace: list[Selection]


class Run:
    """`sequence` holds the start of the prompt. It reads on, and `keep` is offered it at each of its `stops`.

    `shared` is where the prompt parts from one that was read before. The next prompt may well part there too.
    """

    def __init__(
        self, job: Job, sequence: Sequence, shared: int, patch: Patch, engine: Engine, prefixes: Prefixes
    ) -> None:
        self.job, self._patch, self._engine, self._prefixes = job, patch, engine, prefixes
        self.reader: Sequence | None = sequence  # Until the prompt has been taken in.
        self.replies: list[_Reply] = []
        self._trace: list[Selection] = []
        self._has_asked = False
        prompt = job.prompt
        self.read_end = end = prefixes.edge(prompt.ids, prompt.question_start)
        self._branches = {end, shared, prefixes.edge(prompt.ids, prompt.lasting)}
        earlier = {prefixes.edge(prompt.ids, max(0, end - n * patch.sizes.exc_block_size)) for n in _STEPS_BACK}
        self._stops = sorted(stop for stop in self._branches | earlier if sequence.length < stop <= end)
        self._begin_call(sequence)

    @property
    def sequences(self) -> list[Sequence]:
        return [self.reader] if self.reader else [reply.sequence for reply in self.replies]

    @property
    def is_reading(self) -> bool:
        """Whether it is still before the question, and so wants no logits."""
        return not self._has_asked

    def go_on(self, logits: Mapping[Sequence, Tensor], keep: Callable[[Job, Sequence], None]) -> None:
        """After a pass. `logits` are those of the sequences whose call it ended."""
        for sequence in self.sequences:
            if sequence.error is not None:
                raise sequence.error
        if (reader := self.reader) is None:
            for reply in [reply for reply in self.replies if reply.sequence in logits]:
                self._take_token(reply, logits[reply.sequence])
        elif reader.phase is None and self.is_reading:
            if reader.length in self._branches or not self._prefixes.can_go_anywhere(reader):
                keep(self.job, reader)
            self._begin_call(reader)
        elif reader.phase is None:
            self._branch(reader, logits[reader])

    def _begin_call(self, reader: Sequence) -> None:
        prompt, start, end = self.job.prompt, reader.length, len(self.job.prompt.ids)
        if self._stops:
            stop = self._stops.pop(0)
            call = Call(start, stop, stop, read_only=True, final_length=end, ends_text=not self._stops)
        else:
            self._has_asked = True
            call = Call(start, end, end, final_length=end, **self._asking(self._trace))
        self._engine.prepare(reader, call)
        self._add(reader, call, as_tensor(prompt.ids[start : call.stop]))

    def _branch(self, reader: Sequence, logits: Tensor) -> None:
        job, defaults = self.job, self._patch.model.generation_config
        for n, number in enumerate(job.parsers):
            sampler = Sampler(job.body, defaults, job.prompt.ids, n, logits.device)
            self.replies.append(_Reply(number, reader.fork() if n else reader, sampler, list(self._trace)))
        self.reader = None
        for reply in list(self.replies):
            self._take_token(reply, logits)

    def _take_token(self, reply: _Reply, logits: Tensor) -> None:
        job, sequence, parser = self.job, reply.sequence, self.job.parsers[reply.number]
        if not logits.amax() < torch.inf:
            sequence.check_decoded()  # It names the layer, if the head is not to blame.
            check_logits(logits[None, None])
        token = reply.sampler.choose(logits)
        deltas = parser.feed([token])
        one_call = not getattr(job.body, "parallel_tool_calls", True)
        logprobs = job.logprobs.of(logits, token) if job.logprobs and token not in job.end_ids else None
        if not (parser.is_done or (one_call and parser.tool_calls)):
            job.emit(Token(reply.number, deltas, logprobs, None, None))
            start = sequence.length
            call = Call(start, start, start + 1, is_decoding=True, final_length=start + 1, **self._asking(reply.trace))
            self._add(sequence, call, torch.tensor([token], device="cpu"))
            return
        deltas += parser.finish()
        if one_call:  # Some templates give all their calls in one list.
            deltas = [own for own in deltas if own.kind != "tool_call" or own.value is parser.tool_calls[0]]
        reason = "length" if parser.is_cut else "tool_calls" if parser.tool_calls else "stop"
        self.replies.remove(reply)
        job.emit(Token(reply.number, deltas, logprobs, reason, self._passages(reply.trace)))

    def _add(self, sequence: Sequence, call: Call, ids: Tensor) -> None:
        self._engine.add(sequence, call, ids)
        if sequence.error is not None:  # No pass may follow that would bring it to light.
            raise sequence.error

    def _asking(self, trace: list[Selection]) -> dict[str, Any]:
        """What the question's call and the decoding calls have in common."""
        prompt, state = self.job.prompt, BatchState(self._patch.setup, None, traces=[trace])
        return {
            "question_tokens": len(prompt.ids) - prompt.question_start if prompt.is_question_known else None,
            "report": partial(state.report, [0]) if self.job.body.passages else None,
            "boundary": self.job.boundary,
        }

    def _passages(self, trace: list[Selection]) -> list[Passage] | None:
        prompt, start = self.job.prompt, self.job.prompt.question_start
        if not self.job.body.passages or prompt.passages is None:
            return None
        method, sizes = self._patch.setup.method, self._patch.sizes
        window = method.window_start(sizes, range(start, len(prompt.ids))) if method.is_bounded else 0
        return prompt.passages(attended_tokens(trace, sizes, start, window))[: self.job.body.passages]
