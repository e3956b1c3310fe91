"""Where a decoder computes, which accelerate may have chosen for each layer."""

import torch
from torch import nn
from transformers import PreTrainedModel

from infllm_plus.models.attention_hook import layer_modules


def input_device(decoder: PreTrainedModel) -> torch.device:
    device = decoder.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device  # Offloaded weights stay there.


def placement_of(decoder: PreTrainedModel) -> str:
    """Where, and in which dtype, the decoder's states are made just now."""
    device = input_device(decoder)
    if torch.is_autocast_enabled(device.type):
        return f"{device} under autocast to {torch.get_autocast_dtype(device.type)}"
    return f"{device} in {decoder.get_input_embeddings().weight.dtype}"


def layer_devices(decoder: PreTrainedModel) -> list[torch.device]:
    return [_device_of(module) for module in layer_modules(decoder)]


def _device_of(module: nn.Module) -> torch.device:
    for part in module.modules():
        if (device := getattr(getattr(part, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return next(module.parameters()).device
