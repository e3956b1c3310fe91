"""Read a checkpoint's config.json."""

from transformers import AutoConfig, PreTrainedConfig

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError


def read_hf_config(config: Config) -> PreTrainedConfig:
    if not config.path:
        raise ConfigError("No model is named. Set `path` to a checkpoint folder or a Hugging Face model id.")
    try:
        return AutoConfig.from_pretrained(config.path, trust_remote_code=config.trust_remote_code)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the model at {config.path!r}: {error}") from error
