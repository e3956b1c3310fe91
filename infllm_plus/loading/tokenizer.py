"""Load a checkpoint's tokenizer."""

import warnings

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError, MissingDependencyError
from infllm_plus.loading.checkpoint import Checkpoint
from infllm_plus.loading.files import find_file, locate, read_json
from infllm_plus.loading.legacy.layouts import layout_of
from infllm_plus.loading.legacy.tokenizer import build_tokenizer, has_legacy_tokenizer

_REMEDY = "Set `tokenizer_path` to a folder or model id that holds this model's tokenizer."


def load_tokenizer(checkpoint: Checkpoint, config: Config) -> PreTrainedTokenizerBase:
    path = locate(config.tokenizer_path, "tokenizer_path") if config.tokenizer_path else checkpoint.path
    revision = checkpoint.revision if path == checkpoint.path else None  # Another repository has other revisions.
    tokenizer = _load_legacy(path, revision)
    if tokenizer is None:
        tokenizer = _load_stock(path, revision, config.trust_remote_code)
    embeddings = checkpoint.hf_config.get_text_config().vocab_size
    if tokenizer.vocab_size > embeddings:
        warnings.warn(
            f"The tokenizer of {path} has {tokenizer.vocab_size} tokens and the model only {embeddings}. {_REMEDY}",
            stacklevel=4,
        )
    return tokenizer


def _load_legacy(path: str, revision: str | None) -> PreTrainedTokenizerBase | None:
    settings = read_json(path, "tokenizer_config.json", revision)
    name = settings.get("tokenizer_class") or read_json(path, "config.json", revision).get("model_type", "")
    vocabulary = find_file(path, "tokenizer.model", revision) if has_legacy_tokenizer(name) else None
    if vocabulary is None:
        return None
    if template := find_file(path, "chat_template.jinja", revision):
        settings["chat_template"] = template.read_text(encoding="utf-8-sig")
    generation = read_json(path, "generation_config.json", revision)
    try:
        tokenizer = build_tokenizer(name, vocabulary.read_bytes(), settings, generation)
    except ValueError as error:
        raise ConfigError(f"Cannot build a tokenizer from {vocabulary}: {error}. {_REMEDY}") from error
    tokenizer.name_or_path = path
    return tokenizer


def _load_stock(path: str, revision: str | None, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    # Given no files, transformers builds a tokenizer with an empty vocabulary.
    files = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")
    if not trust_remote_code and not any(find_file(path, name, revision) for name in files):
        raise ConfigError(f"{path} has no tokenizer files. {_REMEDY}")
    # A blank config keeps AutoTokenizer from reading a remote-code family's own, which fails or runs that code.
    blank = PreTrainedConfig() if layout_of(read_json(path, "config.json", revision)) else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            path, config=blank, revision=revision, trust_remote_code=trust_remote_code
        )
    except ImportError as error:
        raise MissingDependencyError(f"The tokenizer of {path} needs another package: {error}") from error
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise ConfigError(f"Cannot load the tokenizer of {path}. {_REMEDY} Cause: {error}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ConfigError(f"The tokenizer of {path} has no vocabulary. {_REMEDY}")
    return tokenizer
