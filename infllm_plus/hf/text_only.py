"""A vision-language model, read as its text decoder."""

from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from infllm_plus.errors import InputError
from infllm_plus.models.attention_hook import NAME
from infllm_plus.models.decoder import decoder_of
from infllm_plus.models.overrides import Overrides, Replacement

_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values", "per_layer_inputs")
_FOR_EACH_TOKEN = ("inputs_embeds", "token_type_ids", "mm_token_type_ids", "cache_position")


def refuse_media(kwargs: dict[str, Any]) -> None:
    given = [name for name in _MEDIA if kwargs.get(name) is not None]
    given += ["mm_encoder_outputs"] * any((kwargs.get("mm_encoder_outputs") or {}).values())
    if given:
        raise InputError(
            f"A patched model reads text only, and was given {given[0]}. "
            "Leave images, video and audio out, or call unpatch_model(model)."
        )


def bypass_media(model: PreTrainedModel, overrides: Overrides) -> None:
    overrides.install(_IdsToDecoder(model.base_model, decoder_of(model)))
    if model.can_generate():
        overrides.install(_TextPositions(model))


class _IdsToDecoder(Replacement):
    """The stock wrapper embeds the whole prompt to put images into it, which takes device memory for every token.

    So the decoder gets the ids, and the wrapper runs on one token around its result, only to return its own class.
    """

    def __init__(self, module: nn.Module, decoder: nn.Module) -> None:
        super().__init__(module)
        self._decoder = decoder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_media(kwargs := self.by_name(args, kwargs))
        decoded = self._decoder(**{**kwargs, "return_dict": True})
        states = decoded.last_hidden_state
        zeros = torch.zeros(len(states), 1, dtype=torch.long, device=states.device)
        one_token = {"input_ids": zeros, "position_ids": zeros, "attention_mask": {NAME: decoded}}
        return self.stock(**{name: own for name, own in kwargs.items() if name not in _FOR_EACH_TOKEN} | one_token)


class _TextPositions(Replacement):
    """Qwen's wrappers shift positions by an offset that they remember from an earlier call, with any batch size."""

    method = "_prepare_position_ids_for_generation"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return GenerationMixin._prepare_position_ids_for_generation(self.module, *args, **kwargs)
