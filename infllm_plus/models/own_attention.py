"""Running the stock decoder with its own attention, rotation and cache, while the attention hook only watches."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from infllm_plus.models.attention_hook import CACHE_ARGUMENT, NAME, Watcher
from infllm_plus.models.families import is_latent
from infllm_plus.models.placement import input_device

# Gets a layer's number, its rotated queries, keys and values, each [rows, heads, tokens, head_dim], and its scale.
Observer = Callable[[int, Tensor, Tensor, Tensor, float], None]


def decode_as_stock(
    stock: Callable[..., Any],
    decoder: PreTrainedModel,
    inputs: Tensor,
    observe: Observer,
    cache: Any = None,
    keeps_cache: bool = False,
    every_layer: bool = False,
) -> Any:
    """`inputs` are ids [rows, tokens] or embeddings [rows, tokens, hidden], which follow the tokens of `cache`."""
    given = {"input_ids" if inputs.ndim == 2 else "inputs_embeds": inputs, "output_hidden_states": every_layer}
    watcher = _OwnAttention(decoder.config, observe)
    return stock(**given, use_cache=keeps_cache, return_dict=True, **{CACHE_ARGUMENT: cache, NAME: watcher})


@torch.no_grad()
def output_for_no_tokens(stock: Callable[..., Any], decoder: PreTrainedModel) -> Any:
    """A decoder cannot run on none, and each family's head expects its own class of output."""
    ids = torch.zeros(1, 1, dtype=torch.long, device=input_device(decoder))
    output = decode_as_stock(stock, decoder, ids, lambda *_: None)
    return type(output)(last_hidden_state=output.last_hidden_state[:, :0])


def rotated_first(hf_config: Any, states: Tensor) -> Tensor:
    """Latent attention rotates the last features of a head, and `Rope` the first. A product is the same either way."""
    last = hf_config.qk_rope_head_dim if is_latent(hf_config) else 0
    return states.roll(last, -1) if last else states


class _OwnAttention(Watcher):
    def __init__(self, hf_config: Any, observe: Observer) -> None:
        self._config, self._observe = hf_config, observe

    def watch(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
        self._observe(module.layer_idx, query, key, value, kwargs.get("scaling") or query.shape[-1] ** -0.5)
        eager = sys.modules[type(module).__module__].eager_attention_forward
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self._config._attn_implementation, eager)
        return attend(_WithConfig(module, self._config), query, key, value, mask, **kwargs)


class _WithConfig:
    """The module's own config names our hook, and flash attention would look for its kernel under that name."""

    def __init__(self, module: nn.Module, config: Any) -> None:
        self._module, self.config = module, config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
