"""A Llama that takes its positions from ALiBi, as Baichuan-13B does. Only the patch can run it."""

from typing import Any

from transformers import LlamaConfig, PreTrainedModel

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.models.attention_hook import NAME

SAVED_ALIBI_TYPE = "llama_alibi"
NEEDS_PATCH = (
    "This checkpoint uses ALiBi, which the stock Llama class lacks, so its unpatched output would be wrong. "
    "Call patch_model on it; `type: origin` gives full attention."
)


class AlibiLlamaConfig(LlamaConfig):
    def to_diff_dict(self) -> dict[str, Any]:
        # Saved as a plain Llama, it would load in stock transformers and answer wrongly.
        return {**super().to_diff_dict(), "model_type": SAVED_ALIBI_TYPE}


def refuse_to_run_unpatched(model: PreTrainedModel) -> None:
    model.get_decoder().layers[0].self_attn.register_forward_pre_hook(_check_patched)


def _check_patched(attention: Any, _inputs: Any) -> None:
    if not attention.config._attn_implementation.startswith(NAME):
        raise UnsupportedModelError(NEEDS_PATCH)
