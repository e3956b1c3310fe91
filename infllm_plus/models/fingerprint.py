"""Samples of a model's weights: enough to tell a fine-tuned model from its base, at any model size."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from infllm_plus.int8.samples import evenly_spaced


def weight_samples(model: nn.Module) -> Iterator[bytes]:
    """Each weight's name and shape, and evenly spaced values of it. Saved documents hold a digest of these bytes."""
    for name, weight in sorted(model.named_parameters()):
        yield f"{name}{tuple(weight.shape)}".encode()
        held = _offloaded_weight(model, name) if weight.is_meta else getattr(weight, "_local_tensor", weight)
        if not held.is_meta:
            yield evenly_spaced(held.data).to("cpu", torch.float32).numpy().astype("<f4").tobytes()


def _offloaded_weight(model: nn.Module, name: str) -> Tensor:
    from accelerate.utils import align_module_device  # Only a model that it has placed gets here.

    owner_name, _, attribute = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    with align_module_device(owner):
        return getattr(owner, attribute).data
