"""CUDA's own kernels in plain maths, with their conventions and the inputs that they refuse."""

import torch

_LSE_ALIGNMENT = 32
_VECTOR_BYTES = 16


def flash_attention(card, queries, keys, values, dropout_p=0.0, is_causal=False, return_debug_mask=False, scale=None):
    _require(card.flash, "USE_FLASH_ATTENTION was not enabled for build.")
    _check_tensor_cores(card, "FlashAttention", queries)
    _check_states(queries, keys, values, dropout_p)
    bottom_right = keys.shape[2] - queries.shape[2]
    output, lse = _attend(queries, keys, values, None, bottom_right if is_causal else None, scale, blind=torch.inf)
    return torch.empty_like(queries).copy_(output), lse, *_unused(queries, keys)


def efficient_attention(card, queries, keys, values, bias, with_lse, dropout_p=0.0, is_causal=False, scale=None):
    _require(queries.dtype != torch.bfloat16 or card.capability >= (8, 0), "cutlassF: no kernel found to launch!")
    _require(queries.shape[1] == keys.shape[1], "Queries and keys must have the same number of heads.")
    _check_states(queries, keys, values, dropout_p)
    if bias is not None:
        _require(bias.dtype == queries.dtype, "invalid dtype for bias - should match query's dtype")
        _require(bias.shape == (*queries.shape[:3], keys.shape[2]), "attn_bias: wrong shape")
        strides = [stride for stride, size in zip(bias.stride()[:3], bias.shape, strict=False) if size > 1]
        is_aligned = not any(stride * bias.itemsize % _VECTOR_BYTES for stride in strides)
        _require(is_aligned and bias.stride(3) == 1, "attn_bias is not correctly aligned")
    output, lse = _attend(queries, keys, values, bias, 0 if is_causal else None, scale, blind=0.0)
    output = output.transpose(1, 2).contiguous().transpose(1, 2)  # The kernel writes tokens before heads.
    lse = torch.nn.functional.pad(lse, (0, -lse.shape[2] % _LSE_ALIGNMENT), value=torch.inf)
    return output, lse if with_lse else lse[..., :0], lse.new_empty(()), lse.new_empty(())


def cudnn_attention(
    card, queries, keys, values, bias, with_lse, dropout_p=0.0, is_causal=False, return_debug_mask=False, scale=None
):
    _check_tensor_cores(card, "cuDNN attention", queries)
    _check_states(queries, keys, values, dropout_p)
    output, lse = _attend(queries, keys, values, bias, 0 if is_causal else None, scale, blind=-torch.inf)
    return torch.empty_like(queries).copy_(output), lse[..., None] if with_lse else None, *_unused(queries, keys)


def int8_product(card, left, right):
    _require(len(left) > 16, f"self.size(0) needs to be greater than 16, but got {len(left)}")
    _require(all(size and size % 8 == 0 for size in right.shape), "mat2's sizes need to be multiples of 8")
    return torch._int_mm(left, right)


def histogram(card, numbers, *args, **kwargs):
    """CUDA's takes integers too, and transformers counts each expert's tokens with it."""
    return torch.histc(numbers.double(), *args, **kwargs).to(numbers.dtype)


def _attend(queries, keys, values, bias, diagonal, scale, blind):
    """Query `i` sees the keys up to `i + diagonal`. One that sees none gets zeros, and the log-sum-exp `blind`."""
    keys, values = (part.float().repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
    logits = queries.float() @ keys.mT * (queries.shape[3] ** -0.5 if scale is None else scale)
    if bias is not None:
        logits += bias
    if diagonal is not None:
        logits.masked_fill_(torch.ones_like(logits, dtype=torch.bool).triu(diagonal + 1), -torch.inf)
    lse = logits.logsumexp(3)
    is_blind = lse == -torch.inf
    output = logits.softmax(3).masked_fill(is_blind[..., None], 0) @ values
    return output.to(queries.dtype), lse.masked_fill(is_blind, blind)


def _unused(queries, keys):
    """What only packed sequences, dropout and the backward pass need."""
    return None, None, queries.shape[2], keys.shape[2], *(queries.new_empty(0) for _ in range(3))


def _check_tensor_cores(card, kernel, queries):
    _require(card.capability >= (8, 0), f"{kernel} only supports Ampere GPUs or newer.")
    _require(queries.dtype in (torch.float16, torch.bfloat16), f"{kernel} only supports fp16 and bf16 data type")
    _require(queries.shape[3] <= 256, f"{kernel} only supports head dimension at most 256")


def _check_states(queries, keys, values, dropout_p):
    _require(not dropout_p, "The pretend card has no dropout.")
    _require(queries.dtype == keys.dtype == values.dtype, "query, key and value must have the same dtype")
    _require(queries.shape[1] % keys.shape[1] == 0, "Number of heads in key/value must divide number of heads in query")
    for states in (queries, keys, values):
        _require(states.ndim == 4 and states.stride(3) == 1, "Input tensor must have contiguous last dimension")
        _require(states.shape[3] * states.itemsize % _VECTOR_BYTES == 0, "The head size is not correctly aligned")


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


KERNELS = {
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_cudnn_attention": cudnn_attention,
    "_int_mm": int8_product,
    "histc": histogram,
}
