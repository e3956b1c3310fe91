"""`MemoryCache`: all that a patched model remembers of a batch of sequences."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from infllm_plus.engine.admission import admit
from infllm_plus.engine.heads import find_heads
from infllm_plus.engine.patch import Patch, patch_of, require_patch
from infllm_plus.engine.sequence import Sequence
from infllm_plus.errors import CacheError
from infllm_plus.formats.documents import upgrade_tensors
from infllm_plus.hf.state import BatchState, Selection
from infllm_plus.models.decoder import decoder_of
from infllm_plus.models.placement import layer_devices, placement_of
from infllm_plus.plan.shape import Workload

__all__ = ["CacheStats", "MemoryCache"]


@dataclass(frozen=True)
class CacheStats:
    """`tokens` is the longest sequence's. Bytes are those allocated; what several share is counted once.

    `index_bytes` is part of the others, wherever it lies. On a CPU the tiers are counted as they would be on a GPU.
    `hits` and `misses` count the selected blocks that the device's block cache had and lacked, over all layers.
    """

    tokens: int
    device_bytes: int
    index_bytes: int
    host_bytes: int
    disk_bytes: int
    hits: int
    misses: int


class MemoryCache(Cache):
    def __init__(self, model: nn.Module) -> None:
        patch = patch_of(model)
        if patch is None:
            raise CacheError("A MemoryCache needs a patched model. Call patch_model(model) first.")
        super().__init__(layers=[])
        self._state = BatchState(patch.setup, patch.model_identity)

    def stats(self) -> CacheStats:
        state = self._state
        held = {
            id(entry.tensor): entry for sequence in dict.fromkeys(state.sequences) for entry in sequence.method.held()
        }.values()
        return CacheStats(
            tokens=max((sequence.length for sequence in state.sequences), default=0),
            device_bytes=sum(entry.tensor.nbytes for entry in held if entry.on_device),
            index_bytes=sum(entry.tensor.nbytes for entry in held if entry.is_index),
            host_bytes=sum(entry.tensor.nbytes for entry in held if not (entry.on_device or entry.on_disk)),
            disk_bytes=sum(entry.tensor.nbytes for entry in held if entry.on_disk),
            hits=state.tally.hits,
            misses=state.tally.misses,
        )

    def fork(self) -> "MemoryCache":
        """An independent branch. It copies the window, and shares the stored blocks and their index."""
        return _around(self._state.fork())

    def crop(self, tokens_to_remove: int) -> None:
        """Take back the last `n` columns with `crop(-n)`, or keep the first `n` with `crop(n)`. 0 changes nothing."""
        amount, held = int(tokens_to_remove), self._state.columns
        if -amount > held:
            raise CacheError(f"Cannot remove {-amount} tokens from a cache of {held}. Use reset() to empty it.")
        self._state.crop(min(amount, held) if amount > 0 else held + amount)

    @contextmanager
    def trace(self) -> Iterator[list[Selection]]:
        """Record every selection that is made inside the `with` block."""
        selections: list[Selection] = []
        self._state.traces.append(selections)
        try:
            yield selections
        finally:
            self._state.traces = [trace for trace in self._state.traces if trace is not selections]

    def reset(self) -> None:
        """Forget everything and free the memory."""
        self._state = BatchState(self._state.setup, self._state.model_identity, traces=self._state.traces)

    def export_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A text that was read with `read_only=True`, as plain CPU tensors. Stored blocks are not copied."""
        state = self._state
        state.check_whole()
        if len(state.sequences) != 1 or state.padding[0] or state.sequences[0].method.holds_selection:
            raise CacheError("Only one unpadded row that holds no selection can be exported. Read with read_only=True.")
        tensors = {name: tensor.cpu().contiguous() for name, tensor in state.sequences[0].method.export().items()}
        return tensors, {"tokens": state.columns}

    @classmethod
    def import_state(cls, model: nn.Module, tensors: Mapping[str, Tensor], details: Mapping[str, Any]) -> "MemoryCache":
        """The reverse of `export_state`, for the same model and sizes. It keeps the given blocks, without a copy."""
        cache, decoder = cls(model), decoder_of(model)
        state, tokens, patch = cache._state, details["tokens"], require_patch(model)
        sequence = Sequence(state.setup)
        chunk = admit(patch, state.setup, Workload(((tokens, tokens + 1),)))
        if tokens > patch.sizes.span:
            find_heads(patch, state.setup, chunk)
        sequence.method.load(upgrade_tensors(tensors, state.setup), tokens, layer_devices(decoder))
        sequence.length = tokens
        state.sequences, state.padding, state.columns, state.placement = [sequence], [()], tokens, placement_of(decoder)
        return cache

    # What generate() expects of a cache.

    is_compileable = False
    is_croppable = True

    @property
    def batch_size(self) -> int:
        return len(self._state.sequences) or -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._state.columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._state.keep_rows([number for number in range(len(self._state.sequences)) for _ in range(repeats)])

    def batch_select_indices(self, indices: Tensor | list[int]) -> None:
        numbers = torch.arange(len(self._state.sequences), device="cpu")
        self._state.keep_rows(numbers[torch.as_tensor(indices, device="cpu")].tolist())

    def activate_past_recording(self, **unused: Any) -> None:
        if self._state.undo_from is None:
            self._state.undo_from = self._state.columns

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CacheError("This MemoryCache was given to a model that is not patched. Patch it, or pass no cache.")

    def __len__(self) -> int:
        return len(self._state.setup.layers)

    def __iter__(self) -> NoReturn:
        raise CacheError("A MemoryCache has no tensor of keys for each layer. Use stats() or trace() to look inside.")

    def __copy__(self) -> "MemoryCache":
        return self.fork()

    def __deepcopy__(self, memo: dict) -> "MemoryCache":
        return self.fork()

    def __repr__(self) -> str:
        state = self._state
        return f"MemoryCache({state.setup.config.type}, rows={len(state.sequences)}, columns={state.columns})"


def open_cache(given: Any, patch: Patch, decoder: PreTrainedModel) -> tuple[MemoryCache, BatchState]:
    """`given` if this model can go on from it, or a new cache in place of None."""
    if given is None:
        given = _around(BatchState(patch.setup, patch.model_identity))
    if not isinstance(given, MemoryCache):
        raise CacheError(
            f"A patched model cannot use a {type(given).__name__}. Pass MemoryCache(model), or no cache at all."
        )
    state = given._state
    state.check_whole()
    if state.model_identity is not patch.model_identity or state.setup.config != patch.config:
        raise CacheError("This cache was made for another model, or under other settings. Make a new one.")
    if state.placement not in (None, placement_of(decoder)):
        raise CacheError(
            f"This cache was filled with the model on {state.placement}, and it is now on {placement_of(decoder)}. "
            "Move the model back, or read the text again into a new MemoryCache(model)."
        )
    return given, state


def cache_of(model: nn.Module, sequence: Sequence) -> MemoryCache:
    """A cache of one row around `sequence`, which is not copied."""
    state = BatchState(sequence.setup, require_patch(model).model_identity)
    if sequence.length:
        state.sequences, state.padding, state.columns = [sequence], [()], sequence.length
    return _around(state)


def state_of(cache: Any) -> BatchState | None:
    return cache._state if isinstance(cache, MemoryCache) else None


def require_state(cache: MemoryCache) -> BatchState:
    return cache._state


def _around(state: BatchState) -> MemoryCache:
    cache = object.__new__(MemoryCache)
    Cache.__init__(cache, layers=[])
    cache._state = state
    return cache
