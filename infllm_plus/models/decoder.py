"""Finding the model inside its wrappers, and the decoder inside the model."""

from torch import nn
from transformers import PreTrainedModel

from infllm_plus.errors import UnsupportedModelError


def unwrap(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside wrappers such as PEFT's or torch.compile's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    for module in modules:
        if isinstance(module, PreTrainedModel):
            return module
    raise UnsupportedModelError(
        f"Expected a transformers model, but got {type(model).__name__}. Pass what from_pretrained() returns "
        "(for a pipeline, its .model), or load one by name with load_model(path=...)."
    )


def decoder_of(model: nn.Module) -> PreTrainedModel:
    """The stack of text layers, without the language-model head."""
    base = unwrap(model).base_model
    text = getattr(base, "language_model", base)
    return getattr(text, "model", text) if hasattr(text, "lm_head") else text  # Llama 4 misnames its base model.
