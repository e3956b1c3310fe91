"""From settings to a model and its tokenizer. All that can be refused is refused before any weight loads."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from infllm_plus.config import Config, load_config
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import UnsupportedModelError
from infllm_plus.hf.patch import patch_model
from infllm_plus.index.sentences import spelling_of
from infllm_plus.loading.checkpoint import Checkpoint, open_checkpoint, read_hf_config
from infllm_plus.loading.legacy.alibi import NEEDS_PATCH, AlibiLlamaConfig
from infllm_plus.loading.planning import check_before_loading, plan_memory
from infllm_plus.loading.tokenizer import load_tokenizer
from infllm_plus.loading.weights import load_weights
from infllm_plus.models.families import check_supported

__all__ = ["load_model", "load_unpatched", "plan_memory", "read_hf_config"]


def load_model(cfg: Any = None, **overrides: Any) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Plan, load and patch the checkpoint at `path`. The arguments are those of `load_config`."""
    config = load_config(cfg, **overrides)
    checkpoint = open_checkpoint(config)
    check_supported(checkpoint.hf_config, config)
    if not checkpoint.runs_remote_code:
        check_before_loading(checkpoint.hf_config, config)
    model, tokenizer = _load(checkpoint, config)
    patch = require_patch(patch_model(model, config))
    patch.setup = replace(patch.setup, spelling=spelling_of(tokenizer))
    return model, tokenizer


def load_unpatched(cfg: Any = None, **overrides: Any) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load as `load_model` does, but leave the model's own attention in place: the baseline of a benchmark."""
    config = load_config(cfg, **overrides)
    checkpoint = open_checkpoint(config)
    if isinstance(checkpoint.hf_config, AlibiLlamaConfig):
        raise UnsupportedModelError(NEEDS_PATCH)
    return _load(checkpoint, config)


def _load(checkpoint: Checkpoint, config: Config) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    tokenizer = load_tokenizer(checkpoint, config)  # First, since it fails in a second and the weights take minutes.
    return load_weights(checkpoint, config), tokenizer
