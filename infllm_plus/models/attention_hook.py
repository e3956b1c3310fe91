"""Where the stock model hands over its queries, keys and values, and takes back the attention output."""

from collections.abc import Callable
from copy import copy
from functools import partial
from inspect import signature
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, GenerationMixin, PreTrainedModel

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.models import families
from infllm_plus.models.hybrids import MLP_LAYERS, RECURRENT_LAYERS
from infllm_plus.models.mixer_hook import mixer_modules, redirect_mixers
from infllm_plus.models.overrides import Overrides, Replacement
from infllm_plus.ops.partial import Scoring

NAME = "infllm_plus"
_POSITIONS = f"{NAME}_positions"
_ROTATING_LAST = f"{NAME}_rotating_last"

# transformers renamed this argument within the releases that we support.
CACHE_ARGUMENT = (
    "cache" if "cache" in signature(GenerationMixin.prepare_inputs_for_generation).parameters else "past_key_values"
)


class Attender(Protocol):
    """For a hybrid it also needs `mix`, which models/mixer_hook.py calls."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """From [heads, tokens, head_dim] to [tokens, heads, head_dim]."""


class NoAttender(UnsupportedModelError):
    """The keyword that carries the attender did not reach a layer."""


def attention_modules(decoder: PreTrainedModel) -> list[nn.Module]:
    found = [module for module in decoder.modules() if type(module).__name__.endswith("Attention")]
    if [getattr(module, "layer_idx", None) for module in found] != families.attending_layers(decoder.config):
        raise families.refusal(decoder.config, "its attention modules are not one numbered module in each layer")
    return found


def layer_modules(decoder: PreTrainedModel) -> list[nn.Module]:
    """One for each layer: its attention, or what it has instead."""
    attending = zip(families.attending_layers(decoder.config), attention_modules(decoder), strict=True)
    modules = dict(attending) | mixer_modules(decoder)
    return [modules[number] for number in sorted(modules)]


def register_attention() -> None:
    AttentionInterface.register(NAME, _attention)


def redirect_attention(decoder: PreTrainedModel, overrides: Overrides) -> None:
    register_attention()
    for module in attention_modules(decoder):
        if _is_mpt(decoder):
            overrides.install(_MptAttention(module))
        elif hasattr(module, "config"):
            # A copy, since other models may share the original.
            config: Any = copy(module.config)
            config._attn_implementation_internal = NAME
            overrides.set(module, "config", config)
        if families.is_latent(decoder.config):
            overrides.set(module, _ROTATING_LAST, decoder.config.qk_rope_head_dim)


def take_over_history(decoder: PreTrainedModel, overrides: Overrides) -> None:
    """Besides attention, whatever depends on earlier tokens. A pass has several sequences, and no stock cache."""
    for module in attention_modules(decoder):
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            overrides.set(module, "attn_temperature_tuning", False)
            overrides.set(module, _POSITIONS, True)
    redirect_mixers(decoder, overrides)


def stock_arguments(decoder: PreTrainedModel, attender: Attender, positions: Tensor) -> dict[str, Any]:
    """What makes the stock decoder build no mask, keep no cache, and carry `attender` down to its layers."""
    # Any 4D mask passes through unread.
    common: dict[str, Any] = {"attention_mask": positions.new_ones(1, 1, 1, 1, dtype=torch.bool), "use_cache": False}
    if _is_mpt(decoder):  # It forwards no keywords, but hands its cache on untouched.
        return {**common, "return_dict": True, CACHE_ARGUMENT: attender}
    if families.family_of(decoder.config).recurrence:
        masks = dict.fromkeys(RECURRENT_LAYERS + MLP_LAYERS, attender)
        common["attention_mask"] = {"full_attention": common["attention_mask"], **masks}
    if getattr(decoder.config, "attn_temperature_tuning", False):
        common[_POSITIONS] = positions
    return {**common, "return_dict": True, "position_ids": positions[None], NAME: attender}


def decode_with(
    stock: Callable[..., Any],
    decoder: PreTrainedModel,
    inputs: Tensor,
    positions: Tensor,
    attender: Attender,
    every_layer: bool = False,
) -> Any:
    """`inputs` are ids [1, tokens] or embeddings [1, tokens, hidden]."""
    given = {"input_ids" if inputs.ndim == 2 else "inputs_embeds": inputs, "output_hidden_states": every_layer}
    return stock(**given, **stock_arguments(decoder, attender, positions))


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if NAME not in kwargs:
        raise NoAttender(
            f"A patched {type(module).__name__} was called without its cache. Call the whole model, not a layer."
        )
    if isinstance(attention_mask, Tensor) and attention_mask.numel() > 1:  # It is not that of `stock_arguments`.
        raise families.refusal(module.config, "its layers make attention masks of their own")
    if hasattr(module, _POSITIONS):
        query = _tune_temperature(module, query, kwargs[_POSITIONS])
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, kwargs.get("softcap"), sinks=kwargs.get("s_aux"))
    attend = partial(kwargs[NAME].attend, module.layer_idx)
    if rotating := getattr(module, _ROTATING_LAST, 0):
        output = attend(*_as_usual_heads(query[0], key[0], value[0], rotating), scoring)[..., : value.shape[-1]]
        return output.unsqueeze(0), None
    return attend(query[0], key[0], value[0], scoring).unsqueeze(0), None


def _as_usual_heads(queries: Tensor, keys: Tensor, values: Tensor, rotating: int) -> list[Tensor]:
    """Latent attention rotates the last `rotating` features of a head, and its values have a width of their own.

    Moving those features to the front, and filling all three up with zeros to one width, changes no product.
    """
    states = [queries.roll(rotating, -1), keys.roll(rotating, -1), values]
    width = max(own.shape[-1] for own in states)
    return [nn.functional.pad(own, (0, width - own.shape[-1])) if own.shape[-1] < width else own for own in states]


def _tune_temperature(module: Any, queries: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 sharpens its unrotated layers as the text grows. By itself it would count from the start of the pass."""
    steps = (positions.to(queries.device) + 1).div(module.floor_scale, rounding_mode="floor")
    return (queries * (steps.log1p() * module.attn_scale + 1)[:, None]).to(queries.dtype)


def _is_mpt(decoder: PreTrainedModel) -> bool:
    return decoder.config.model_type == "mpt"


class _MptAttention(Replacement):
    """MPT computes its attention inline, without transformers' attention interface."""

    def __call__(self, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        module = self.module
        packed = module.Wqkv(hidden_states)[0]
        if module.clip_qkv:
            packed = packed.clamp(-module.clip_qkv, module.clip_qkv)
        states = packed.unflatten(-1, (3, module.n_heads, -1)).permute(1, 2, 0, 3)
        output = kwargs[CACHE_ARGUMENT].attend(module.layer_idx, *states, Scoring(module.softmax_scale))
        return module.out_proj(output.flatten(1)[None]), None
