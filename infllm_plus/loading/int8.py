"""`quantization: 8bit` on a CPU, as a quantizer of transformers. Each weight is rounded as soon as it is read."""

import warnings
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.int8.choice import choose_kernel
from infllm_plus.int8.layers import replace_linears, unquantized_share
from infllm_plus.int8.linear import Int8Linear, check_shape
from infllm_plus.int8.packing import Packer
from infllm_plus.int8.samples import CODE_SAMPLES, code_samples
from infllm_plus.models.quick_norms import use_quick_norms

METHOD = "infllm_plus_int8"


class Int8Config(QuantizationConfigMixin):
    def __init__(self) -> None:
        self.quant_method = METHOD
        if METHOD not in AUTO_QUANTIZER_MAPPING:  # Not on import, which must change nothing in transformers.
            register_quantizer(METHOD)(_Quantizer)


class _Quantizer(HfQuantizer):
    is_trainable = False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        kernel = choose_kernel().kernel
        assert kernel is not None
        _keep_freed_memory()
        self._shapes = {name: weight.shape for name, weight in model.named_parameters()}
        self._packer = Packer()
        replace_linears(model, kernel, self._packer)
        share, names = unquantized_share(model)
        if names:
            warnings.warn(
                f"No 8-bit kernel suits these layers, which stay in floating point: {', '.join(names)}. They hold "
                f"{share:.0%} of the weights that the model multiplies by.",
                stacklevel=1,
            )

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._packer.finish()
        for name, weight in model.named_parameters():
            if name in self._shapes and type(weight) is nn.Parameter:  # Not the samples that stand for a matrix.
                check_shape(name, weight.shape, self._shapes[name])
        self._sample_like_bitsandbytes(model)
        use_quick_norms(model)
        return model

    def _sample_like_bitsandbytes(self, model: Any) -> None:
        """It rounds the layers that suit no kernel of ours too, but not the head."""
        kept = self.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
        for name, module in model.named_modules():
            if isinstance(module, Int8Linear) and not should_convert_module(name, kept):
                setattr(module, CODE_SAMPLES, None)
            elif type(module) is nn.Linear and should_convert_module(name, kept):
                setattr(module, CODE_SAMPLES, code_samples(module.weight.detach()))

    def is_serializable(self) -> bool:
        raise UnsupportedModelError(
            "save_pretrained cannot write the weights of `quantization: 8bit` on a CPU. Keep the original checkpoint: "
            "load_model quantises it as it loads."
        )


def _keep_freed_memory() -> None:
    """glibc keeps free memory of up to twice the largest block that was freed so far, if that was under 32 MiB.

    Otherwise each layer gives its temporary tensors back to the system, and the page faults cost a tenth of a prompt's
    time. See M_MMAP_THRESHOLD in mallopt(3). The block's pages are never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
