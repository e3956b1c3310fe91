"""From settings to a model and its tokenizer. All that can be refused is refused before any weight loads."""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from infllm_plus.config import Config, load_config
from infllm_plus.hf.families import check_supported
from infllm_plus.hf.loading.checkpoint import read_hf_config
from infllm_plus.hf.loading.tokenizer import load_tokenizer
from infllm_plus.hf.loading.weights import load_weights
from infllm_plus.hf.patch import patch_model

__all__ = ["load_model", "load_unpatched", "read_hf_config"]


def load_model(cfg: Any = None, **overrides: Any) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load the checkpoint at `path` and patch it. The arguments are those of `load_config`."""
    config = load_config(cfg, **overrides)
    hf_config = read_hf_config(config)
    check_supported(hf_config, config)
    model, tokenizer = _load(hf_config, config)
    return patch_model(model, config), tokenizer


def load_unpatched(cfg: Any = None, **overrides: Any) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load as `load_model` does, but leave the model's own attention in place: the baseline of a benchmark."""
    config = load_config(cfg, **overrides)
    return _load(read_hf_config(config), config)


def _load(hf_config: PreTrainedConfig, config: Config) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    tokenizer = load_tokenizer(config)  # First, since it fails in a second and the weights take minutes.
    return load_weights(hf_config, config), tokenizer
