"""What a saved document must share with the model, tokenizer and settings that load it."""

import os
from typing import Any

import xxhash

from infllm_plus.document.adapters import adapters_of, check_adapters
from infllm_plus.document.storage import json_digest
from infllm_plus.engine.patch import Patch
from infllm_plus.errors import CacheError, UnsupportedModelError
from infllm_plus.loading.int8 import METHOD as INT8_METHOD
from infllm_plus.models.fingerprint import weight_samples
from infllm_plus.models.parallel import count_ranks
from infllm_plus.text.tokens import encode_text, surrounding_ids

# Named one by one, since a whole config changes with each release of transformers.
_ARCHITECTURE_KEYS = (
    "model_type",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "rope_parameters",
    "sliding_window",
    "layer_types",
    "rms_norm_eps",
    "hidden_act",
)
# These may differ on loading. They are kept so that a document opened without a config answers as it did.
_REMEMBERED_SETTINGS = (
    "revision",
    "quantization",
    "allow_unlisted",
    "retrieval_heads",
    "retrieval_layers",
    "read_layers",
    "best_last",
    "renew_every",
    "renew_queries",
    "renew_early",
)
# A save may come from anyone, and must not choose code to run. `model` is a section, which could hold the others.
_UNSAVED = ("block_scorer", "trust_remote_code", "model")
_TOKENIZER_PROBE = " Naïve DON'T  12345,\n\tｆｉ 三国 x_y()"


def stored_settings(patch: Patch) -> dict[str, Any]:
    """The settings that change what is stored. Those of the index, the selection and the device cache do not."""
    names = ("type", "base", "distance_scale", "conv_type", *patch.setup.method.stored_settings)
    return {name: getattr(patch.sizes, name, getattr(patch.config, name)) for name in names}


def describe(model: Any, tokenizer: Any, patch: Patch) -> dict[str, Any]:
    if count_ranks(model) > 1:
        raise UnsupportedModelError(
            "A document cannot be saved or loaded under tensor parallelism, where each rank holds only its own heads. "
            "Spread the model with `device_map: auto` instead."
        )
    remembered = {name: getattr(patch.config, name) for name in _REMEMBERED_SETTINGS}
    if getattr(model, "quantization_method", None) == INT8_METHOD:  # Even if it was patched again without the setting.
        remembered["quantization"] = "8bit"
    if patch.setup.method.rereads:  # Its saved index serves only these heads.
        remembered["retrieval_heads"] = patch.setup.retriever.head_names
    return {
        "remembered": remembered,
        "adapters": adapters_of(model),
        "retrieval_heads": patch.setup.retriever.head_names,
        "settings": stored_settings(patch) | {"dtype": str(model.dtype).removeprefix("torch.")},
        "model": {"name": _name(model), "config": _config_digest(model), "weights": _weights_digest(model)},
        "tokenizer": {"name": _name(tokenizer), "digest": _tokenizer_digest(tokenizer)},
    }


def config_of(saved: dict[str, Any]) -> dict[str, Any]:
    """Settings under which a saved document loads again."""
    paths = {"path": saved["model"]["name"], "tokenizer_path": saved["tokenizer"]["name"]}
    remembered = {name: saved["remembered"].get(name) for name in _REMEMBERED_SETTINGS}
    settings = {key: value for key, value in saved["settings"].items() if key.removeprefix("model.") not in _UNSAVED}
    return {key: value for key, value in (remembered | settings | paths).items() if value not in (None, "")}


def check_same(saved: dict[str, Any], current: dict[str, Any], folder: str) -> None:
    """Names are for messages only: a moved checkpoint is the same model, and one retrained in place is not."""
    if saved["adapters"] is not None:
        check_adapters(saved["adapters"], current["adapters"], folder)
    then, now = saved["settings"], current["settings"]
    # Another dtype rounds the weights, so they tell nothing until that is put right.
    parts = ["config", "weights"] if then["dtype"] == now["dtype"] else ["config"]
    differing = [part for part in parts if saved["model"][part] != current["model"][part]]
    bits_then, bits_now = (own["remembered"].get("quantization") for own in (saved, current))
    if differing == ["weights"] and bits_then != bits_now:
        raise CacheError(
            f"{folder} was read with quantization={bits_then!r}, and this model has {bits_now!r}. A document keeps "
            f"its precision: pass quantization={bits_then!r} to load_model, or read the document again."
        )
    if differing:
        raise CacheError(
            f"{folder} was read by another model, {saved['model']['name'] or 'which had no name'}: this one differs "
            f"in its {' and '.join(differing)}. Load that model, or read the document again."
        )
    if saved["tokenizer"]["digest"] != current["tokenizer"]["digest"]:
        raise CacheError(
            f"{folder} was read with another tokenizer or chat template, that of "
            f"{saved['tokenizer']['name'] or 'an unnamed model'}. Load that tokenizer, or read the document again."
        )
    if changed := [f"{key}={value} (now {now.get(key)})" for key, value in then.items() if value != now.get(key)]:
        remedy = "Use those, or read the document again."
        if then["dtype"] != now["dtype"]:
            remedy += f" The default dtype depends on the processor: load the model with dtype={then['dtype']}."
        raise CacheError(f"{folder} was read with other settings: {', '.join(changed)}. {remedy}")


def _name(loaded: Any) -> str:
    """A Hub id, or a folder as it is found from anywhere."""
    name = str(loaded.name_or_path)
    return os.path.abspath(name) if os.path.isdir(name) else name


def _config_digest(model: Any) -> str:
    first_layer = model.config.get_text_config().per_layer_config[0]  # Gemma 4 has no one number of KV heads.
    return json_digest({key: getattr(first_layer, key, None) for key in _ARCHITECTURE_KEYS})


def _weights_digest(model: Any) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(weight_samples(model)))


def _tokenizer_digest(tokenizer: Any) -> str:
    before, after = surrounding_ids(tokenizer)
    probe = before + encode_text(tokenizer, _TOKENIZER_PROBE) + after
    return json_digest([tokenizer.get_vocab(), tokenizer.chat_template, probe])
