"""For each remote-code family: the native model that computes the same function, and how its weights are laid out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedConfig

from infllm_plus.loading.legacy import configs
from infllm_plus.loading.legacy.alibi import SAVED_ALIBI_TYPE

BAICHUAN2_VOCABULARY = 125696


@dataclass(frozen=True)
class Layout:
    native_config: Callable[[dict[str, Any]], PreTrainedConfig]
    # Parts of a weight's name, and what the native class calls them. They apply in order.
    renames: Mapping[str, str] = field(default_factory=dict)
    # The module that holds the query, key and value projections as one, under its name after renaming.
    packed_qkv: str | None = None
    # Its rows run (queries, key, value) for each KV head, rather than all queries, all keys, all values.
    packed_by_kv_head: bool = False
    # The rows of the output layer are scaled to length one before use.
    unit_head: bool = False

    @property
    def converts_weights(self) -> bool:
        return self.packed_qkv is not None


_INTERNLM2 = Layout(
    configs.internlm2,
    renames={
        "tok_embeddings": "embed_tokens",
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "attention.wo": "attention.o_proj",
        ".attention.": ".self_attn.",
        "feed_forward.w1": "mlp.gate_proj",
        "feed_forward.w2": "mlp.down_proj",
        "feed_forward.w3": "mlp.up_proj",
        "output.weight": "lm_head.weight",
    },
    packed_qkv="wqkv",
    packed_by_kv_head=True,
)
_CHATGLM4 = Layout(
    configs.chatglm4,
    renames={
        "transformer.embedding.word_embeddings": "model.embed_tokens",
        "transformer.encoder.final_layernorm": "model.norm",
        "transformer.encoder": "model",
        "transformer.output_layer": "lm_head",
        "self_attention.dense": "self_attention.o_proj",
        "self_attention": "self_attn",
        "dense_h_to_4h": "gate_up_proj",
        "dense_4h_to_h": "down_proj",
    },
    packed_qkv="query_key_value",
)
_LAYOUTS = {
    "internlm2": _INTERNLM2,
    "chatglm": _CHATGLM4,
    "minicpm": Layout(configs.minicpm),
    "mpt": Layout(configs.mpt),
    SAVED_ALIBI_TYPE: Layout(configs.saved_alibi_llama),
}


def layout_of(settings: dict[str, Any]) -> Layout | None:
    """The layout of the checkpoint whose config.json holds `settings`, or None if transformers reads it as it is."""
    model_type = settings.get("model_type", "")
    if model_type == "baichuan":
        # Both generations share a model type. A fine-tune may resize the vocabulary, but then saves z_loss_weight.
        second = settings.get("vocab_size") == BAICHUAN2_VOCABULARY or "z_loss_weight" in settings
        return Layout(configs.baichuan, packed_qkv="W_pack", unit_head=second)
    if not model_type and settings.get("architectures") == ["MiniCPMForCausalLM"]:
        model_type = "minicpm"
    return _LAYOUTS.get(model_type)
