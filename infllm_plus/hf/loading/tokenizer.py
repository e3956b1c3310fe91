"""Load a checkpoint's tokenizer."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError


def load_tokenizer(config: Config) -> PreTrainedTokenizerBase:
    path = config.tokenizer_path or config.path
    try:
        return AutoTokenizer.from_pretrained(path, trust_remote_code=config.trust_remote_code)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load a tokenizer from {path!r}. Set `tokenizer_path`. Cause: {error}") from error
