"""Which waiting request starts next, from which cached prefix, and whether the memory budgets allow it."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from infllm_plus.engine.admission import admit, could_fit_alone, try_to_admit
from infllm_plus.engine.patch import require_patch
from infllm_plus.engine.sequence import Sequence
from infllm_plus.errors import MemoryBudgetError
from infllm_plus.generation.prefixes import Match, Prefix, Prefixes
from infllm_plus.generation.request import Request
from infllm_plus.plan.shape import Workload

TOKENS_AT_ONCE = 64  # Of a reply: the given tokens that one call scores, and those admitted ahead if not all fit.


class TooLargeError(MemoryBudgetError):
    """The request would not fit even if nothing else ran."""


class Running(Protocol):
    """What the queue needs to know of a request that has started."""

    read_end: int
    reader: Sequence | None
    is_reading: bool

    @property
    def sequences(self) -> list[Sequence]: ...


class Queue:
    """A request starts once all that run could reach their limits beside it, and at most `places` replies run at once.

    One that would not fit even alone is refused if `is_strict`. Otherwise it runs alone, is admitted again every
    `TOKENS_AT_ONCE` tokens, and fails only if it really gets too long.
    """

    def __init__(
        self, model: Any, prefixes: Prefixes, runs: Mapping[Request, Running], places: int, is_strict: bool
    ) -> None:
        self._model, self._patch, self._setup = model, require_patch(model), prefixes.setup
        self._prefixes, self._runs, self._places, self._is_strict = prefixes, runs, places, is_strict
        self.waiting: list[Request] = []
        self.chunk = self._setup.sizes.exc_block_size  # The most tokens in one pass that the budgets allow.
        self._admitted: int | None = None  # The length that fits, if the one request that runs could outgrow that.
        # The oldest request that found no room, and those that were running then.
        self._blocked: tuple[Request, set[Request]] | None = None

    def try_to_start(self, request: Request) -> tuple[Sequence, Match] | None:
        """A sequence that holds the start of the prompt, or None if it must wait. Ask in the order of arrival."""
        prefixes, prompt = self._prefixes, request.prompt
        end = prefixes.edges(prompt.ids)(prompt.question_start)
        match = prefixes.find(prompt.ids, end)
        if self._is_being_read(request, match.length, end) or not self._may_pass(request, match):
            return None
        has_places = not self._runs or self._has_places([*self._runs, request])
        if not has_places or (sequence := self._sequence_for(request, match)) is None:
            self._blocked = self._blocked or (request, set(self._runs))
            return None
        sequence.crop(match.length)
        self.remove(request)
        return sequence, match

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        if self._blocked and self._blocked[0] is request:
            self._blocked = None
        elif self._blocked:
            self._blocked[1].discard(request)

    def keep(self, request: Request, reader: Sequence) -> None:
        """Cache a fork of what has been read so far, if the budgets allow."""
        prefixes, ids = self._prefixes, request.prompt.ids.first(reader.length)
        if prefixes.most and not prefixes.holds(ids):
            prefixes.drop_starts_of(ids, reader)
            if self._make_room({}, None, more_rows=1):
                prefixes.add(ids, reader.fork())

    def admit_more(self, request: Request, sequences: list[Sequence]) -> None:
        """Before a call. It raises if the request was admitted only in part, and its next tokens do not fit."""
        if self._admitted is not None and (held := min(own.length for own in sequences)) >= self._admitted:
            self._admitted = max(held, len(request.prompt.ids)) + TOKENS_AT_ONCE
            ahead = min(request.most_tokens, self._admitted - len(request.prompt.ids))
            self.chunk = admit(self._patch, self._setup, self._workload({request: held}, most_tokens=ahead), sequences)

    def _may_pass(self, request: Request, match: Match) -> bool:
        """A short request may pass a blocked one, for as long as that would have to wait for older ones anyway."""
        if self._blocked is None or self._blocked[0] is request:
            return True
        blocked, elders = self._blocked
        if len(request.prompt.ids) - match.length > self._setup.sizes.span or not elders:
            return False
        return not (self._has_places([*elders, blocked]) and self._could_fit([*elders, blocked]))

    def _is_being_read(self, request: Request, held: int, end: int) -> bool:
        """Whether to wait for another request that is reading the same text, and then start from its cache.

        Side by side, both would read at half speed. So waiting is faster if the other has at most twice as many
        tokens left as it will spare this one.
        """
        ids = request.prompt.ids
        for other, run in self._runs.items():
            if run.reader and run.is_reading and self._prefixes.most:
                shared = self._prefixes.edges(ids)(min(end, run.read_end, other.prompt.ids.shared_with(ids)))
                if run.read_end - run.reader.length <= 2 * (shared - held):
                    return True
        return False

    def _sequence_for(self, request: Request, match: Match) -> Sequence | None:
        prefixes, source = self._prefixes, match.prefix
        is_idle = source in prefixes.idle
        # First of all, since idle caches must not be dropped for a request that can never fit.
        could_fit = self._could_fit([request])
        if could_fit and self._make_room({request: match.length}, source):
            self._admitted = None
            if source is None:
                return Sequence(self._setup)
            sequence = source.sequence.fork()
            if is_idle:  # Only the original can fill its half-empty slabs, so the fork stays behind.
                sequence, source.sequence = source.sequence, sequence
            return sequence
        if self._runs and (could_fit or not self._is_strict):
            return None
        if could_fit and source and is_idle:  # There may be room for it, if not for a copy.
            prefixes.idle.remove(source)
            if self._make_room({request: match.length}, None, taken=source.sequence):
                return source.sequence
            return None  # It starts from nothing at the next step, when this cache has gone.
        if self._is_strict:
            raise TooLargeError(
                f"A prompt of {len(request.prompt.ids):,} tokens, with n={len(request.replies)} and max_tokens="
                f"{request.most_tokens:,}, does not fit the memory budgets. Lower one of those, raise device_memory "
                "or host_memory, or set a spill_dir."
            )
        self._admitted, sequence = 0, source.sequence.fork() if source else Sequence(self._setup)
        self.admit_more(request, [sequence])
        return sequence

    def _has_places(self, requests: Collection[Request]) -> bool:
        return sum(len(own.replies) for own in requests) <= self._places

    def _could_fit(self, requests: Collection[Request]) -> bool:
        """Whether they would fit if nothing else but the document were in memory."""
        held = {own: min(own.prompt.question_start, self._prefixes.of_document(own.prompt.ids)) for own in requests}
        return could_fit_alone(self._patch, self._setup, self._workload(held))

    def _make_room(
        self, joining: dict[Request, int], source: Prefix | None, more_rows: int = 0, taken: Sequence | None = None
    ) -> bool:
        """Drop idle caches other than `source` until every request could reach its limit."""
        held = {request: min(own.length for own in run.sequences) for request, run in self._runs.items()}
        busy = {own for run in self._runs.values() for own in run.sequences} | ({taken} if taken else set())
        work = self._workload(held | joining, more_rows)
        while (chunk := try_to_admit(self._patch, self._setup, work, busy)) is None:
            if not self._prefixes.drop_oldest(but=source):
                return False
        self.chunk = chunk
        return True

    def _workload(self, held: dict[Request, int], more_rows: int = 0, most_tokens: int | None = None) -> Workload:
        """`held` are the tokens that each request has taken in. A request's replies share its prompt."""
        reads = tuple(
            (max(tokens, len(own.prompt.ids)) if n else tokens, len(own.prompt.ids) + (most_tokens or own.most_tokens))
            for own, tokens in held.items()
            for n in range(len(own.replies))
        )
        given = max(len(reply.given) for own in held for reply in own.replies)
        return Workload(
            reads,
            len(reads) + more_rows,
            question=max(len(own.prompt.ids) - own.prompt.question_start for own in held),
            opening=max(max(own.prompt.marks.opening_end, len(own.prompt.marks.opening or ())) for own in held),
            logits=max(1, min(given, TOKENS_AT_ONCE)),
            generates=any(own.sampling.reads_the_prompt(self._model) for own in held),
            decoded=most_tokens or max(own.most_tokens for own in held),
        )
