"""Attention through torch's fused kernels: no score matrix and no repeated KV heads.

A band is cut into the keys that every query sees, which need no mask, and its narrow edges.
"""

import torch
from torch import Tensor

from infllm_plus.ops import reference, steps
from infllm_plus.ops.cards import is_ampere_or_later
from infllm_plus.ops.partial import Band, Partial, Scoring, merge, nothing_seen
from infllm_plus.ops.steps import Stairs

_BIAS_ALIGNMENT = 16
_WIDEST_FLASH_HEAD = 256  # Gemma 4 has heads of 512, which only the memory-efficient kernel takes.
_CPU_STRIP, _LONGEST_IN_STRIPS = 64, 1024


def attend(queries: Tensor, keys: Tensor, values: Tensor, band: Band, scoring: Scoring) -> Partial:
    if scoring.softcap is not None or scoring.slopes is not None:
        # torch has no fused soft cap, and its kernels would round an ALiBi bias to 16 bits.
        return reference.attend(queries, keys, values, band, scoring)
    count, total = queries.shape[1], keys.shape[1]
    seen, shared = band.seen_by_any(count, total), band.seen_by_all(count, total)
    if not seen:
        return nothing_seen(queries)  # The CPU kernel kills the process when it is given no keys.
    if queries.stride(-1) != 1 or keys.stride(-1) != 1 or values.stride(-1) != 1:
        queries, keys, values = queries.contiguous(), keys.contiguous(), values.contiguous()
    if len(shared) == total:
        return _folded(queries, keys, values, scoring.scale, None)

    cuts = [seen.start, seen.stop]
    if shared and len(shared) < len(seen):
        # Each edge is widened by one key that all queries see. Then none of its rows is fully masked, and the edge
        # next to the queries is a square, for which the kernels have a causal mask of their own.
        first, stop = shared.start + (seen.start < shared.start), shared.stop - (shared.stop < seen.stop)
        cuts[1:1] = [min(first, stop), stop]
    return merge(
        *(
            _piece(queries, keys[:, first:stop], values[:, first:stop], band.shifted(-first), scoring.scale)
            for first, stop in zip(cuts, cuts[1:], strict=False)
            if first < stop
        )
    )


def attend_chunk(queries: Tensor, keys: Tensor, values: Tensor, stairs: Stairs, scoring: Scoring) -> Partial:
    """Two kernels a step, one for the keys before it and one for its own, and one merge for the whole chunk."""
    (heads, count, head_dim), (kv_heads, total, _) = queries.shape, keys.shape
    earlier, group = total - count, heads // kv_heads
    longest = max(earlier + step.stop_query - step.first_key for step in stairs.steps)
    is_plain = scoring.softcap is None and scoring.slopes is None and (stairs.window or longest) >= longest
    if not (is_plain and earlier and queries.stride(-1) == 1):
        return steps.attend_steps(attend, queries, keys, values, stairs, scoring)

    # A token's heads that share a KV head become consecutive queries, so that its keys are read once.
    folded = queries.view(1, kv_heads, group, count, head_dim).transpose(2, 3).flatten(2, 3)
    lengths = [step.stop_query - step.first_query for step in stairs.steps]
    all_keys, all_values, before, within = keys[None], values[None], [], []
    own_states = (states.narrow(2, -count, count).split(lengths, 2) for states in (queries[None], all_keys, all_values))
    for step, own_folded, own_queries, own_keys, own_values in zip(
        steps.with_initial_tokens(stairs, keys, values),
        folded.split([length * group for length in lengths], 2),
        *own_states,
        strict=True,
    ):
        seen = step.first_key, earlier + step.first_query - step.first_key
        before.append(_kernel(own_folded, all_keys.narrow(2, *seen), all_values.narrow(2, *seen), scoring.scale))
        within.append(_kernel(own_queries, own_keys, own_values, scoring.scale, causal=True))
    output, lse = (
        torch.cat(parts, 2).reshape(kv_heads, count, group, -1).transpose(1, 2) for parts in zip(*before, strict=True)
    )
    own_output, own_lse = (
        torch.cat(parts, 2).reshape(kv_heads, group, count, -1) for parts in zip(*within, strict=True)
    )
    output, lse = merge(Partial(own_output, own_lse.squeeze(-1)), Partial(output, lse.squeeze(-1)))
    return Partial(output.reshape(heads, count, head_dim), lse.reshape(heads, count))


def _piece(queries: Tensor, keys: Tensor, values: Tensor, band: Band, scale: float) -> Partial:
    count, total = queries.shape[1], keys.shape[1]
    shared = band.seen_by_all(count, total)
    if len(shared) == total:
        return _folded(queries, keys, values, scale, None)
    # Only a square: the CPU aligns a causal mask to the top left, and CUDA to the bottom right.
    if count == total and shared == range(1):
        output, lse = _kernel(queries[None], keys[None], values[None], scale, causal=True)
        return Partial(output[0], lse[0])

    hidden = band.hidden(count, total, queries.device)
    bias = queries.new_zeros(count, total).masked_fill_(hidden, -torch.inf)
    output, lse = _folded(queries, keys, values, scale, bias.repeat(queries.shape[0] // keys.shape[0], 1))
    if shared:
        return Partial(output, lse)
    blind = hidden.all(-1)  # The kernels give such a query a log-sum-exp of 0.
    return Partial(output.masked_fill(blind[:, None], 0), lse.masked_fill(blind, -torch.inf))


def _folded(queries: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Tensor | None) -> Partial:
    """Treat the heads that share a KV head as one long run of queries, so that its keys are read once."""
    heads, count, head_dim = queries.shape
    batch = queries.reshape(1, keys.shape[0], -1, head_dim), keys.unsqueeze(0), values.unsqueeze(0)
    output, lse = _kernel(*batch, scale, bias=bias)
    return Partial(output.reshape(heads, count, head_dim), lse.reshape(heads, count))


def _kernel(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool = False, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The best fused kernel that the device has, on [1, heads, tokens, head_dim]. Also returns the log-sum-exp."""
    if queries.is_cpu and causal and 2 * _CPU_STRIP < queries.shape[2] <= _LONGEST_IN_STRIPS:
        return _causal_in_strips(queries, keys, values, scale)
    if queries.is_cpu:
        return torch._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, 0.0, causal, attn_mask=bias, scale=scale
        )
    if bias is None and _has_cuda_flash(queries):
        return torch._scaled_dot_product_flash_attention(queries, keys, values, 0.0, causal, scale=scale)[:2]
    return _memory_efficient(queries, keys, values, scale, causal, bias)


def _causal_in_strips(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The CPU kernel skips hidden keys only in blocks of 512, so for a short prompt it computes the whole square."""
    count = queries.shape[2]
    # One strip's mask, with its diagonal at the column `count`. Each strip takes as many columns before it as it sees.
    mask, strips = queries.new_full((_CPU_STRIP, count + _CPU_STRIP), -torch.inf).triu_(count + 1), []
    for first in range(0, count, _CPU_STRIP):
        own, seen = slice(first, first + _CPU_STRIP), slice(first + _CPU_STRIP)
        rows = min(_CPU_STRIP, count - first)
        bias = mask[:rows, count - first : count + rows]
        strips.append(_kernel(queries[:, :, own], keys[:, :, seen], values[:, :, seen], scale, bias=bias))
    outputs, lses = zip(*strips, strict=True)
    return torch.cat(outputs, 2), torch.cat(lses, 2)


def _memory_efficient(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    (_, heads, count, _), (_, kv_heads, total, _) = queries.shape, keys.shape
    if kv_heads < heads:  # This kernel lacks grouped heads. Only a step's own keys need this, so it is cheap.
        keys, values = (states.repeat_interleave(heads // kv_heads, 1) for states in (keys, values))
    if bias is not None:
        aligned = torch.nn.functional.pad(bias, (0, -total % _BIAS_ALIGNMENT))
        bias = aligned[:, :total].expand(1, heads, count, total)
    result = torch._scaled_dot_product_efficient_attention(queries, keys, values, bias, True, 0.0, causal, scale=scale)
    return result[0], result[1][..., :count]  # The log-sum-exp comes padded.


def _has_cuda_flash(queries: Tensor) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()  # The wheels for Windows lack it.
    is_suited = queries.dtype in (torch.float16, torch.bfloat16) and queries.shape[-1] <= _WIDEST_FLASH_HEAD
    return is_built and is_suited and is_ampere_or_later(queries.device)
