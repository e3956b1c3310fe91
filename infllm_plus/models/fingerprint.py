"""Samples of a model's weights: enough to tell a fine-tuned model from its base, at any model size."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from infllm_plus.int8.samples import CODE_SAMPLES, evenly_spaced


def weight_samples(model: nn.Module) -> Iterator[bytes]:
    """Each weight's name and shape, and evenly spaced values of it. Saved documents hold a digest of these bytes."""
    for name, weight in sorted(model.named_parameters()):
        owner_name, _, attribute = name.rpartition(".")
        owner, shape = model.get_submodule(owner_name), tuple(weight.shape)
        held = _offloaded_weight(owner, attribute) if weight.is_meta else getattr(weight, "_local_tensor", weight)
        if isinstance(owner, nn.Linear) and attribute == "weight" and CODE_SAMPLES in vars(owner):  # 8 bits on a CPU.
            shape, codes = (owner.out_features, owner.in_features), vars(owner)[CODE_SAMPLES]
            held = held if codes is None else codes
        yield f"{name}{shape}".encode()
        if not held.is_meta:
            yield evenly_spaced(held.data).to("cpu", torch.float32).numpy().astype("<f4").tobytes()


def _offloaded_weight(owner: nn.Module, attribute: str) -> Tensor:
    from accelerate.utils import align_module_device  # Only a model that it has placed gets here.

    with align_module_device(owner):
        return getattr(owner, attribute).data
