"""A checkpoint of Llama's architecture as a Q8_0 file for llama.cpp. It has no tokenizer, since prompts come as ids."""

from pathlib import Path

import gguf
from torch import Tensor

from infllm_plus.config import load_config
from infllm_plus.errors import UnsupportedModelError
from infllm_plus.loading import read_hf_config
from infllm_plus.loading.files import read_weights


def write_gguf(model: str, file: Path) -> None:
    config = read_hf_config(load_config(path=model))
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default" or config.attention_bias:
        raise UnsupportedModelError(
            f"Only a plain Llama architecture is converted for llama.cpp, and {model} has another. Leave it out of "
            "--contenders."
        )
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names, q8_0 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, weight in read_weights(model, None).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleaved(weight, config.head_dim)
        theirs, values = names.get_name(name, try_suffixes=(".weight", ".bias")), weight.float().numpy()
        assert theirs is not None, name
        if values.ndim == 2:
            writer.add_tensor(theirs, gguf.quantize(values, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(theirs, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """transformers rotates a head's feature i with feature i + head_dim / 2. llama.cpp rotates 2i with 2i + 1."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
