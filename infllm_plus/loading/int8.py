"""`quantization: 8bit` on a CPU, as a quantizer of transformers. Each weight is rounded as soon as it is read."""

from typing import Any

from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.int8.choice import choose_kernel
from infllm_plus.int8.layers import replace_linears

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
        replace_linears(model, kernel)

    def is_serializable(self) -> bool:
        raise UnsupportedModelError(
            "save_pretrained cannot write the weights of `quantization: 8bit` on a CPU. Keep the original checkpoint: "
            "load_model quantises it as it loads."
        )
