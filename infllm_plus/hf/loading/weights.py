"""Load a checkpoint's weights."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from infllm_plus.config import Config
from infllm_plus.errors import UnsupportedModelError


def load_weights(hf_config: PreTrainedConfig, config: Config) -> PreTrainedModel:
    cuda = torch.cuda.is_available()
    if cuda:
        native = "bfloat16" if torch.cuda.get_device_capability()[0] >= 8 else "float16"
    else:
        native = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    model, report = AutoModelForCausalLM.from_pretrained(
        config.path,
        config=hf_config,
        dtype=getattr(torch, config.dtype or native),
        device_map=config.device_map or ("auto" if cuda else None),
        trust_remote_code=config.trust_remote_code,
        weights_only=True,
        output_loading_info=True,
    )
    if wrong := [*report["missing_keys"], *report["unexpected_keys"]]:
        raise UnsupportedModelError(f"{config.path} has missing or unexpected weights: {wrong[:4]}")
    return model
