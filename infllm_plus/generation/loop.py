"""The generation loop. Between two passes of the engine, requests join and leave.

A request goes through three stages. It *reads* what the prefix cache lacks of the text before its question. It *asks*:
the question goes through the model, and selects what is in view. Then each of its replies is *decoded* on a fork.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from infllm_plus.engine.engine import Engine
from infllm_plus.engine.finite import check_logits
from infllm_plus.engine.notice import tell_span_once
from infllm_plus.engine.patch import require_patch
from infllm_plus.engine.recovery import is_out_of_memory
from infllm_plus.engine.sequence import Output, Sequence
from infllm_plus.errors import MemoryBudgetError
from infllm_plus.generation.drafting import TOKENS_IN_A_PASS, Drafter
from infllm_plus.generation.ids import Ids, as_tensor
from infllm_plus.generation.prefixes import Prefixes
from infllm_plus.generation.request import Logprob, Progress, Reply, Request, Started, end_tokens
from infllm_plus.generation.sampling import Sampler
from infllm_plus.generation.stock import generate_reply
from infllm_plus.generation.waiting import TOKENS_AT_ONCE, Queue
from infllm_plus.hf.cache import MemoryCache, cache_of, open_cache, require_state
from infllm_plus.hf.forward import run_head
from infllm_plus.hf.state import Selection
from infllm_plus.index.sentences import spelling_of
from infllm_plus.methods.step import Call, Phase
from infllm_plus.models.placement import placement_of
from infllm_plus.text.tokens import int_array

PLACES = 16
# Where a sequence cannot go back, forks are also cached this many steps before the question, for other endings.
_STEPS_BACK = (1, 4, 16)
_CHUNKS_IN_A_CALL = 16  # A call's end waits for the device, and its ids take 8 bytes each.


def _explained(error: Exception) -> Exception:
    if not is_out_of_memory(error):
        return error
    explained = MemoryBudgetError(
        "Memory ran out although the plan allowed this answer, so something else is using it. Free that, or set "
        "device_memory and host_memory to what is really there."
    )
    explained.__cause__ = error
    return explained


class Loop:
    """Runs at most `places` replies at once. A request that fails gets `on_error(error)`, and the others go on.

    A loop that `is_shared` by several clients reads in short passes while any reply is being decoded, and refuses a
    request that could outgrow the budgets.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prefixes: Prefixes | None = None,
        places: int = PLACES,
        is_shared: bool = False,
        on_error: Callable[[Exception], Exception] = _explained,
    ) -> None:
        self.model, self.patch = model, require_patch(model)
        self.prefixes = prefixes or Prefixes(MemoryCache(model))
        # This refuses what was read before the model was moved or patched anew, and will do so for the new prefixes.
        open_cache(self.prefixes.origin, self.patch, self.patch.decoder)[1].placement = placement_of(self.patch.decoder)
        self.spelling = spelling_of(tokenizer)
        # A card would lose its CUDA graph, recurrent states are slow to take back, and kv_dtype would round blocks.
        config, attends = self.patch.config, all(layer.attends for layer in self.patch.setup.layers)
        self.drafts = model.device.type == "cpu" and attends and not (config.kv_dtype or config.compile_decoding)
        self.runs: dict[Request, Run] = {}
        self.queue = Queue(model, self.prefixes, self.runs, places, is_strict=is_shared)
        self.engine = Engine(self.patch, self.queue.chunk)
        self.places, self.is_shared, self._on_error = places, is_shared, on_error
        self._largest_chunk: int | None = None  # Since a larger one ran out of memory.
        self._may_start = False  # Whether anything has changed for the waiting requests.

    def generate(self, requests: Iterable[Request], progress: bool = False) -> Iterator[Request]:
        """Each request when it is done, in their order. One that failed raises from its `result()`.

        A request is taken only when there is a place for it. Closing the iterator, as an interrupt does, cancels the
        rest. With `progress`, a long reading shows a bar.
        """
        pending, requests, bar = deque[Request](), iter(requests), None
        try:
            while True:
                while len(self.runs) + len(self.queue.waiting) < self.places and len(pending) < 4 * self.places:
                    if (request := next(requests, None)) is None:
                        break
                    pending.append(request)
                    self.add(request)
                if not pending:
                    return
                if pending[0].done.is_set():
                    yield pending.popleft()
                    continue
                self.step()
                if progress:
                    bar = _show_reading(self.runs.get(pending[0]), bar, self.patch.sizes.n_local)
        finally:
            _show_reading(None, bar, 0)
            for request in pending:
                self.end(request)

    def add(self, request: Request) -> None:
        self.queue.waiting.append(request)
        self._may_start = True

    def end(self, request: Request) -> None:
        """Free a request's memory, wherever it has got to. It does nothing to one that is done."""
        self.queue.remove(request)
        for sequence in self.runs.pop(request).sequences if request in self.runs else ():
            self.engine.scheduler.remove(sequence)
        self._may_start = True
        self._largest_chunk = self._largest_chunk if self.runs else None
        request.done.set()

    @torch.no_grad()
    def step(self) -> None:
        """Start what fits, run one pass, and let each request go on from its share of it."""
        self._start_waiting()
        with self._failing(*self.runs):  # The engine deals with a failed pass. This is for what they all share.
            logits = self._logits(self._run_pass())
            for request, run in list(self.runs.items()):
                with self._failing(request):
                    self._may_start |= run.go_on(logits)
                    if not run.sequences:
                        self.end(request)

    def draft_room(self) -> int:
        """How many drafted tokens a reply may add to the next pass. A pass with a prompt in it is full."""
        if any(run.reader for run in self.runs.values()):
            return 0
        return TOKENS_IN_A_PASS // max(1, sum(len(run.sequences) for run in self.runs.values())) - 1

    def _start_waiting(self) -> None:
        may_start, self._may_start = self._may_start or not self.runs, False
        for request in list(self.queue.waiting) if may_start else ():
            with self._failing(request):
                if start := self.queue.try_to_start(request):
                    sequence, match = start
                    tell_span_once(self.patch, len(request.prompt.ids))
                    self.engine.scheduler.most_tokens = self.queue.chunk
                    self.runs[request] = Run(self, request, sequence, match.shared)
                    request.listener(Started(match.length))

    def _run_pass(self) -> list[Output]:
        scheduler, most = self.engine.scheduler, min(self.queue.chunk, self._largest_chunk or self.queue.chunk)
        decoding = sum(sequence.phase is Phase.DECODE for sequence in scheduler.running)
        if decoding and self.is_shared:  # A reading goes one step at a time, and their tokens share its pass.
            most = min(most, self.patch.sizes.exc_block_size + decoding)
        scheduler.most_tokens = most
        outputs = self.engine.step() if scheduler.running else []  # A reading may need no pass.
        if scheduler.most_tokens < most:
            self._largest_chunk = scheduler.most_tokens
        return outputs

    def _logits(self, outputs: list[Output]) -> dict[Sequence, Tensor]:
        """[tokens, vocabulary] for a question's last token and for decoded ones, from one run of the head."""
        reading = {run.reader for run in self.runs.values() if run.is_reading}
        states = {
            own.sequence: own.states[0] if own.chunk.phase is Phase.DECODE else own.states[0][-1:]
            for own in outputs
            if own.chunk.phase is Phase.DECODE or (own.sequence.phase is None and own.sequence not in reading)
        }
        if not states:
            return {}
        decoded = outputs[0].states_class(last_hidden_state=torch.cat([*states.values()])[None])
        logits = run_head(self.patch.model, decoded)[0].float()
        return dict(zip(states, logits.split([len(own) for own in states.values()]), strict=True))

    @contextmanager
    def _failing(self, *requests: Request) -> Iterator[None]:
        """An error inside ends these requests, and no others."""
        try:
            yield
        except Exception as error:
            told = self._on_error(error)
            for request in requests:
                if not request.done.is_set():
                    request.error = told
                    self.end(request)
                    request.listener(told)


@dataclass(eq=False)
class _Branch:
    """One reply while it is being decoded."""

    reply: Reply
    sequence: Sequence
    sampler: Sampler | None
    drafter: Drafter | None
    draft: list[int] = field(default_factory=list)  # The end of the call under way.
    logits: list[Tensor] = field(default_factory=list)  # Of the call under way, which may take several passes.


class Run:
    """One request's course. `sequence` holds the start of the prompt.

    `shared` is where the prompt parts from one that was read before. The next prompt may well part there too.
    """

    def __init__(self, loop: Loop, request: Request, sequence: Sequence, shared: int) -> None:
        self._loop, self._request, self._prompt = loop, request, request.prompt
        self.reader: Sequence | None = sequence  # Until the prompt has been taken in.
        self.is_reading = True
        self._branches: list[_Branch] = []
        self._selections: list[Selection] = []  # The question's.
        prompt, sizes, edge_before = self._prompt, loop.patch.sizes, loop.prefixes.edges(self._prompt.ids)
        self.read_end = end = edge_before(prompt.question_start)
        self._worth_keeping, self._earlier = {edge_before(prompt.lasting)}, set[int]()
        if loop.is_shared:  # Other clients may send the same text with another end.
            self._worth_keeping |= {end, shared}
            self._earlier = {edge_before(max(0, end - n * sizes.exc_block_size)) for n in _STEPS_BACK}
        stops = {end, *map(edge_before, range(sequence.length, end, _CHUNKS_IN_A_CALL * sizes.chunk_size))}
        if loop.prefixes.most:
            stops |= self._worth_keeping | self._earlier
        elif len(prompt.ids) <= sizes.n_local:  # Every token sees all before it, so one call gives the same.
            stops.clear()
        self._stops = deque(sorted(stop for stop in stops if sequence.length < stop <= end))
        self._read_or_ask(sequence)

    @property
    def sequences(self) -> list[Sequence]:
        return [self.reader] if self.reader else [branch.sequence for branch in self._branches]

    def go_on(self, logits: Mapping[Sequence, Tensor]) -> bool:
        """After a pass. Returns whether a reading has reached a stop, for which other requests may have waited."""
        for sequence in self.sequences:
            if sequence.error is not None:
                raise sequence.error
        if (reader := self.reader) is None:
            for branch in [branch for branch in self._branches if branch.sequence in logits]:
                branch.logits.append(logits[branch.sequence])
                if branch.sequence.phase is None:
                    self._decode(branch)
        elif reader.phase is None and self.is_reading:
            is_needed = reader.length in self._earlier and not self._loop.prefixes.can_go_anywhere(reader)
            if is_needed or reader.length in self._worth_keeping:
                self._loop.queue.keep(self._request, reader)
            self._read_or_ask(reader)
            return True
        elif reader.phase is None:
            self._branch_out(reader, logits[reader])
        return False

    def _read_or_ask(self, reader: Sequence) -> None:
        loop, prompt, start, end = self._loop, self._prompt, reader.length, len(self._prompt.ids)
        if self._stops:
            stop = self._stops.popleft()
            call = self._call(None, start, stop, stop, read_only=True, final_length=end, ends_text=not self._stops)
        elif self._request.sampling.options and self._request.sampling.needs_generate(loop.model):
            state = require_state(cache := cache_of(loop.model, reader))
            state.spelling, state.marks, self.reader = loop.spelling, prompt.marks, None
            return generate_reply(loop.model, self._request, cache, self._question_tokens)
        else:
            self.is_reading, call = False, self._call(self._selections, start, end, end, final_length=end)
        loop.engine.prepare(reader, call)
        return self._add(reader, call, as_tensor(prompt.ids[start : call.stop]))

    def _branch_out(self, reader: Sequence, logits: Tensor) -> None:
        request, ids = self._request, self._prompt.ids
        for number, reply in enumerate(request.replies):
            reply.selections, sampler, drafter = list(self._selections), None, None
            if reply.parser.most_tokens:
                history = Ids(ids.document, ids.kept, ids.rest + int_array(reply.given))
                sampler = Sampler(self._loop.model, request.sampling, history, number, logits.device)
                drafter = Drafter(history, self._selections, self._loop.patch.sizes.span) if self._loop.drafts else None
            # A single given token is scored by the prompt's logits, so its sequence never goes on.
            forks = number and (sampler or len(reply.given) > 1)
            self._branches.append(_Branch(reply, reader.fork() if forks else reader, sampler, drafter, [], [logits]))
        self.reader = None
        for branch in list(self._branches):
            self._decode(branch)

    def _decode(self, branch: _Branch) -> None:
        """Use the logits of the call that has just ended, and begin the next one."""
        reply, sequence, logits = branch.reply, branch.sequence, torch.cat(branch.logits)
        branch.logits.clear()
        if not logits.amax() < torch.inf:
            sequence.check_decoded()  # It names the layer, if the head is not to blame.
            check_logits(logits.amax(0)[None, None])
        scored = len(reply.logprobs) if reply.given else 0
        if tokens := list(reply.given[scored : scored + len(logits)]):
            reply.logprobs += (logprobs := _logprobs(logits[: len(tokens)], tokens, self._request.top_logprobs))
            # The last given token goes through the model only if the reply goes on after it.
            unread = reply.given[scored + len(tokens) - 1 : len(reply.given) - (branch.sampler is None)]
            following = [] if len(tokens) < len(logits) else list(unread[:TOKENS_AT_ONCE])
            self._request.listener(Progress(reply, [], logprobs, not following and branch.sampler is None))
        if len(tokens) < len(logits):
            following = self._take_tokens(branch, logits[len(tokens) :])
        if not following:
            self._branches.remove(branch)
            return
        self._loop.queue.admit_more(self._request, self.sequences)
        start, stop = sequence.length, sequence.length + len(following)
        undo_from = start + 1 if branch.draft else None
        call = self._call(
            reply.selections, start, start, stop, is_decoding=True, final_length=stop, undo_from=undo_from
        )
        self._add(sequence, call, torch.tensor(following, device="cpu"))

    def _take_tokens(self, branch: _Branch, logits: Tensor) -> list[int]:
        """Choose tokens for as long as they equal the draft. Returns the next call's input, or nothing at the end."""
        reply, sequence, draft = branch.reply, branch.sequence, deque(branch.draft)
        for row in logits:
            token = self._take_token(branch, row)
            if reply.parser.is_done or not draft or token != draft[0]:
                break
            draft.popleft()
        if draft:  # The rest was a wrong guess, and so is whatever was selected for it.
            sequence.crop(sequence.length - len(draft))
            reply.selections[:] = [own for own in reply.selections if own.position < sequence.length]
        if reply.parser.is_done:
            return []
        room = min(self._loop.draft_room(), reply.parser.most_tokens - reply.parser.tokens - 1)
        if renewal := sequence.method.next_renewal(sequence.length):  # A selection for a wrong guess would be wasted.
            room = min(room, renewal - sequence.length - 1)
        if branch.drafter:
            constraint = branch.sampler and branch.sampler.constraint
            branch.draft = (constraint.forced()[: max(0, room)] if constraint else []) or branch.drafter.draft(room)
        return [token, *branch.draft]

    def _take_token(self, branch: _Branch, logits: Tensor) -> int:
        """Choose a token from `logits` [vocabulary], and tell the listener."""
        request, reply, parser = self._request, branch.reply, branch.reply.parser
        assert branch.sampler is not None
        token, has_ended = branch.sampler.choose(logits)
        deltas, logprobs = parser.feed([token]), []
        if request.top_logprobs is not None and (reply.given or token not in parser.end_ids):
            reply.logprobs += (logprobs := _logprobs(logits[None], [token], request.top_logprobs))
        if has_ended or parser.is_done:
            parser.is_cut &= token not in end_tokens(request.sampling.option(self._loop.model, "eos_token_id"))
            if (constraint := branch.sampler.constraint) and not parser.tool_calls:
                parser.is_cut = constraint.is_broken_off or (parser.is_cut and not constraint.is_complete)
            deltas += parser.finish()
        request.listener(Progress(reply, deltas, logprobs, parser.is_done))
        if branch.drafter:
            branch.drafter.add(token)
        return token

    @property
    def _question_tokens(self) -> int | None:
        prompt = self._prompt
        return len(prompt.ids) - prompt.question_start if prompt.is_question_known else None

    def _call(self, selections: list[Selection] | None, *positions: int, **details: Any) -> Call:
        """What the model selects in it is added to `selections`. A call that only reads has None."""
        if selections is not None:

            def report(
                position: int, layer: int | None, ranges: Iterable, scores: Iterable[float], focus: float | None
            ) -> None:
                selections.append(Selection(0, layer, position, list(ranges), list(scores), focus))

            details |= {"report": report, "question_tokens": self._question_tokens}
        return Call(*positions, spelling=self._loop.spelling, marks=self._prompt.marks, **details)  # type: ignore

    def _add(self, sequence: Sequence, call: Call, ids: Tensor) -> None:
        self._loop.engine.add(sequence, call, ids)
        if sequence.error is not None:  # No pass may follow that would bring it to light.
            raise sequence.error


def _logprobs(logits: Tensor, tokens: list[int], top: int | None) -> list[Logprob]:
    """Of each of `tokens`, under its row of `logits` [tokens, vocabulary]."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    values, ids = (own.tolist() for own in logprobs.topk(min(top or 0, logits.shape[1])))
    return [Logprob(token, chosen[n], list(zip(ids[n], values[n], strict=True))) for n, token in enumerate(tokens)]


def _show_reading(run: Run | None, bar: tqdm | None, least: int) -> tqdm | None:
    """The bar for `run`, if it has had more than `least` tokens to read. Any other is closed."""
    if run is None or run.reader is None or not run.is_reading:
        if bar is not None:
            bar.update(0 if run is None else bar.total - bar.n)
            bar.close()
        return None
    left = max(0, run.read_end - run.reader.progress)
    if bar is None:
        return tqdm(total=left, desc="Reading", unit="token") if left > least else None
    bar.update(bar.total - left - bar.n)
    return bar
