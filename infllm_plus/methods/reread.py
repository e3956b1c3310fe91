"""`reread`: keep only an index of the text, search it, and let the whole model read what was found as a short prompt.

A text past the span is only *indexed*: it keeps its ids, [tokens], and 4-bit keys for a few retrieval heads,
[blocks, KV heads, block size, head_dim / 2]. A question is searched for in that index. The initial tokens, the passages
and the window then make a `View`, which ordinary dense layers read and decode from. Their keys and values,
[KV heads, at most the span, head_dim], can be dropped at any time and made again from the ids.

REFORM (Song et al., 2025) has the same outline.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.errors import CacheError, InputError
from infllm_plus.index.heads import Queries
from infllm_plus.index.index import Index
from infllm_plus.index.reader import Reader
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Slab
from infllm_plus.methods.context import Context, LayerSetup
from infllm_plus.methods.dense import DenseLayer
from infllm_plus.methods.layer import HeadShape, Stored
from infllm_plus.methods.method import Method
from infllm_plus.methods.step import Call, Chunk, Phase, SearchOnly, Step
from infllm_plus.methods.view import Frame, View, frame_at
from infllm_plus.search.question import LONGEST_UNMARKED_QUESTION, Question
from infllm_plus.search.scoring import Centres, Scores
from infllm_plus.search.search import Found, search, search_again


class _State(NamedTuple):
    """What holds once the sequence has `start` tokens. With no `view`, it is all in view for as long as it fits."""

    start: int
    view: View | None = None
    question: range = range(0)  # The tokens of the question that is being answered.
    scores: Slab | None = None  # That question's score for each block before its window, if it was searched for.
    centres: Centres = {}


class Reread(Method):
    make_layer = DenseLayer
    selects_by_heads = has_one_span = rereads = True

    def __init__(self, setup: Context) -> None:
        super().__init__(setup)
        self.index = Index(setup.retriever, setup.allocator, setup.backend)
        self._states = [_State(0)]  # All are kept, so that a crop can go back to any.
        self._view, self._held = View(), 0  # The layers hold the first `_held` tokens of `_view`.

    @staticmethod
    def positions_used(sizes: Sizes) -> int:
        return sizes.span

    @staticmethod
    def window_start(sizes: Sizes, question: range) -> int:
        return 0 if question.stop <= sizes.span else sizes.window_at(question.stop)

    @staticmethod
    def indexed_blocks(sizes: Sizes, tokens: int) -> int:
        return sizes.whole_blocks(tokens) if tokens > sizes.span else 0

    @classmethod
    def planned_bytes(cls, setup: Context, layer: LayerSetup, shape: HeadShape, tokens: int) -> Stored:
        return super().planned_bytes(setup, layer, shape, min(tokens, setup.sizes.span))

    # The course of a call: index what is new, search, and then read the view and decode.

    def check(self, call: Call) -> None:
        span, lacks_ids = self.setup.sizes.span, call.is_embedded or self.index.first_unknown is not None
        if max(call.stop, call.final_length) > span and lacks_ids:
            raise InputError(
                f"type reread keeps token ids, so it cannot take inputs_embeds past its span of {span:,} tokens. "
                "Pass input_ids, raise span, or use type inf-llm-plus."
            )
        if call.wanted_from is not None and call.wanted_from < (first := self._first_computed(call)):
            raise InputError(
                f"type reread only indexes a text past its span, so it has no logits, hidden states or loss for this "
                f"call's first {first - call.start:,} tokens. Pass logits_to_keep to ask only for later ones, and "
                "score_from to say where the text that is to be scored begins. Earlier labels must be -100."
            )
        if call.marks.opening is not None and self._is_indexed(call):
            frame_at(self.setup, call.prompt_end, range(0), call.marks)  # It refuses an opening that is too long.

    def needs_heads(self, call: Call) -> bool:
        return max(call.stop, call.final_length) > self.setup.sizes.span or call.search_only is not None

    def begin(self, call: Call, inputs: Tensor) -> Phase | None:
        self.index.extend(inputs)
        if call.start < call.prompt_end:
            self._states.append(_State(call.start + 1))  # A new prompt ends the earlier answer.
            if self._is_indexed(call) or call.search_only:
                return Phase.SEARCH
            if not call.read_only:
                self._states.append(_State(call.prompt_end, question=self._question_of(call)))
        return Phase.SEARCH if self._must_renew(call, call.start) else self._resume(call, call.start)

    def search(self, call: Call, position: int, reader: Reader) -> tuple[Phase | None, int]:
        index, is_prompt = self.index, position < call.prompt_end
        if is_prompt:
            self._clear(View())
        if index.keys.blocks < (blocks := self._blocks_wanted(call, max(position, call.prompt_end))):
            index.keys.read_ahead(reader, index.ids, blocks)
            return Phase.SEARCH, position
        if call.search_only:
            self._search_only(call, call.search_only, reader)
            return None, call.stop
        if not is_prompt:
            self._renew(call, position, reader)
        elif not call.read_only:
            self._select(call, reader)
        position = max(position, self._first_computed(call))
        return self._resume(call, position), position

    def next_chunk(self, call: Call, phase: Phase, position: int, most_tokens: int) -> Chunk:
        """The layers know only the view, so the chunk and its call count their tokens in that."""
        view, held = self._view, self._held
        shift, behind = position - view.length(position), view.length(position) - held
        stop = call.prompt_end if phase is Phase.PREFILL else min(call.stop, self.next_renewal(position))
        # Ids cannot share a chunk with embeddings.
        count = min(behind if behind and call.is_embedded else behind + stop - position, most_tokens)
        undo_from = None if call.undo_from is None else call.undo_from - shift
        start, prompt_end, end = (token - shift for token in (call.start, call.prompt_end, call.stop))
        in_view = replace(call, start=start, prompt_end=prompt_end, stop=end, undo_from=undo_from)
        ids = view.ids(self.index.ids, stop)[held : held + count] if behind else None
        return Chunk(phase, [Step(in_view, held, count, reach=1)], ids=ids, repeated=behind)

    def advance(self, call: Call, chunk: Chunk, queries: Mapping[int, Queries]) -> tuple[Phase | None, int]:
        self._held, position = chunk.stop, call.start + chunk.own_inputs.stop
        renews = chunk.is_final and self._must_renew(call, position)
        return Phase.SEARCH if renews else self._phase_at(call, position), position

    def progress(self, position: int) -> int:
        return max(position, self.setup.sizes.block_start(self.index.keys.blocks) if self.index.keys.blocks else 0)

    @property
    def is_answering(self) -> bool:
        return bool(self._states[-1].question)

    def _select(self, call: Call, reader: Reader) -> None:
        """Search for the prompt's question, and make the view in which it is answered."""
        setup, tokens = self.setup, self._question_of(call)
        state, frame, found = _State(tokens.stop, None, tokens), frame_at(setup, tokens.stop, tokens, call.marks), None
        if setup.retriever.ropes and frame.hidden:
            is_marked = call.question_tokens is not None
            may_come_first = setup.config.question_first and not is_marked
            question = Question(self._ids_of(tokens), frame.hidden, is_marked, may_come_first)
            found = search(self.index, reader, question, frame.room, call.boundary or setup.boundary)
            state = state._replace(scores=setup.allocator.keep(found.scores.blocks), centres=found.scores.centres)
        self._adopt(call, state, frame, found, tokens.start)

    def _renew(self, call: Call, position: int, reader: Reader) -> None:
        """Search again with the answer so far, and make a new view unless the present one still serves."""
        setup, state = self.setup, self._states[-1]._replace(start=position)
        frame, found = frame_at(setup, position, state.question, call.marks), None
        if setup.retriever.ropes and frame.hidden:
            latest = Question(self._ids_of(range(position - self._unmarked_length(), position)), frame.hidden)
            asked = None if state.scores is None else Scores(state.scores.tensor, state.centres)
            answered = min(setup.config.renew_queries, len(latest.ids), position - state.question.stop)
            boundary = call.boundary or setup.boundary
            found = search_again(self.index, reader, latest, asked, answered, frame.room, boundary)
        scores = None if found is None else found.scores.blocks
        if state.view is None or not state.view.still_serves(position, scores, setup.sizes):
            self._adopt(call, state, frame, found, position)

    def _adopt(self, call: Call, state: _State, frame: Frame, found: Found | None, reported_at: int) -> None:
        segments = sorted(found.segments) if found else []
        self._states.append(state._replace(view=frame.filled(segments, self.setup.config.best_last)))
        if call.report and found:
            call.report(reported_at, None, [own[:2] for own in segments], [own.score for own in segments])

    def _search_only(self, call: Call, wanted: SearchOnly, reader: Reader) -> None:
        """For `Document.search`, which covers the whole text, the window too."""
        self.index.keys.read_rest(reader, self.index.ids, wanted.within.stop)
        question = Question(self._ids_of(self._question_of(call)), wanted.within)
        wanted.found.extend(search(self.index, reader, question, wanted.tokens, call.boundary).segments)

    def _resume(self, call: Call, position: int) -> Phase | None:
        """Go on with the token at `position`, under the view that is now in force."""
        if position < call.stop and (view := self._states[-1].view or View()) != self._view:
            self._clear(view)
        return self._phase_at(call, position)

    def _clear(self, view: View) -> None:
        if self._held:
            self.layers = [self.layer_for(self.setup, layer) for layer in self.setup.layers]
        self._view, self._held = view, 0

    # Where things lie, and when they are due.

    def _is_indexed(self, call: Call) -> bool:
        """Whether the call's prompt ends past the span, or is known to be the start of a text that does."""
        end = max(call.prompt_end, call.final_length if call.read_only else 0)
        return call.start < call.prompt_end and end > self.setup.sizes.span

    def _first_computed(self, call: Call) -> int:
        """The first of the call's tokens that goes through the whole model."""
        if not self._is_indexed(call):
            return call.start
        return call.stop if call.read_only else max(call.start, self.setup.sizes.window_at(call.prompt_end))

    def _blocks_wanted(self, call: Call, position: int) -> int:
        """The blocks to index before a search at `position`, or before a call that only reads may end."""
        sizes = self.setup.sizes
        if not self.setup.retriever.ropes:
            return 0
        if call.search_only:  # Reading the last block here might mean reading its whole piece again.
            return sizes.whole_blocks(call.search_only.within.stop) - 1
        if not call.read_only:
            return sizes.evicted_blocks(position)
        # A piece that is not whole yet would be read twice, so it waits for a search or for the text's end.
        blocks = sizes.whole_blocks(call.stop)
        return blocks if call.ends_text else blocks - blocks % self.index.keys.piece.blocks

    def _must_renew(self, call: Call, position: int) -> bool:
        """Whether a search is due before the token at `position`. Only a decoded token past the span can need one."""
        state = self._states[-1]
        if not max(call.prompt_end, self.setup.sizes.span) <= position < call.stop:
            return False
        return state.view is None or (position > state.start and self.next_renewal(position - 1) == position)

    def next_renewal(self, position: int) -> int:
        """The first token after `position` at which the view is full, or `renew_every` tokens have passed."""
        state, every = self._states[-1], self.setup.config.renew_every
        if state.view is None:
            return self.setup.sizes.span
        full = state.view.full_at(self.setup.sizes)
        return min(full, position + every - (position - state.start) % every) if every else full

    def _unmarked_length(self) -> int:
        return min(LONGEST_UNMARKED_QUESTION, self.setup.sizes.exc_block_size)

    def _question_of(self, call: Call) -> range:
        length = call.question_tokens or self._unmarked_length()
        return range(max(call.start, call.prompt_end - length), call.prompt_end)

    def _ids_of(self, tokens: range) -> Tensor:
        return self.index.ids.read(tokens.start, tokens.stop)

    # Between calls.

    def crop_obstacle(self, length: int) -> str | None:
        lacks_ids = self.index.first_unknown is not None and self.index.first_unknown < length
        obstacle = super().crop_obstacle(length) if lacks_ids else None
        return obstacle and f"{obstacle}, and inputs_embeds cannot be read again"

    def crop(self, length: int) -> None:
        self.index.truncate(length)
        while self._states[-1].start > length:
            self._states.pop()
        kept = self._view.length(length) if length >= self._view.window else 0
        if not kept or (kept < self._held and super().crop_obstacle(kept)):
            self._clear(self._view)
        elif kept < self._held:
            super().crop(kept)
            self._held = kept

    def fork(self) -> "Reread":
        twin = super().fork()
        twin.index, twin._states = self.index.fork(), list(self._states)
        return twin

    def export(self) -> dict[str, Tensor]:
        if self.index.first_unknown is not None:
            raise CacheError("type reread saves token ids, and this cache was given inputs_embeds. Pass input_ids.")
        return self.index.export()

    def load(self, tensors: Mapping[str, Tensor], length: int, devices: Sequence[torch.device]) -> None:
        self.index.load(tensors, length)

    def held(self) -> Iterator[Held]:
        yield from super().held()
        yield from self.index.held()
        yield from (state.scores.held(is_index=False) for state in self._states if state.scores is not None)
