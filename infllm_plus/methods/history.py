"""The selections that a row has held, kept so that a crop can go back to any of them."""

from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.methods.step import Ballot, Choice, Favourite, join_ballots

Ballots = dict[int, Ballot]
_Waiting = tuple[tuple[int, Ballots], ...]  # Decoded steps that will vote in the next renewal, by first position.


class Term(NamedTuple):
    """What holds from position `start` on. With no choice the span slides."""

    start: int
    choice: Choice | None = None
    prompt_votes: Tensor | None = None
    renew_at: int | None = None
    favourite: Favourite | None = None
    prompt_end: int = 0


class History:
    def __init__(self) -> None:
        self._terms: list[tuple[Term, _Waiting]] = [(Term(-1), ())]  # Each with what waited when it began.
        self._waiting: _Waiting = ()

    @property
    def current(self) -> Term:
        return self._terms[-1][0]

    @property
    def has_prompt(self) -> bool:
        """Whether a prompt has ended since the last plain reading."""
        return self.current.choice is not None or self.current.renew_at is not None

    @property
    def renews_by_vote(self) -> bool:
        return self.current.choice is not None and self.current.renew_at is not None

    def begin(self, term: Term) -> None:
        on_host: _Waiting = ()
        if self._waiting:  # Joined first, since each copy waits for the device.
            start, layers = self._waiting[0]
            joined = {layer: self.waiting_ballot(layer) for layer in layers}
            on_host = ((start, {layer: Ballot(queries.cpu(), scale) for layer, (queries, scale) in joined.items()}),)
        self._terms.append((term, on_host))
        self._waiting = ()

    def collect(self, start: int) -> Ballots:
        """A box for the ballots of the step at `start`."""
        self._waiting += ((start, {}),)
        return self._waiting[-1][1]

    def waiting_ballot(self, layer: int) -> Ballot:
        return join_ballots(ballots[layer] for _, ballots in self._waiting)

    def crop(self, length: int) -> None:
        while self.current.start >= length:
            self._waiting = self._terms.pop()[1]
        self._waiting = tuple(
            (start, {layer: Ballot(queries[:, : length - start], scale) for layer, (queries, scale) in ballots.items()})
            for start, ballots in self._waiting
            if start < length
        )

    def fork(self) -> "History":
        twin = copy(self)
        twin._terms = list(self._terms)
        return twin

    def held(self) -> Iterator[Held]:
        """Host memory. The few queries that still wait count as activations."""
        for term, waiting in self._terms:
            if term.prompt_votes is not None:
                yield Held(term.prompt_votes, on_device=False)
            for _, ballots in waiting:
                yield from (Held(ballot.queries, on_device=False) for ballot in ballots.values())
