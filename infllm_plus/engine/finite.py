"""Tracing a NaN or an infinity to the layer that made it.

One such number in a token's hidden state spoils all of its keys and values in the next layer. So the first layer with
such a token is the one after the culprit, and nothing needs to be watched or run again.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from infllm_plus.errors import NotFiniteError
from infllm_plus.methods.layer import Layer
from infllm_plus.methods.recurrent import MixerLayer, RecurrentLayer

_SAMPLED_CHANNELS = 4
_PASSES_BETWEEN_CHECKS = 16


def sample(keys: Tensor, values: Tensor) -> Tensor:
    """[tokens, 8]: a few channels of the first KV head. A spoilt token has NaN in all of them."""
    return torch.cat([keys[0, :, :_SAMPLED_CHANNELS], values[0, :, :_SAMPLED_CHANNELS]], -1)


def check_states(states: Tensor, samples: Iterable[Tensor], edges: Sequence[int]) -> None:
    """`states` are the decoder's output, and `samples` come from each layer in turn. This waits for the device."""
    if not states.isfinite().all():
        _blame([bool(_is_spoilt(numbers)) for numbers in samples], states.dtype, edges)


class NanWatch:
    """One sequence's NaN flags. They stay on the device for several passes, so that the host seldom waits."""

    def __init__(self) -> None:
        self._passes: tuple[tuple[Tensor, torch.dtype], ...] = ()
        self._decoded: Tensor | None = None

    def add(self, states: Tensor, samples: list[Tensor] | None, is_urgent: bool) -> None:
        """Note a pass's last `states`, and each layer's `samples`. With `is_urgent`, check them at once.

        A pass of decoded tokens has no samples, and is checked only by `check_decoded`.
        """
        if samples is None:
            self._decoded = states
        elif states.is_cpu:
            check_states(states, samples, range(len(samples) + 1))
        else:
            spoilt = _is_spoilt(torch.stack([numbers.to(states.device) for numbers in samples]))
            self._passes += ((torch.cat([states.isfinite().all()[None], spoilt]), states.dtype),)
            if is_urgent or len(self._passes) == _PASSES_BETWEEN_CHECKS:
                self.check()

    def check(self) -> None:
        passes, self._passes = self._passes, ()
        if passes:
            flags, dtypes = zip(*passes, strict=True)
            # One copy for all. Passes differ in their number of flags, since a reader stops short of the last layer.
            for own in torch.cat([own.to(flags[0].device) for own in flags]).cpu().split([len(own) for own in flags]):
                is_finite, *spoilt = own.tolist()
                if not is_finite:
                    _blame(spoilt, dtypes[0], range(len(own)))

    def check_decoded(self, layers: Sequence[Layer], head: Callable[[Tensor], Tensor] | None = None) -> None:
        """Check the latest decoded token. An earlier NaN would have spread to it, and still lies in `layers`."""
        latest, self._decoded = self._decoded, None
        if latest is not None:
            keeping = {number: layer for number, layer in enumerate(layers) if type(layer) is not MixerLayer}
            check_states(latest, map(_window_sample, keeping.values()), (*keeping, len(layers)))
            if head is not None:
                check_logits(head(latest)[:, None])


def _is_spoilt(samples: Tensor) -> Tensor:
    """Whether a token of [..., tokens, numbers] has no finite number."""
    return (~samples.isfinite()).all(-1).any(-1)


def _blame(spoilt_layers: list[bool], dtype: torch.dtype, edges: Sequence[int]) -> NoReturn:
    """Raise the error. `spoilt_layers[i]` says whether the layer `edges[i]` was handed a NaN."""
    if not spoilt_layers:
        raise _error("one of its layers", dtype)
    if True not in spoilt_layers:
        raise _error(f"{_layers(edges[len(spoilt_layers) - 1], edges[len(spoilt_layers)])} or the norm after it", dtype)
    if first := spoilt_layers.index(True):
        raise _error(_layers(edges[first - 1], edges[first]), dtype)
    raise _error(f"the embeddings or {_layers(0, edges[0])}" if edges[0] else "the embeddings", dtype)


def _layers(start: int, stop: int) -> str:
    return f"layer {start}" if stop == start + 1 else f"layers {start} to {stop - 1}"


def check_logits(logits: Tensor) -> None:
    if logits.shape[1] and not logits[:, -1].amax() < torch.inf:
        raise _error("the head", logits.dtype)


def _window_sample(layer: Layer) -> Tensor:
    held = layer.export()
    if isinstance(layer, RecurrentLayer):
        return held["inputs"]
    return sample(*(held["window"] if "window" in held else (held["rotated_keys"], held["values"])))


def _error(place: str, dtype: torch.dtype) -> NotFiniteError:
    advice = "Check the weights there, and any adapter or quantisation of them."
    if dtype == torch.float16:
        advice = (
            "float16 ends at 65,504, which some models pass. Set dtype to bfloat16, or on a card without it to "
            "float32; if that fails too, check the weights there."
        )
    return NotFiniteError(f"The model computed NaN or infinity, first in {place}. {advice}")
