"""Every op of a backend against the reference, on random inputs of one shape. A difference is an AssertionError."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from infllm_plus.ops import encoding
from infllm_plus.ops.backends import REFERENCE, Backend
from infllm_plus.ops.partial import Band, Group, Scoring, with_sinks
from infllm_plus.ops.span import Span
from infllm_plus.ops.steps import Stair, Stairs
from infllm_plus.rope import Rope

_TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_ROOM = 3  # Tokens of NaN around a span. A kernel that strays there is caught.


@dataclass
class Trial:
    device: torch.device
    dtype: torch.dtype
    features: int
    heads: int = 4
    kv_heads: int = 2
    queries: int = 9
    keys: int = 40
    block_size: int = 8
    softcap: float | None = None
    has_slopes: bool = False
    has_sinks: bool = False
    rotated_share: float = 1.0
    interleaved: bool = False
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __post_init__(self) -> None:
        slopes, sinks = self._random(2, self.heads).float()
        self._scoring = Scoring(
            self.features**-0.5,
            self.softcap,
            slopes.abs() / 8 if self.has_slopes else None,
            sinks if self.has_sinks else None,
        )
        # Under set_float32_matmul_precision the reference itself is coarser.
        square = torch.randn(64, 64, generator=self._generator, device="cpu")
        product = square.to(self.device) @ square.to(self.device)
        self._product_error = float((product.cpu() - square.double() @ square.double()).abs().max())
        pairs = int(self.features * self.rotated_share) // 2
        self._rope = Rope(1e4 ** -torch.linspace(0, 1, pairs, device="cpu"), interleaved=self.interleaved)

    def run(self, backend: Backend) -> None:
        for check in (self._attention, self._chunk, self._spans, self._decoding, self._store, self._index):
            check(backend)

    def _attention(self, backend: Backend) -> None:
        queries, keys, values = self._states(self.queries, self.keys)
        last = self.keys - self.queries
        near, far = Band(last, window=self.keys // 2), Band(self.queries - 1, nearest=self.queries + 3)
        for own, band in ((queries, near), (queries, far), (queries, Band(last)), (queries[:, :1], Band(self.keys))):
            self._compare("attention", *(ops.attend(own, keys, values, band, self._scoring) for ops in _both(backend)))
        parts = [Group(queries, keys, values, band, self._scoring) for band in (near, far)]
        self._compare("token scores", *(ops.attend_and_score(parts, 1) for ops in _both(backend)))

    def _chunk(self, backend: Backend) -> None:
        queries, keys, values = self._states(self.queries, self.keys)
        edges, initial = (0, 1, self.queries // 2, self.queries), 3
        steps = tuple(Stair(*own, first) for own, first in zip(pairwise(edges), (0, 5, 7), strict=True))
        table = torch.tensor(steps, device=self.device)
        sliding = Stairs(steps, table, initial=self._random(2, self.kv_heads, len(steps) * initial, self.features))
        for stairs in (sliding, Stairs(steps, table, window=self.keys // 2)):
            results = (
                ops.attend_steps(queries, keys.clone(), values.clone(), stairs, self._scoring) for ops in _both(backend)
            )
            self._compare("attention over a chunk", *results)

    def _spans(self, backend: Backend) -> None:
        states, past = (
            self._states(self.queries, self.queries),
            self._random(2, self.kv_heads, self.keys, self.features),
        )
        results = []
        for ops in _both(backend):
            span, buffers = self._span(past, self.queries)
            results.append((ops.append(span, *states), buffers))
        self._compare("appending", *results)

    def _decoding(self, backend: Backend) -> None:
        if backend.attend_tokens is None:
            return
        queries, keys, values = self._states(2, 2)
        pasts = [self._random(2, self.kv_heads, length, self.features) for length in (self.keys, 1)]
        ours, theirs = ([self._span(past, 1, window=self.keys - 2) for past in pasts] for _ in range(2))
        addresses = torch.tensor([span.addresses() for span, _ in ours], device=self.device)
        got, expected = backend.attend_tokens(queries, keys, values, addresses, self._rope, self._scoring), []
        for row, (span, _) in enumerate(theirs):
            own = slice(row, row + 1)
            result = REFERENCE.attend_span(span, queries[:, own], keys[:, own], values[:, own], self._scoring)
            expected.append(with_sinks(result, self._scoring).output)
        self._compare("decoding", got, torch.cat(expected, 1))
        self._compare("decoding", *([buffers for _, buffers in spans] for spans in (ours, theirs)))

    def _store(self, backend: Backend) -> None:
        blocks = self._random(2, self.kv_heads, 4, self.block_size, self.features)
        rounded = [encoding.decode(ops.encode(blocks, torch.int8), torch.float32) for ops in _both(backend)]
        self._compare("the int8 store", *rounded, tolerance=0.04)  # One code apart, at a tie.
        slots = torch.tensor([3, 0, 2], device=self.device)
        for entries in (blocks, REFERENCE.encode(blocks, torch.int8)):
            results = []
            for ops in _both(backend):
                span, buffers = self._span(blocks[:, :, 0, :0], len(slots) * self.block_size)
                ops.place(span, entries, slots)
                results.append(buffers)
            self._compare("placing blocks", *results)

    def _index(self, backend: Backend) -> None:
        keys = self._random(5, self.kv_heads, self.block_size, self.features)
        (codes, ranges), expected = (ops.quantize(keys) for ops in _both(backend))
        self._compare("the index", ranges, expected[1], tolerance=1e-5)
        if (codes != expected[0]).float().mean() > 0.02:  # Ties may fall either way.
            raise AssertionError("the index differs from the reference")
        queries = self._random(self.kv_heads, self.queries, self.features) * self._scoring.scale
        # The int8 scan rounds its queries.
        tolerance = 0.1 if self.dtype.itemsize == 2 and backend.attend_tokens is None else 1e-3
        self._compare("the scan", *(ops.scan(queries, *expected) for ops in _both(backend)), tolerance=tolerance)

    def _span(self, past: Tensor, count: int, window: int | None = None) -> tuple[Span, Tensor]:
        earlier = past.shape[2]
        buffers = past.new_full((3, self.kv_heads, earlier + count + 2 * _ROOM, self.features), torch.nan)
        keys, values, unrotated = used = buffers[:, :, _ROOM:-_ROOM]
        used[:2, :, :earlier] = past
        table = self._rope.table(earlier, count, self.device)
        return Span(keys, values, self._rope, table, unrotated[:, earlier:], window), buffers

    def _states(self, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
        """Laid out as a model's projections leave them."""
        shapes = (queries, self.heads), (keys, self.kv_heads), (keys, self.kv_heads)
        first, second, third = (self._random(*shape, self.features).transpose(0, 1) for shape in shapes)
        return first, second, third

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self.device, self.dtype)

    def _compare(self, what: str, *results: object, tolerance: float | None = None) -> None:
        got, expected = results
        allowed = max(tolerance or _TOLERANCES.get(self.dtype, _TOLERANCES[torch.float32]), self._product_error)
        torch.testing.assert_close(
            got, expected, atol=allowed, rtol=allowed / 4, equal_nan=True, check_dtype=False,
            msg=lambda details: f"{what} differs from the reference.\n{details}",
        )  # fmt: skip


def _both(backend: Backend) -> tuple[Backend, Backend]:
    return backend, REFERENCE
