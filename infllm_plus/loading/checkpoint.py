"""Find out what a checkpoint is, from its config.json alone."""

import os
from dataclasses import dataclass
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError, InfLLMError, UnsupportedModelError
from infllm_plus.loading.files import locate, read_json
from infllm_plus.loading.legacy.layouts import Layout, layout_of


@dataclass(frozen=True)
class Checkpoint:
    path: str
    hf_config: PreTrainedConfig
    layout: Layout | None  # Set for a remote-code family that opens in a native class.
    runs_remote_code: bool
    revision: str | None = None


def read_hf_config(config: Config) -> PreTrainedConfig:
    """The config of the model that `load_model` would build. No weight is read."""
    return open_checkpoint(config).hf_config


def open_checkpoint(config: Config) -> Checkpoint:
    if not config.path:
        raise ConfigError("No model is named. Set `path` to a checkpoint folder or a Hugging Face model id.")
    path, revision = locate(config.path, "path"), config.revision
    if revision and os.path.isdir(path):
        raise ConfigError(f"`revision` is {revision}, but {path} is a folder. Leave it out, or name a Hub model.")
    settings = read_json(path, "config.json", revision)
    if not settings:
        cause = "has no config.json" if os.path.isdir(path) else "is not a folder, and the Hub gave no config.json"
        cause += f" at revision {revision}" if revision else ""
        raise ConfigError(
            f"{path} {cause}. Set `path` to a whole checkpoint in transformers' format (not an adapter or GGUF file); "
            "a model id needs a connection on first use."
        )
    layout = layout_of(settings)
    # A native class is used wherever there is one, since the patch cannot reach into remote code.
    remote = layout is None and settings.get("model_type") not in CONFIG_MAPPING
    if remote:
        _check_remote_code(path, settings, config)
    try:
        hf_config = (
            layout.native_config(settings)
            if layout
            else AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=remote)
        )
    except InfLLMError:
        raise
    except (KeyError, TypeError, ValueError, ZeroDivisionError, OSError, StrictDataclassError) as error:
        raise UnsupportedModelError(
            f"The config.json of {path} has a missing or wrong entry: {error}. Restore the model's own file."
        ) from error
    hf_config.name_or_path = path
    return Checkpoint(path, hf_config, layout, remote, revision)


def _check_remote_code(path: str, settings: dict[str, Any], config: Config) -> None:
    unknown = f"{path} has the model type {settings.get('model_type')!r}, which this transformers release lacks"
    if "AutoConfig" not in settings.get("auto_map", {}):
        raise UnsupportedModelError(f"{unknown}. Upgrade transformers, or choose a family from docs/models.md.")
    if not config.trust_remote_code:
        raise UnsupportedModelError(
            f"{unknown}, and brings its own code. Read that code, then set `trust_remote_code: true` to run it."
        )
