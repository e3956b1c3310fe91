"""The kinds of recurrent layer in hybrid models, and how large each one's state is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from infllm_plus.methods.context import StateSize

RECURRENT_LAYERS = ("linear_attention", "conv")
MLP_LAYERS = ("mlp", "moe")  # In Nemotron-H an MLP is a layer of its own.
_DELTA_RULE_CHUNK = 64


class Recurrence(NamedTuple):
    attribute: str  # Under which a decoder layer holds the module.
    size: Callable[[Any], StateSize]


def _gated_delta_net(config: Any) -> StateSize:
    heads, key, value = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * key + heads * value
    working = 2 * channels + heads * (7 * key + 6 * value + 3 * _DELTA_RULE_CHUNK)
    return StateSize(config.hidden_size, channels * config.linear_conv_kernel_dim, heads * key * value, working)


def _short_convolution(config: Any) -> StateSize:
    return StateSize(config.hidden_size, config.hidden_size * config.conv_L_cache, 0, 6 * config.hidden_size)


def _mamba2(hidden: int, heads: int, head_dim: int, state: int, groups: int, kernel: int, chunk: int) -> StateSize:
    channels = heads * head_dim + 2 * groups * state
    working = 2 * channels + heads * (3 * chunk + 4 * state + 8 * head_dim)
    return StateSize(hidden, channels * kernel, heads * head_dim * state, working)


def _granite(config: Any) -> StateSize:
    heads = config.mamba_n_heads, config.mamba_d_head, config.mamba_d_state
    return _mamba2(config.hidden_size, *heads, config.mamba_n_groups, config.mamba_d_conv, config.mamba_chunk_size)


def _nemotron(config: Any) -> StateSize:
    heads = config.mamba_num_heads, config.mamba_head_dim, config.ssm_state_size
    return _mamba2(config.hidden_size, *heads, config.n_groups, config.conv_kernel, config.chunk_size)


GATED_DELTA_NET = Recurrence("linear_attn", _gated_delta_net)
SHORT_CONVOLUTION = Recurrence("conv", _short_convolution)
GRANITE_MAMBA = Recurrence("mamba", _granite)
NEMOTRON_MAMBA = Recurrence("mixer", _nemotron)
