"""Keeping transformers' Hub kernels away from a patched model.

From 5.27 on, `from_pretrained` turns them on by default, and each `train()` or `eval()` applies them again. That
overwrites the `forward` of a hybrid's recurrent layers, and so removes the patch there. On a card they would also be
handed rotation tables of one position, and keep the decoder from being recorded as a CUDA graph.
"""

from functools import partial
from typing import Any

from transformers import PreTrainedModel

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.models.overrides import Overrides, Replacement


def switch_off_hub_kernels(model: PreTrainedModel, overrides: Overrides) -> None:
    """Call it first, since switching them off overwrites each `forward` too."""
    if getattr(model, "use_kernels", False):
        model.use_kernels = False
        overrides.on_undo(partial(setattr, model, "use_kernels", True))
    overrides.install(_RefuseKernels(model))


class _RefuseKernels(Replacement):
    method = "set_use_kernels"

    def __call__(self, use_kernels: bool, *args: Any, **kwargs: Any) -> None:
        if use_kernels:
            raise UnsupportedModelError(
                "Hub kernels would replace parts of the patch. Leave use_kernels off, or call unpatch_model first."
            )
