"""The values of a weight that identify a model, in saved documents and remembered calibrations."""

import torch
from torch import Tensor

_SAMPLES_PER_WEIGHT = 1024
CODE_SAMPLES = "code_samples"  # The attribute of a linear layer that holds them.


def evenly_spaced(weight: Tensor) -> Tensor:
    return weight.reshape(-1)[:: _stride(weight)]


def code_samples(weight: Tensor) -> Tensor:
    """`evenly_spaced` of the codes that bitsandbytes would make of `weight`: round(127 w / the peak of w's row).

    With these, a model in 8 bits has one identity on a CPU and on a card, where bitsandbytes holds its weights. They
    also match the documents of formats 1 and 2, which bitsandbytes read on a CPU too.
    """
    rows = torch.arange(0, weight.numel(), _stride(weight), device=weight.device) // weight.shape[1]
    peaks = torch.maximum(weight.amax(1), -weight.amin(1)).half().float()[rows]
    return torch.round(evenly_spaced(weight).half() * (127.0 / peaks)).to(torch.int8)


def _stride(weight: Tensor) -> int:
    return weight.numel() // _SAMPLES_PER_WEIGHT | 1  # Odd, so as not to walk down one column.
