"""Patch every causal model type of the installed transformers at a tiny size. It is too slow for CI.

    python -m tests.every_model_type [MODEL_TYPE ...]

Each must equal its unpatched output and run past the span, or be refused with one of our own errors and left as it was.
"""

import io
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from contextlib import redirect_stderr, suppress

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from infllm_plus import (
    InputError,
    MissingDependencyError,
    UnsupportedModelError,
    patch_model,
    plan_memory,
    unpatch_model,
)
from infllm_plus.models.families import is_listed
from tests.support.runs import assert_close, in_calls
from tests.support.tiny import FAMILY_SETTINGS, TINY, WRAPPER_SETTINGS, random_ids, tiny_model

_MOST_WEIGHTS = 60_000_000
_LAYERS = 4
_SIZES = {
    "vocab_size vocab_size_per_layer_input": 96,
    "hidden_size d_model n_embd embedding_size": 64,
    "intermediate_size ffn_dim ffn_hidden_size dense_intermediate_size intermediate_size_mlp": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "num_hidden_layers num_layers n_layer n_layers depth": _LAYERS,
    "num_attention_heads num_heads n_head n_heads num_key_value_heads": 4,
    "head_dim kv_channels v_head_dim kv_lora_rank q_lora_rank": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "max_position_embeddings": 128,
    "sliding_window": 100,
    "initializer_range": 0.1,
    "pad_token_id bos_token_id": 1,
}
_SMALL = {name: size for names, size in _SIZES.items() for name in names.split()}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 96},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "jamba": {"attn_layer_offset": 1},
    "jetmoe": {"num_attention_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
}


def shrunk(config, kinds):
    """The settings that make `config` tiny, of those whose default is one of `kinds`. The class derives the rest."""
    settings = {name: size for name, size in _SMALL.items() if isinstance(vars(config).get(name, ""), kinds)}
    if vars(config).get("kv_lora_rank"):
        settings.pop("head_dim", None)
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = {"model_type": value.model_type, **shrunk(value, kinds)}
    return settings | _SPECIAL.get(config.model_type, {})


def tiny(name, kinds):
    if name in FAMILY_SETTINGS or name in WRAPPER_SETTINGS:
        return (model := tiny_model(name)), model.config
    config = AutoConfig.for_model(name, **shrunk(AutoConfig.for_model(name), kinds))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False), config


def build(name):
    """A tiny model, its checkpoint's config and its logits, or None. Some classes need sizes that they leave unset."""
    for kinds in (int | float, int | float | None):
        with suppress(Exception):
            model, config = tiny(name, kinds)
            return model, config, model(random_ids(60), use_cache=False).logits
    return None


def run(name, built, kind):
    settings = {**TINY, "type": kind, "allow_unlisted": True}
    if built is None:
        plan_memory(AutoConfig.for_model(name, **_SPECIAL.get(name, {})), settings, tokens=200, device_memory="1TiB")
        return
    model, config, expected = built
    before = [set(vars(part)) for part in unpatch_model(model).modules()]
    try:
        patch_model(model, settings)
    except UnsupportedModelError:
        assert [set(vars(part)) for part in model.modules()] == before, "the refusal left a trace"
        raise
    assert_close(in_calls(model, random_ids(60), [50, 1, 9]), expected)
    assert model.generate(random_ids(120), max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (1, 122)
    plan_memory(model, tokens=200)
    with suppress(*() if is_listed(config) else (UnsupportedModelError,)):
        plan_memory(config, settings, tokens=200, device_memory="1TiB")


def outcome(name):
    built, kinds, refusal = build(name), [], ""
    for kind in ("reread", "inf-llm-plus"):
        try:
            with redirect_stderr(io.StringIO()):  # Progress bars.
                run(name, built, kind)
            kinds.append(kind)
        except MissingDependencyError:
            return "not run: it needs another package"
        except (UnsupportedModelError, InputError) as error:
            refusal = refusal or str(error).split(". ")[0]
    if not kinds:
        return f"refused: {refusal.partition('cannot be patched: ')[2] or refusal}"
    if built is None:
        return "not run: it is planned, but has no tiny form here"
    return f"works: {'listed' if is_listed(built[0].config) else 'with allow_unlisted'}, under {' and '.join(kinds)}"


def main(names):
    outcomes = defaultdict(list)
    for name in names:
        try:
            result = outcome(name)
        except Exception:
            traceback.print_exc(limit=-3)
            result = "FAILED"
        print(f"{name:28} {result}", flush=True)
        outcomes[result].append(name)
    print(f"\n{len(names)} model types of transformers {transformers.__version__}")
    for result, own in sorted(outcomes.items()):
        print(f"{len(own):4} {result}: {', '.join(own)}")
    return "FAILED" in outcomes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    with tempfile.TemporaryDirectory() as os.environ["HF_ASSETS_CACHE"]:  # For the retrieval heads that are found.
        sys.exit(main(sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
