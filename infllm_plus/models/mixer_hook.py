"""Where a hybrid's recurrent layers hand over their input, so that each sequence runs them with its own state.

The attender reaches them in place of their attention mask, which is the one argument that every family hands on.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.methods.recurrent import State
from infllm_plus.models import families
from infllm_plus.models.hybrids import MLP_LAYERS, RECURRENT_LAYERS
from infllm_plus.models.overrides import Overrides, Replacement

_CACHE_ARGUMENTS = {"cache", "cache_params", "past_key_values"}  # The name differs by family and by release.


def mixer_modules(decoder: PreTrainedModel) -> dict[int, nn.Module]:
    """For each layer that does not attend, the module that stands where attention would."""
    recurrence, kinds = families.family_of(decoder.config).recurrence, families.layer_kinds(decoder.config)
    numbers = [number for number, kind in enumerate(kinds) if kind in RECURRENT_LAYERS + MLP_LAYERS]
    return {number: getattr(decoder.layers[number], recurrence.attribute) for number in numbers} if recurrence else {}


def redirect_mixers(decoder: PreTrainedModel, overrides: Overrides) -> None:
    kinds = families.layer_kinds(decoder.config)
    for number, module in mixer_modules(decoder).items():
        overrides.install(_Mixer(module) if kinds[number] in RECURRENT_LAYERS else _MlpLayer(decoder.layers[number]))


class _Mixer(Replacement):
    def __call__(self, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        return _attender(self.module, attention_mask).mix(self.module.layer_idx, hidden_states[0], self._run)[None]

    def _run(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        layer = _cache_layer(state)
        cache = Cache(layers=[layer] * (self.module.layer_idx + 1))
        output = self.stock(inputs[None], **{self._cache_argument: cache})[0]
        after = {"convolution": layer.conv_states[0], "recurrent": layer.recurrent_states[0]}
        return output, {name: tensor for name, tensor in after.items() if tensor is not None}

    @cached_property
    def _cache_argument(self) -> str:
        return next(name for name in self._names if name in _CACHE_ARGUMENTS)


def _cache_layer(state: State) -> Any:
    """The model writes into its cache, so it gets a copy of `state`."""
    with torch.device("cpu"):  # For its count of tokens, which would otherwise make the host wait for a card.
        layer: Any = LinearAttentionLayer()
    if state:
        layer.conv_states[0], layer.conv_kernel_size[0] = state["convolution"].clone(), state["convolution"].shape[-1]
        layer.has_previous_state[0] = layer.is_conv_states_initialized[0] = True
    if "recurrent" in state:
        layer.recurrent_states[0], layer.is_recurrent_states_initialized[0] = state["recurrent"].clone(), True
    return layer


class _MlpLayer(Replacement):
    """It runs on the whole pass as it is. It only reports its input, so that a NaN is traced to the right layer."""

    def __call__(self, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        _attender(self.module, attention_mask).mix(self.module.layer_idx, hidden_states[0], lambda *given: given)
        return self.stock(hidden_states, **kwargs)


def _attender(module: nn.Module, mask: Any) -> Any:
    if not hasattr(mask, "mix"):
        raise UnsupportedModelError(
            f"A patched {type(module).__name__} was called without its cache. Call the whole model, not a layer."
        )
    return mask
