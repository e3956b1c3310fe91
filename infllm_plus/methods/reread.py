"""`reread`: keep only the token ids and an index, and let the whole model read the selected passages afresh.

A text past the span is only *indexed*: the layers up to the deepest retrieval head read it in pieces. A question goes
through those layers too, for its queries. The whole model then reads a `View` of the initial tokens, the passages and
the window, with its own attention and cache, and decodes from there. REFORM (Song et al., 2025) has the same outline.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.errors import CacheError, InputError
from infllm_plus.index.heads import Queries
from infllm_plus.index.pieces import PieceIndex
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.token_ids import TokenIds, token_ids_bytes
from infllm_plus.methods.context import Context, LayerSetup
from infllm_plus.methods.layer import HeadShape, Stored
from infllm_plus.methods.method import Method
from infllm_plus.methods.step import Call, Chunk, Phase, Step
from infllm_plus.methods.view import View, ViewCache
from infllm_plus.methods.view_selector import ViewSelector


class Reread(Method):
    selects_by_heads = has_own_attention = True

    def __init__(self, setup: Context) -> None:
        self.setup, self.layers = setup, []  # The model's own cache takes their place.
        self.cache = ViewCache()
        self._ids = TokenIds(setup.allocator)
        self._index = PieceIndex(setup.retriever, setup.allocator, setup.backend)
        self._selector = ViewSelector(setup)
        self._first_embedded: int | None = None  # From here on, some tokens came as embeddings and have no id.

    @staticmethod
    def positions_used(sizes: Sizes) -> int:
        return sizes.span

    @staticmethod
    def window_start(sizes: Sizes, question: range) -> int:
        return 0 if question.stop <= sizes.span else sizes.block_start(sizes.evicted_blocks(question.stop))

    @staticmethod
    def indexed_blocks(sizes: Sizes, tokens: int) -> int:
        return (tokens - sizes.n_init) // sizes.block_size if tokens > sizes.span else 0

    @staticmethod
    def planned_ids_bytes(tokens: int) -> int:
        return token_ids_bytes(tokens)

    @classmethod
    def planned_bytes(cls, setup: Context, layer: LayerSetup, shape: HeadShape, tokens: int) -> Stored:
        if layer.reuses_keys or not layer.attends:
            return Stored(window=layer.state.state_bytes(shape.dtype.itemsize) if layer.state else 0)
        return Stored(window=shape.cached_bytes * min(tokens, setup.sizes.span, layer.window or tokens))

    def check(self, call: Call) -> None:
        span = self.setup.sizes.span
        if max(call.stop, call.final_length) > span and (call.is_embedded or self._first_embedded is not None):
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

    def needs_heads(self, call: Call) -> bool:
        return max(call.stop, call.final_length) > self.setup.sizes.span

    def receive(self, call: Call, inputs: Tensor) -> None:
        self._ids.truncate(call.start)
        self._ids.extend(torch.zeros(len(inputs), device="cpu") if call.is_embedded else inputs)
        if call.is_embedded and self._first_embedded is None:
            self._first_embedded = call.start

    def begin(self, call: Call) -> Phase | None:
        if call.start < call.prompt_end:
            if self._is_indexed(call):
                self.cache = ViewCache()
            self._selector.begin_prompt(call, self._is_indexed(call))
        return self._enter(call, call.start)[0]

    def next_chunk(self, call: Call, phase: Phase, position: int, most_tokens: int) -> Chunk:
        here, layers = [Step(call, position, 0, 0)], self.setup.retriever.layers
        if (blocks := self._blocks_wanted(call)) > self._index.blocks:
            rows = self._index.next_rows(self._ids, blocks, most_tokens)
            return Chunk(phase, here, query_layers=layers, rows=rows, wants_keys=True)
        if probe := self._selector.next_probe():
            rows = View((range(self._index.piece.lead),), probe.tokens.start).ids(self._ids, probe.tokens.stop)
            layers = self.setup.retriever.word_layers if probe.is_hop else layers
            return Chunk(phase, here, range(len(rows) - probe.queries, len(rows)), layers, rows[None])
        view, cached = self.cache.view, self.cache.length
        assert view is not None
        if cached < view.length(position):
            return Chunk(phase, here, rows=view.ids(self._ids, position)[None, cached : cached + most_tokens])
        stop = call.prompt_end if phase is Phase.PREFILL else min(call.stop, self._selector.holds_until(position))
        return Chunk(phase, [Step(call, position, min(stop - position, most_tokens), 0)])

    def advance(self, call: Call, chunk: Chunk, queries: Mapping[int, Queries]) -> tuple[Phase | None, int]:
        if chunk.wants_keys:
            self._index.extend({layer: keys.states for layer, keys in queries.items()}, self._blocks_wanted(call))
        elif chunk.query_layers:
            self._selector.take_queries(queries, self._index, self._ids)
        return self._enter(call, chunk.stop)

    def _enter(self, call: Call, position: int) -> tuple[Phase | None, int]:
        """Do what is due before the token at `position`. Indexed tokens are skipped."""
        selector = self._selector
        if call.prompt_end <= position < call.stop:
            selector.begin_renewal(position)
        if self._blocks_wanted(call) > self._index.blocks:
            return self._phase_at(call, position), position
        if selector.next_probe():
            return Phase.PROBE, position
        selector.finish(call, self._ids)
        position = max(position, self._first_computed(call))
        if position < call.stop and (view := selector.view(position)) != self.cache.view:
            self.cache = ViewCache(view)
        return self._phase_at(call, position), position

    def _is_indexed(self, call: Call) -> bool:
        """Whether the call's prompt ends past the span, or is known to be the start of a text that does."""
        end = max(call.prompt_end, call.final_length if call.read_only else 0)
        return call.start < call.prompt_end and end > self.setup.sizes.span

    def _first_computed(self, call: Call) -> int:
        """The first of the call's tokens that goes through the whole model."""
        if not self._is_indexed(call):
            return call.start
        if call.read_only:
            return call.stop
        return max(call.start, self.window_start(self.setup.sizes, range(call.prompt_end)))

    def _blocks_wanted(self, call: Call) -> int:
        """A piece that is not whole yet would be read twice, so it waits for a selection or for the text's end."""
        sizes = self.setup.sizes
        if not self.setup.retriever.ropes:
            return 0
        if not (call.read_only and self._is_indexed(call)):
            return self._selector.blocks_wanted
        blocks = max(0, call.stop - sizes.n_init) // sizes.block_size
        return blocks if call.ends_text else blocks - blocks % self._index.piece.blocks

    @property
    def is_answering(self) -> bool:
        return self._selector.is_answering

    def crop_obstacle(self, length: int) -> str | None:
        if self._first_embedded is None or self._first_embedded >= length or self.cache.can_crop(length):
            return None
        return "this model's cache cannot go back, and inputs_embeds cannot be read again"

    def crop(self, length: int) -> None:
        sizes, view = self.setup.sizes, self.cache.view
        self._ids.truncate(length)
        self._index.truncate(max(0, length - sizes.n_init) // sizes.block_size)
        self._selector.crop(length)
        self.cache.crop(view.length(length) if view is not None and length >= view.window else 0)
        if self._first_embedded is not None and self._first_embedded >= length:
            self._first_embedded = None

    def fork(self) -> "Reread":
        twin = super().fork()
        twin.cache, twin._ids, twin._index = self.cache.fork(), self._ids.fork(), self._index.fork()
        twin._selector = self._selector.fork()
        return twin

    def export(self) -> dict[str, Tensor]:
        if self._first_embedded is not None:
            raise CacheError("type reread saves token ids, and this cache was given inputs_embeds. Pass input_ids.")
        index = self._index.export()
        heads = {"heads": torch.tensor(self._heads(), device="cpu")} if index else {}
        return {"ids": self._ids.export()} | heads | index

    def load(self, tensors: Mapping[str, Tensor], length: int, devices: Sequence[torch.device]) -> None:
        saved = [tuple(head) for head in tensors["heads"].tolist()] if "heads" in tensors else []
        if saved and saved != self._heads():
            then, now = (", ".join(f"{layer}.{head}" for layer, head in own) for own in (saved, self._heads()))
            raise CacheError(
                f"The saved index was made with the retrieval heads {then}, and this model selects with {now}. "
                f"Set retrieval_heads to [{then}], or read the document again."
            )
        self._ids.extend(tensors["ids"])
        self._index.load(tensors)

    def held(self) -> Iterator[Held]:
        for part in (self.cache, self._ids, self._index, self._selector):
            yield from part.held()

    def _heads(self) -> list[tuple[int, int]]:
        return sorted(self.setup.retriever.known_heads or ())
