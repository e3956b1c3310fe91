"""`reread`: keep only an index of the text, search it, and let the whole model read what was found as a short prompt.

A text past the span is only *indexed*: it keeps its ids, [tokens], and their words. The model reads none of it ahead,
unless `read_layers` asks for a few retrieval heads' keys too, [blocks, KV heads, block size, head_dim / 2]. A question
is searched for in that index (search/search.py). The initial tokens, the passages and the window then make a `View`,
which ordinary dense layers read and decode from. Their keys and values, [KV heads, at most the span, head_dim], can
be dropped at any time and made again from the ids.

The engine calls `begin`, then `search` for as long as the phase is SEARCH, and then `next_chunk` and `advance` around
each pass. A question goes from `search` to `_select`, which makes its view. A long answer goes to `_renew`.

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
from infllm_plus.methods.context import Context, LayerSetup
from infllm_plus.methods.dense import DenseLayer
from infllm_plus.methods.layer import HeadShape, Stored
from infllm_plus.methods.method import Method
from infllm_plus.methods.step import Call, Chunk, Marks, Phase, SearchOnly, Step
from infllm_plus.methods.view import Frame, View, frame_at, window_of
from infllm_plus.search.pack import Segment, merge_segments
from infllm_plus.search.question import LONGEST_UNMARKED_QUESTION
from infllm_plus.search.search import Found, search, search_again


class _State(NamedTuple):
    """What holds once the sequence has `start` tokens. With no `view`, it is all in view for as long as it fits."""

    start: int
    view: View | None = None
    question: range = range(0)  # The tokens of the question that is being answered.
    found: Found = Found()  # By the search for that question.


class Reread(Method):
    make_layer = DenseLayer
    selects_by_heads = has_one_span = rereads = True

    def __init__(self, setup: Context) -> None:
        super().__init__(setup)
        self.index: Index = Index(setup.retriever, setup.allocator, setup.backend)
        self._states = [_State(0)]  # All are kept, so that a crop can go back to any.
        self._view, self._held = View(), 0  # The layers hold the first `_held` tokens of `_view`.

    @staticmethod
    def positions_used(sizes: Sizes) -> int:
        return sizes.span

    @staticmethod
    def window_start(sizes: Sizes, question: range, marks: Marks) -> int:
        return 0 if question.stop <= sizes.span else window_of(sizes, question.stop, marks)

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
        if not call.is_decoding:
            self.index.index_words(call.spelling or self.setup.spelling)
        if call.start < call.prompt_end:
            self._states.append(_State(call.start + 1))  # A new prompt ends the earlier answer.
            if self._is_indexed(call) or call.search_only:
                return Phase.SEARCH
            if not call.read_only:
                self._states.append(_State(call.prompt_end, question=self._question_of(call)))
        return Phase.SEARCH if self._must_renew(call, call.start) else self._resume(call, call.start)

    def search(self, call: Call, position: int, reader: Reader) -> tuple[Phase | None, int]:
        """One turn: read some pieces ahead if any are missing, and else search. Returns the next phase and token."""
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
        tokens = self._question_of(call)
        frame = frame_at(self.setup, tokens.stop, tokens, call.marks)
        found = self._search(call, reader, tokens, frame.hidden, frame.room)
        self._adopt(call, _State(tokens.stop, None, tokens, found), frame, found.segments, tokens.start)

    def _renew(self, call: Call, position: int, reader: Reader) -> None:
        """Search with the answer's latest tokens, and make a new view unless the present one still serves."""
        setup, state, more = self.setup, self._states[-1]._replace(start=position), None
        frame = frame_at(setup, position, state.question, call.marks)
        if state.view is None:  # The question fitted the span, so it has not been searched for yet.
            self._clear(View())  # A new view follows anyway, and the search needs the memory.
            tokens = state.question or range(position - self._unmarked_length(), position)
            state = state._replace(found=self._search(call, reader, tokens, frame.hidden, frame.room))
        elif setup.sizes.topk and frame.hidden:
            latest = range(max(state.question.stop, position - setup.config.renew_queries), position)
            in_view = (*state.view.lead, range(state.view.window, position))
            more = search_again(self.index, latest, frame.hidden, in_view, frame.room)
        if more or state.view is None or position >= state.view.full_at(setup.sizes):
            self._adopt(call, state, frame, merge_segments(state.found.segments, more or [], frame.room), position)

    def _adopt(self, call: Call, state: _State, frame: Frame, segments: Sequence[Segment], reported_at: int) -> None:
        self._states.append(state._replace(view=frame.filled(segments, self.setup.config.best_last)))
        if call.report and self.setup.sizes.topk and frame.hidden:
            ordered, focus = sorted(segments), state.found.focus
            call.report(reported_at, None, [own[:2] for own in ordered], [own.score for own in ordered], focus)

    def _search_only(self, call: Call, wanted: SearchOnly, reader: Reader) -> None:
        """For `Document.search`, which covers the whole text, the window too."""
        if self.setup.retriever.ropes:
            self.index.keys.read_rest(reader, self.index.ids, wanted.within.stop)
        wanted.found.extend(self._search(call, reader, self._question_of(call), wanted.within, wanted.tokens).segments)

    def _search(self, call: Call, reader: Reader, question: range, within: range, tokens: int) -> Found:
        config, sizes = self.setup.config, self.setup.sizes
        if not (sizes.topk and within):
            return Found()
        return search(self.index, reader, call.question(question, within, config, sizes), tokens)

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
        return (
            call.stop if call.read_only else max(call.start, window_of(self.setup.sizes, call.prompt_end, call.marks))
        )

    def _blocks_wanted(self, call: Call, position: int) -> int:
        """The blocks to index before a search at `position`, or before a call that only reads may end."""
        sizes = self.setup.sizes
        if not self.setup.retriever.ropes:
            return 0
        if call.search_only:  # Reading the last block here might mean reading its whole piece again.
            return sizes.whole_blocks(call.search_only.within.stop) - 1
        if not call.read_only:
            return sizes.whole_blocks(window_of(sizes, position, call.marks))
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
        if self.setup.retriever.ropes and "heads" not in tensors and length > self.setup.sizes.span:
            raise CacheError(
                "This text was saved with nothing read ahead, and these settings search the retrieval heads' keys. "
                "Leave out read_layers, retrieval_heads and retrieval_layers, or read the document again."
            )
        self.index.load(tensors, length)

    def held(self) -> Iterator[Held]:
        yield from super().held()
        yield from self.index.held()
