"""Every op of a backend against the reference, on random inputs of one shape. A difference is an AssertionError.

Triton compiles a variant of a kernel for each set of constants and argument types. This runs every variant that the
model will use, and every loop in it, so a kernel cannot fail for the first time in the middle of a long text.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.ops import encoding
from infllm_plus.ops.backends import REFERENCE, Backend
from infllm_plus.ops.cards import MOST_SPLIT_PROGRAMS, MOST_SPLITS
from infllm_plus.ops.partial import Band, Group, Scoring, with_sinks
from infllm_plus.ops.rope import Rope
from infllm_plus.ops.span import Span, token_addresses
from infllm_plus.ops.steps import Stair, Stairs

_TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_ROOM = 3  # Tokens of NaN around a span. A kernel that strays there is caught.
_MANY_QUERIES = 17  # The kernels take small tiles for up to 16.
_TILES_OF_KEYS = 5.5  # Enough for the loop over whole tiles to fill its pipeline, with a part of a tile left over.


class Traits(NamedTuple):
    """What the kernels are compiled for, beside the dtype and the size of a head."""

    group: int = 2  # Query heads for each KV head.
    block_size: int = 8
    softcap: float | None = None
    has_slopes: bool = False
    rotations: tuple[tuple[int | None, bool], ...] = ((None, False),)  # Each RoPE's width, and if it interleaves.


def self_test(backend: Backend, device: torch.device, dtype: torch.dtype, head_dim: int, traits: Traits) -> None:
    widest_tile = 128 if dtype.itemsize == 2 else 16
    for width, interleaved in traits.rotations:
        SelfTest(
            device, dtype, head_dim, heads=2 * traits.group, queries=_MANY_QUERIES,
            keys=int(_TILES_OF_KEYS * widest_tile), block_size=traits.block_size, softcap=traits.softcap,
            has_slopes=traits.has_slopes, has_sinks=True, rotated_share=1 if width is None else width / head_dim,
            interleaved=interleaved,
        ).run(backend)  # fmt: skip


@dataclass
class SelfTest:
    device: torch.device
    dtype: torch.dtype
    head_dim: int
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
        slopes, sinks = self._random(self.heads).float(), self._random(self.heads)
        self._scoring = Scoring(
            self.head_dim**-0.5,
            self.softcap,
            slopes.abs() / 8 if self.has_slopes else None,
            sinks if self.has_sinks else None,
        )
        # Under set_float32_matmul_precision the reference itself is coarser.
        square = torch.randn(64, 64, generator=self._generator, device="cpu")
        squared = square.to(self.device) @ square.to(self.device)
        self._product_error = float((squared.cpu() - square.double() @ square.double()).abs().max())
        pairs = round(self.head_dim * self.rotated_share) // 2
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
        # With this many steps a card has work enough without splitting their keys, as in a real chunk.
        short_steps = MOST_SPLIT_PROGRAMS // 4 if self.device.type == "cuda" else 2
        edges, initial = [0, *accumulate([self.queries, *[1] * short_steps])], 3
        queries, keys, values = self._states(edges[-1], self.keys + short_steps)
        steps = tuple(Stair(*own, min(5 * number, 7)) for number, own in enumerate(pairwise(edges)))
        table = torch.tensor(steps, device=self.device)
        sliding = Stairs(steps, table, initial=self._random(2, self.kv_heads, len(steps) * initial, self.head_dim))
        for stairs in (sliding, Stairs(steps, table, window=self.keys // 2)):
            results = (
                ops.attend_steps(queries, keys.clone(), values.clone(), stairs, self._scoring) for ops in _both(backend)
            )
            self._compare("attention over a chunk", *results)

    def _spans(self, backend: Backend) -> None:
        states, past = (
            self._states(self.queries, self.queries),
            self._random(2, self.kv_heads, self.keys, self.head_dim),
        )
        for keeps_unrotated in (True, False):
            results = []
            for ops in _both(backend):
                span, buffers = self._span(past, self.queries)
                span = span if keeps_unrotated else span._replace(unrotated=None)
                results.append((ops.append(span, *states), buffers))
            self._compare("appending", *results)

    def _decoding(self, backend: Backend) -> None:
        if backend.attend_tokens is None:
            return
        queries, keys, values = self._states(2, 2)
        # A card splits the keys among many programs, and each should have more than one tile.
        longest = max(self.keys, MOST_SPLITS * 130) if self.device.type == "cuda" else self.keys
        pasts = [self._random(2, self.kv_heads, length, self.head_dim) for length in (longest, 1)]
        ours, theirs = ([self._span(past, 1, window=longest - 2) for past in pasts] for _ in range(2))
        addresses = torch.tensor([_addresses(span) for span, _ in ours], device=self.device)
        got, expected = backend.attend_tokens(queries, keys, values, addresses, self._rope, self._scoring), []
        for row, (span, _) in enumerate(theirs):
            own = slice(row, row + 1)
            result = REFERENCE.attend_span(span, queries[:, own], keys[:, own], values[:, own], self._scoring)
            expected.append(with_sinks(result, self._scoring).output)
        self._compare("decoding", got, torch.cat(expected, 1))
        self._compare("decoding", *([buffers for _, buffers in spans] for spans in (ours, theirs)))

    def _store(self, backend: Backend) -> None:
        blocks = self._random(2, self.kv_heads, 4, self.block_size, self.head_dim)
        rounded = [encoding.decode(ops.encode(blocks, torch.int8), torch.float32) for ops in _both(backend)]
        self._compare("the int8 store", *rounded, tolerance=0.04)  # One code apart, at a tie.
        slots = torch.tensor([3, 0, 2], device=self.device)
        dtypes = {encoding.stored_dtype(name, self.dtype) for name in (None, "bfloat16", "int8")}
        for dtype, wanted in product(dtypes, (slots, None)):
            entries, results = REFERENCE.encode(blocks, dtype), []
            for ops in _both(backend):
                span, buffers = self._span(blocks[:, :, 0, :0], (4 if wanted is None else 3) * self.block_size)
                ops.place(span, entries, wanted)
                results.append(buffers)
            self._compare("placing blocks", *results)

    def _index(self, backend: Backend) -> None:
        keys = self._random(5, self.kv_heads, self.block_size, self.head_dim)
        (codes, ranges), expected = (ops.quantize(keys) for ops in _both(backend))
        self._compare("the index", ranges, expected[1], tolerance=1e-5)
        self._compare_codes(codes, expected[0])
        queries = self._random(self.kv_heads, self.queries, self.head_dim) * self._scoring.scale
        # The int8 scan rounds its queries.
        tolerance = 0.1 if self.dtype.itemsize == 2 and backend.attend_tokens is None else 1e-3
        for own in (queries, queries[:, :1]):
            self._compare("the scan", *(ops.scan(own, *expected) for ops in _both(backend)), tolerance=tolerance)

    def _span(self, past: Tensor, count: int, window: int | None = None) -> tuple[Span, Tensor]:
        earlier = past.shape[2]
        buffers = past.new_full((3, self.kv_heads, earlier + count + 2 * _ROOM, self.head_dim), torch.nan)
        keys, values, unrotated = used = buffers[:, :, _ROOM:-_ROOM]
        used[:2, :, :earlier] = past
        table = self._rope.table(earlier, count, self.device)
        return Span(keys, values, self._rope, table, unrotated[:, earlier:], window), buffers

    def _states(self, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
        """Laid out as a model's projections leave them."""
        shapes = (queries, self.heads), (keys, self.kv_heads), (keys, self.kv_heads)
        first, second, third = (self._random(*shape, self.head_dim).transpose(0, 1) for shape in shapes)
        return first, second, third

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self.device, self.dtype)

    def _compare_codes(self, got: Tensor, expected: Tensor) -> None:
        if (got != expected).float().mean() > 0.02:  # Ties may fall either way.
            raise AssertionError("the index differs from the reference")

    def _compare(self, what: str, *results: object, tolerance: float | None = None) -> None:
        got, expected = results
        allowed = max(tolerance or _TOLERANCES.get(self.dtype, _TOLERANCES[torch.float32]), self._product_error)
        torch.testing.assert_close(
            got, expected, atol=allowed, rtol=allowed / 4, equal_nan=True, check_dtype=False,
            msg=lambda details: f"{what} differs from the reference.\n{details}",
        )  # fmt: skip


def _addresses(span: Span) -> list[int]:
    assert span.window is not None and span.unrotated is not None
    seen = span.keys[:, -span.window :], span.values[:, -span.window :], span.unrotated
    keys, values, unrotated = ((view.data_ptr(), view.stride(0) // view.shape[2]) for view in seen)
    return token_addresses(keys, values, unrotated, span.table, seen[0].shape[1] - 1)


def _both(backend: Backend) -> tuple[Backend, Backend]:
    return backend, REFERENCE
