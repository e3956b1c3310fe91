"""Which of torch's attention kernels the unpatched model runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from benchmark.speed.clock import timed

_OTHERS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_OWN_ATTENTION = "the model's own attention"


def attention_kernels(cudnn: bool | None) -> AbstractContextManager[Any]:
    """Allowing cuDNN is not enough: on most cards torch ranks it behind kernels that always apply."""
    if cudnn is None:
        return nullcontext()
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_OTHERS] if cudnn else _OTHERS, set_priority=True)


class AttentionProbe(TorchFunctionMode):
    """Notes the kernel that torch chooses for the last attention that it sees."""

    kernel = _OWN_ATTENTION

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is scaled_dot_product_attention:
            self.kernel = _kernel_for(args, kwargs or {})
        return function(*args, **kwargs or {})


def try_first_attention(forward: Callable[[], None]) -> tuple[bool, str]:
    """Whether cuDNN is the faster on the first attention in `forward`, and the faster kernel's name.

    `forward` is cut short there. cuDNN keeps a plan for each shape and stride, so these must be the model's own.
    """
    trial = _Trial()
    with suppress(_Tried), torch.no_grad(), trial:
        forward()
    return trial.best


class _Tried(Exception):
    pass


class _Trial(TorchFunctionMode):
    best = (True, _OWN_ATTENTION)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(function, *args, **kwargs or {})
        if function is not scaled_dot_product_attention:
            return call()
        seconds = {}
        for cudnn in (True, False):
            with attention_kernels(cudnn):
                timed(call)  # This one builds the plan, and waits for the work before it.
                seconds[cudnn, _kernel_for(args, kwargs or {})] = timed(call)[0]
        self.best = min(seconds, key=seconds.__getitem__)
        raise _Tried


def _kernel_for(args: Any, kwargs: dict[str, Any]) -> str:
    return SDPBackend(torch._fused_sdp_choice(*args, **kwargs)).name.lower().replace("_", " ")
