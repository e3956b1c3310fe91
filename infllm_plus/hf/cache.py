"""`MemoryCache`: all that a patched model remembers of a batch of sequences."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import Cache

from infllm_plus.errors import CacheError
from infllm_plus.hf.installed import Patch, decoder_of, patch_of
from infllm_plus.hf.rotary import input_device
from infllm_plus.hf.seam import CACHE_ARGUMENT, attention_modules
from infllm_plus.memory.allocation import Tally
from infllm_plus.methods.row import Row

__all__ = ["CACHE_ARGUMENT", "CacheStats", "MemoryCache", "Selection"]

Padding = tuple[range, ...]  # The columns of a row that hold no token.


@dataclass(frozen=True)
class CacheStats:
    """`tokens` is the longest row's. Bytes are those allocated; what rows share is counted once."""

    tokens: int
    device_bytes: int
    index_bytes: int
    host_bytes: int
    disk_bytes: int
    hits: int
    misses: int


@dataclass(frozen=True)
class Selection:
    """Blocks chosen for `row` from token `position` on, as (start, end) tokens. `layer` is None when all share them."""

    row: int
    layer: int | None
    position: int
    ranges: list[tuple[int, int]]
    scores: list[float]


class Generation(NamedTuple):
    """What a running `generate()` knows, and its forward calls cannot see."""

    prompt_end: int
    question_tokens: int | None


class MemoryCache(Cache):
    def __init__(self, model: nn.Module) -> None:
        patch = patch_of(model)
        if patch is None:
            raise CacheError("A MemoryCache needs a patched model. Call patch_model(model) first.")
        self._start(patch)

    def stats(self) -> CacheStats:
        held = {id(entry.tensor): entry for row in dict.fromkeys(self._rows) for entry in row.held()}.values()
        return CacheStats(
            tokens=max((row.length for row in self._rows), default=0),
            device_bytes=sum(entry.tensor.nbytes for entry in held if entry.on_device),
            index_bytes=sum(entry.tensor.nbytes for entry in held if entry.is_index),
            host_bytes=sum(entry.tensor.nbytes for entry in held if not entry.on_device),
            disk_bytes=0,
            hits=self._tally.hits,
            misses=self._tally.misses,
        )

    def fork(self) -> "MemoryCache":
        """An independent branch. It copies the window, and shares the stored blocks and their index."""
        self._check_whole()
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        forks = {row: row.fork() for row in dict.fromkeys(self._rows)}
        twin._rows, twin._padding = [forks[row] for row in self._rows], list(self._padding)
        twin._tally, twin._traces, twin._generation = copy(self._tally), [], None
        return twin

    def crop(self, tokens_to_remove: int) -> None:
        """Take back the last `n` columns with `crop(-n)`, or keep the first `n` with `crop(n)`. 0 changes nothing."""
        self._check_whole()
        amount = int(tokens_to_remove)
        columns = min(amount, self._columns) if amount > 0 else self._columns + amount
        if columns < 0:
            raise CacheError(
                f"Cannot remove {-amount} tokens from a cache of {self._columns}. Use reset() to empty it."
            )
        padding = [
            tuple(range(run.start, min(run.stop, columns)) for run in runs if run.start < columns)
            for runs in self._padding
        ]
        lengths = {row: columns - sum(map(len, runs)) for row, runs in zip(self._rows, padding, strict=True)}
        for row, length in lengths.items():
            if obstacle := row.crop_obstacle(length):
                raise CacheError(
                    f"Cannot crop to {columns} tokens: {obstacle}. The cache is unchanged. "
                    "Keep a fork() from before those tokens instead."
                )
        with self._changing():
            for row, length in lengths.items():
                row.crop(length)
            self._columns, self._padding = columns, padding
        if self._undo_from is not None:
            self._undo_from = columns

    @contextmanager
    def trace(self) -> Iterator[list[Selection]]:
        """Record every selection that is made inside the `with` block."""
        selections: list[Selection] = []
        self._traces = [*self._traces, selections]
        try:
            yield selections
        finally:
            self._traces = [trace for trace in self._traces if trace is not selections]

    def reset(self) -> None:
        """Forget everything and free the memory."""
        self._rows: list[Row] = []  # Rows that are still alike are one object, until their tokens differ.
        self._padding: list[Padding] = []
        self._columns = 0
        self._tally = Tally()
        self._placement: tuple[torch.device, torch.dtype] | None = None
        self._is_whole = True

    def export_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A text that was read with `read_only=True`, as plain CPU tensors. Stored blocks are not copied."""
        self._check_whole()
        if len(self._rows) != 1 or self._padding[0] or self._rows[0].history.current.choice:
            raise CacheError("Only one unpadded row that holds no vote can be exported. Read with read_only=True.")
        # Moving the window to the CPU also waits for the blocks that are still on their way there.
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self._rows[0].export().items()}
        return tensors, {"tokens": self._columns}

    @classmethod
    def import_state(cls, model: nn.Module, tensors: Mapping[str, Tensor], details: Mapping[str, Any]) -> "MemoryCache":
        """The reverse of `export_state`, for the same model and sizes. It keeps the given blocks, without a copy."""
        cache = cls(model)
        row = Row(cache._setup)
        row.restore(tensors, details["tokens"], [_device_of(module) for module in attention_modules(decoder_of(model))])
        cache._rows, cache._padding, cache._columns = [row], [()], row.length
        cache._placement = placement_of(decoder_of(model))
        return cache

    # What generate() expects of a cache.

    is_compileable = False
    is_croppable = True

    @property
    def batch_size(self) -> int:
        return len(self._rows) or -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._keep_rows([number for number in range(len(self._rows)) for _ in range(repeats)])

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        self._keep_rows(torch.arange(len(self._rows))[torch.as_tensor(indices).cpu()].tolist())

    def activate_past_recording(self, **unused: Any) -> None:
        if self._undo_from is None:
            self._undo_from = self._columns

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CacheError("This MemoryCache was given to a model that is not patched. Patch it, or pass no cache.")

    def __len__(self) -> int:
        return len(self._setup.layers)

    def __iter__(self) -> NoReturn:
        raise CacheError("A MemoryCache has no tensor of keys for each layer. Use stats() or trace() to look inside.")

    def __copy__(self) -> "MemoryCache":
        return self.fork()

    def __deepcopy__(self, memo: dict) -> "MemoryCache":
        return self.fork()

    def __repr__(self) -> str:
        return f"MemoryCache({self._setup.config.type}, rows={len(self._rows)}, columns={self._columns})"

    # For the rest of this package.

    @classmethod
    def _for_patch(cls, patch: Patch) -> "MemoryCache":
        cache = object.__new__(cls)
        cache._start(patch)
        return cache

    def _start(self, patch: Patch) -> None:
        super().__init__(layers=[])
        self._setup = patch.setup
        self._model_identity = patch.model_identity
        self._traces: list[list[Selection]] = []
        self._generation: Generation | None = None
        self._undo_from: int | None = None
        self.reset()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._is_whole = False
        yield
        self._is_whole = True

    def _check_whole(self) -> None:
        if not self._is_whole:
            raise CacheError(
                "An error or an interrupt left this cache half updated. Use a new MemoryCache, a fork() from before, "
                "or reset() this one."
            )

    def _keep_rows(self, numbers: list[int]) -> None:
        self._rows, self._padding = [self._rows[n] for n in numbers], [self._padding[n] for n in numbers]

    def _report(
        self, rows: Iterable[int], position: int, layer: int | None, blocks: Sequence[int], scores: Sequence[float]
    ) -> None:
        start = self._setup.sizes.block_start
        for trace in self._traces:
            for row in rows:
                trace.append(Selection(row, layer, position, [(start(b), start(b + 1)) for b in blocks], list(scores)))


def own_cache(given: Any, patch: Patch, decoder: nn.Module) -> MemoryCache:
    """`given` if this model can go on from it, or a new cache in place of None."""
    if given is None:
        return MemoryCache._for_patch(patch)
    if not isinstance(given, MemoryCache):
        raise CacheError(
            f"A patched model cannot use a {type(given).__name__}. Pass MemoryCache(model), or no cache at all."
        )
    given._check_whole()
    if given._model_identity is not patch.model_identity or given._setup.config != patch.config:
        raise CacheError(
            "This cache was made for another model, or under other settings. Make a new MemoryCache(model)."
        )
    if given._placement not in (None, placement_of(decoder)):
        raise CacheError(
            f"This cache was filled with the model at {given._placement}, and it is now at {placement_of(decoder)}. "
            "Move the model back, or read the text again into a new MemoryCache(model)."
        )
    return given


def placement_of(decoder: nn.Module) -> tuple[torch.device, torch.dtype]:
    return input_device(decoder), decoder.get_input_embeddings().weight.dtype


def _device_of(module: nn.Module) -> torch.device:
    for part in module.modules():
        if (device := getattr(getattr(part, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return next(module.parameters()).device
