"""What `reread` has in view: selected at a prompt's end, and again when the span is full or the answer moves on."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.index.heads import Queries
from infllm_plus.index.pieces import PieceIndex, piece_sizes
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Slab
from infllm_plus.memory.token_ids import TokenIds
from infllm_plus.methods.context import Context
from infllm_plus.methods.selector import ANSWER_WEIGHT
from infllm_plus.methods.step import Call
from infllm_plus.methods.view import View
from infllm_plus.search.pack import Segment, choose_segments, join_segments
from infllm_plus.search.scoring import Centres, add_second_hop, score_blocks

# Where nothing says where a question starts, it is looked for in this many of the last tokens.
_LONGEST_UNMARKED_QUESTION = 96
# A renewal pays for a new reading if one of the best blocks, this share of topk, is not in view.
_SHARE_THAT_MATTERS = 0.25
# A second hop scans the index with several times a question's tokens. Past this many, a CPU would take seconds for it.
_LONGEST_TEXT_FOR_A_HOP = 1 << 21
_BESIDE_A_HOP = 2  # Blocks on each side of its passage that a hop cannot land on.


class Probe(NamedTuple):
    """Tokens to run, after the text's first few, for the queries of the last `queries` of them."""

    tokens: range
    queries: int
    is_known: bool = True  # Otherwise only the last of them may be the question.
    is_hop: bool = False  # They are the best passage, and only the word heads' queries are needed.


class _State(NamedTuple):
    """What holds once the sequence has `start` tokens. Past the span, no `view` means that a selection is due."""

    start: int
    view: View | None = None
    question: range = range(0)
    scores: Slab | None = None  # The question's, for the blocks before its window.
    centres: Centres | None = None


class _Selection(NamedTuple):
    """One that is under way, for the tokens before `end`. It has the scores of the probes that have run."""

    end: int
    question: range | None  # None in a renewal.
    probes: tuple[Probe, ...]  # Those still to run.
    scores: Tensor | None = None
    centres: Centres | None = None


class ViewSelector:
    def __init__(self, setup: Context) -> None:
        self._setup, self._sizes, self._config = setup, setup.sizes, setup.config
        self._states = [_State(0)]  # Kept, so that a crop can go back to any.
        self._selection: _Selection | None = None
        self._renewed_at: int | None = None

    @property
    def is_answering(self) -> bool:
        return bool(self._states[-1].question)

    @property
    def blocks_wanted(self) -> int:
        return self._sizes.evicted_blocks(self._selection.end) if self._selection else 0

    def view(self, position: int) -> View | None:
        """For the token at `position`."""
        state = self._states[-1]
        return state.view or (View() if position < self._sizes.span else None)

    def holds_until(self, position: int) -> int:
        """Where the next renewal is due, after the token at `position`."""
        state, every = self._states[-1], self._config.renew_every
        if state.view is None:
            return self._sizes.span
        full = position + self._sizes.span - state.view.length(position)
        return min(full, position + every - (position - state.start) % every) if every else full

    def begin_prompt(self, call: Call, is_indexed: bool) -> None:
        self._states.append(_State(call.start + 1))
        if call.read_only:
            return
        length = call.question_tokens or min(_LONGEST_UNMARKED_QUESTION, self._sizes.exc_block_size)
        question = range(max(call.start, call.prompt_end - length), call.prompt_end)
        if not is_indexed:
            self._states.append(_State(call.prompt_end, None, question))
            return
        probes = [Probe(question, len(question), call.question_tokens is not None)]
        if self._config.question_first and not call.question_tokens:
            lead = piece_sizes(self._sizes).lead
            probes.append(Probe(range(lead, self._sizes.n_init), self._sizes.n_init))
        self._selection = _Selection(call.prompt_end, question, tuple(probes))

    def begin_renewal(self, position: int) -> None:
        """Start a selection if one is due before the decoded token at `position`."""
        state, sizes = self._states[-1], self._sizes
        if self._selection or position < sizes.span or position == self._renewed_at:
            return
        if state.view is None or (position > state.start and self.holds_until(position - 1) == position):
            latest = range(position - min(_LONGEST_UNMARKED_QUESTION, sizes.exc_block_size), position)
            knows_question = state.scores is not None
            queries = min(self._config.renew_queries, len(latest), position - state.question.stop)
            probe = Probe(latest, queries) if knows_question else Probe(latest, len(latest), is_known=False)
            self._selection, self._renewed_at = _Selection(position, None, (probe,)), position

    def next_probe(self) -> Probe | None:
        own = self._selection
        return own.probes[0] if own is not None and own.probes and self._setup.retriever.ropes else None

    def take_queries(self, queries: Mapping[int, Queries], index: PieceIndex, ids: TokenIds) -> None:
        """Those of `next_probe`."""
        own, probe, blocks = self._selection, self.next_probe(), self.blocks_wanted
        assert own is not None and probe is not None
        layers = index.searchable(blocks, {layer: own.states for layer, own in queries.items()})
        retriever, sizes, probes = self._setup.retriever, self._sizes, own.probes[1:]
        if probe.is_hop:
            assert own.question is not None and own.scores is not None
            passage, question = (ids.read(part.start, part.stop) for part in (probe.tokens, own.question))
            first, last = ((token - sizes.n_init) // sizes.block_size for token in (probe.tokens[0], probe.tokens[-1]))
            source = range(max(0, first - _BESIDE_A_HOP), last + 1 + _BESIDE_A_HOP)
            scores = add_second_hop(retriever, queries, layers, own.scores, ~torch.isin(passage, question), source)
            self._selection = own._replace(probes=probes, scores=scores)
            return
        centres = self._states[-1].centres if own.question is None else None
        found = score_blocks(retriever, queries, layers, sizes.block_start(blocks), probe.is_known, centres)
        if own.scores is None:
            own = own._replace(scores=found.blocks, centres=found.centres)
        else:
            own = own._replace(scores=own.scores.maximum(found.blocks))
        self._selection = own._replace(probes=probes or self._hops(own))

    def _hops(self, own: _Selection) -> tuple[Probe, ...]:
        """A question seldom names its later evidence, but the passage that it finds first often does."""
        sizes, scores = self._sizes, own.scores
        if own.question is None or scores is None or own.end > _LONGEST_TEXT_FOR_A_HOP:
            return ()
        length = min(_LONGEST_UNMARKED_QUESTION, sizes.exc_block_size)
        start = sizes.block_start(int(scores.argmax())) + (sizes.block_size - length) // 2
        passage = range(max(sizes.n_init, start), min(start + length, sizes.block_start(len(scores))))
        can_hop = self._setup.retriever.word_layers and len(scores) > sizes.topk
        return (Probe(passage, len(passage), is_hop=True),) if can_hop else ()

    def finish(self, call: Call, ids: TokenIds) -> None:
        """Make the view of a selection whose probes have all run."""
        if (own := self._selection) is None:
            return
        blocks, state, self._selection = self.blocks_wanted, self._states[-1], None
        scores = None if own.scores is None else own.scores.clone()
        if own.question is not None:
            kept = None if scores is None else self._setup.allocator.keep(scores)
            state = _State(own.end, None, own.question, kept, own.centres)
        elif scores is not None and state.scores is not None:
            scores.mul_(ANSWER_WEIGHT)[: len(state.scores.tensor)].add_(state.scores.tensor)
        if state.view is not None and self._may_stay(state.view, own.end, scores):
            return
        window = self._sizes.block_start(blocks)
        # A long answer pushes its question out of the window. That stays in view, in up to half of the passages' room.
        room = self._sizes.topk * self._sizes.block_size
        asked = range(state.question.start, min(state.question.stop, window))[-(room // 2) :] if room > 1 else range(0)
        boundary = call.boundary or self._setup.boundary
        segments = [] if scores is None else choose_segments(scores, self._sizes, room - len(asked), ids, boundary)
        passages = join_segments(_without(segments, asked), self._config.best_last)
        view = View((range(self._sizes.n_init), *passages, *([asked] if asked else [])), window)
        self._states.append(state._replace(start=own.end, view=view))
        if call.report and scores is not None:
            segments.sort()
            position = own.end if own.question is None else own.question.start
            call.report(position, None, [segment[:2] for segment in segments], [segment.score for segment in segments])

    def _may_stay(self, view: View, position: int, scores: Tensor | None) -> bool:
        """Whether there is room for another token, and at least part of each of the best blocks is in view."""
        sizes = self._sizes
        if view.length(position) >= sizes.span:
            return False
        best = [] if scores is None else scores.topk(max(1, int(_SHARE_THAT_MATTERS * sizes.topk))).indices.tolist()
        seen = (*view.lead, range(view.window, position))
        return all(
            any(part.start < sizes.block_start(block + 1) and sizes.block_start(block) < part.stop for part in seen)
            for block in best
        )

    def crop(self, length: int) -> None:
        self._selection = self._renewed_at = None
        while self._states[-1].start > length:
            self._states.pop()

    def fork(self) -> "ViewSelector":
        twin = copy(self)
        twin._states = list(self._states)
        return twin

    def held(self) -> Iterator[Held]:
        return (state.scores.held(is_index=False) for state in self._states if state.scores is not None)


def _without(segments: list[Segment], taken: range) -> list[Segment]:
    """So that no token is in view twice."""
    if not taken:
        return segments
    parts = [(s._replace(stop=min(s.stop, taken.start)), s._replace(start=max(s.start, taken.stop))) for s in segments]
    return [part for pair in parts for part in pair if part.start < part.stop]
