"""A backend is one set of the ops. Each but the reference is built only when it is wanted."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.ops import encoding, flash, fused, groups, lowbit, reference, steps
from infllm_plus.ops import span as spans
from infllm_plus.ops.cards import cpu_has_int8, is_ampere_or_later, is_nvidia
from infllm_plus.ops.partial import Attend, Attended, Band, Group, Partial, Scoring, merge, with_sinks
from infllm_plus.ops.rope import Rope
from infllm_plus.ops.span import Span
from infllm_plus.ops.steps import Stairs


class Backend(NamedTuple):
    """The defaults are plain torch. Queries are [heads, tokens, head_dim]; keys and values have KV heads instead.

    `attend_tokens` attends for one decoded token of each sequence. It needs a kernel, so only Triton has it.
    """

    name: str = "reference"
    attend: Attend = reference.attend
    received_mass: Callable[[Tensor, Tensor, Band, Scoring, Tensor], Tensor] = reference.received_mass
    append: Callable[[Span, Tensor, Tensor, Tensor], Tensor] = spans.append
    place: Callable[[Span, Tensor, Tensor | None], None] = spans.place
    encode: Callable[[Tensor, torch.dtype], Tensor] = encoding.encode
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]] = lowbit.quantize
    scan: Callable[[Tensor, Tensor, Tensor], Tensor] = partial(lowbit.scan_heads, lowbit.scan_float32)
    attend_tokens: Callable[[Tensor, Tensor, Tensor, Tensor, Rope, Scoring], Tensor] | None = None
    joins_groups: bool = False  # Whether ops/groups.py takes the calls that it supports.
    attend_chunk: Callable[[Tensor, Tensor, Tensor, Stairs, Scoring], Partial] | None = None  # Faster than a loop.

    def attend_steps(self, queries: Tensor, keys: Tensor, values: Tensor, stairs: Stairs, scoring: Scoring) -> Partial:
        """Attend for all steps of a chunk. It may overwrite the keys and values that the last step no longer sees."""
        return (self.attend_chunk or partial(steps.attend_steps, self.attend))(queries, keys, values, stairs, scoring)

    def attend_span(self, span: Span, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        band = Band(span.keys.shape[1] - keys.shape[1], span.window)
        return self.attend(self.append(span, queries, keys, values), span.keys, span.values, band, scoring)

    def span_output(self, span: Span, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Append a step to `span` and attend, where no other keys share the softmax: [heads, tokens, head_dim]."""
        is_few = groups.are_few(queries, span.keys) and span.window is None
        if self.joins_groups and is_few and groups.suits(queries, scoring):
            return groups.attend_alone(self.append(span, queries, keys, values), span.keys, span.values, scoring.scale)
        return with_sinks(self.attend_span(span, queries, keys, values, scoring), scoring).output

    def attend_group(self, group: Group) -> Partial:
        result = self.attend(group.queries, group.keys, group.values, group.band, group.scoring)
        return result if group.bias is None else Partial(result.output, result.lse + group.bias)

    def attend_and_score(self, parts: Sequence[Group], scored: int) -> Attended:
        """One softmax over `parts`, with masses for the first `scored`. Every query sees a key of the first part."""
        if self.joins_groups and groups.suits(parts[0].queries, parts[0].scoring):
            return groups.attend(parts, scored)
        output, lse = with_sinks(merge(*map(self.attend_group, parts)), parts[0].scoring)
        masses = [
            self.received_mass(queries, keys, band, scoring, lse if bias is None else lse - bias)
            for queries, keys, _, band, scoring, bias in parts[:scored]
        ]
        return Attended(output, masses)


REFERENCE = Backend()


def torch_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    # A 16-bit model's queries are about as coarse as int8 already. A float32 model keeps the exact product.
    on_cpu = device.type == "cpu"
    has_int8 = cpu_has_int8() if on_cpu else is_nvidia(device) and is_ampere_or_later(device)
    scan = lowbit.scan_int8 if dtype.itemsize == 2 and has_int8 else lowbit.scan_float32
    return Backend(
        "torch", fused.attend, scan=partial(lowbit.scan_heads, scan), joins_groups=True, attend_chunk=fused.attend_chunk
    )


def triton_backend() -> Backend:
    from infllm_plus.ops.kernels import attention, decoding, lowbit, span

    return Backend(
        "triton",
        attention.attend,
        attention.received_mass,
        span.append,
        span.place,
        lowbit.encode,
        lowbit.quantize,
        lowbit.scan,
        decoding.attend_tokens,
        attend_chunk=attention.attend_chunk,
    )


def flash_backend(base: Backend) -> Backend:
    """flash-attn only attends, and not to every band. `base` does the rest."""
    attend = partial(flash.attend, base.attend)
    return base._replace(name="flash-attn", attend=attend, joins_groups=False, attend_chunk=None)
