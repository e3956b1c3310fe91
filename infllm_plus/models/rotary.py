"""Learning how each layer rotates, and switching the model's own rotation off so that keys arrive unrotated."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from infllm_plus.config import Config
from infllm_plus.errors import UnsupportedModelError
from infllm_plus.models import families
from infllm_plus.models.attention_hook import attention_modules
from infllm_plus.models.overrides import Overrides, Replacement
from infllm_plus.models.probe import PROBE_TOKENS, probe
from infllm_plus.models.skipped_rotation import skip_rotation
from infllm_plus.ops.rope import NO_ROTATION, Rope

_PROBE_TOLERANCE = 0.03  # Relative. It passes bfloat16's rounding; a wrong layout misses by far more.


class RopeSource:
    """A layer's `Rope` for a number of positions in use, read from a fresh float32 copy of the rotary module."""

    def __init__(self, rotary: Any, kind: str | None, interleaved: bool, config: Config) -> None:
        self._rotary_class = type(rotary)
        self._hf_config: Any = deepcopy(rotary.config)
        self._kind = kind
        self._interleaved = interleaved
        self._distance_scale = config.distance_scale
        self._latest: dict[int, Rope] = {}

        parameters = self._hf_config.rope_parameters[kind] if kind else self._hf_config.rope_parameters
        if config.base is not None:
            parameters["rope_theta"] = float(config.base)
        self._is_dynamic = "dynamic" in parameters["rope_type"]
        self.changes_after = _changes_after(self._hf_config, parameters)

    def __call__(self, reach: int) -> Rope:
        if self.changes_after is None or reach <= self.changes_after:
            reach = 1
        elif not self._is_dynamic:
            reach = self.changes_after + 1
        rope = self._latest.get(reach)
        if rope is None:
            rope = self._read(reach)
            self._latest = dict([*self._latest.items(), (reach, rope)][-2:])
        return rope

    def _read(self, reach: int) -> Rope:
        prefix = f"{self._kind}_" if self._kind else ""
        with torch.device("cpu"):
            rotary: Any = self._rotary_class(self._hf_config)
            # Qwen's vision-language models have a position in time, height and width, all alike for text.
            positions = torch.full((3, 1, 1) if hasattr(rotary, "mrope_section") else (1, 1), reach - 1, device="cpu")
            rotary(torch.zeros(1), positions, *([self._kind] if self._kind else []))
        frequencies = getattr(rotary, f"{prefix}inv_freq").float() * self._distance_scale
        return Rope(frequencies, float(getattr(rotary, f"{prefix}attention_scaling")), self._interleaved)


def rope_changes_after(hf_config: Any) -> int | None:
    """The number of positions past which some layer rotates differently."""
    parameters = getattr(hf_config, "rope_parameters", None) or {}
    kinds = (
        [parameters] if "rope_type" in parameters else [kind for kind in parameters.values() if isinstance(kind, dict)]
    )
    return min(filter(None, (_changes_after(hf_config, kind) for kind in kinds)), default=None)


def _changes_after(hf_config: Any, parameters: dict[str, Any]) -> int | None:
    if "dynamic" in parameters["rope_type"]:
        return hf_config.max_position_embeddings
    return parameters["original_max_position_embeddings"] if parameters["rope_type"] == "longrope" else None


def no_rotation(reach: int) -> Rope:
    return NO_ROTATION


def take_over_rotation(decoder: PreTrainedModel, config: Config, overrides: Overrides) -> list[RopeSource | None]:
    """Run a few tokens with and without the model's rotation, and find for each layer the `Rope` between them."""
    rotary = _rotary_of(decoder)
    layers = families.attending_layers(decoder.config)
    found: list[RopeSource | None] = [None] * decoder.config.num_hidden_layers
    if rotary is None and families.family_of(decoder.config).may_lack_positions:
        return found
    if rotary is None:
        raise _unknown_rotation(decoder, "it has no rotary module that all layers share")
    rotated = probe(decoder).states
    switch_off_rotation(decoder, overrides)
    unrotated = probe(decoder).states
    if not len(rotated) == len(unrotated) == len(layers):
        raise _unknown_rotation(decoder, "its layers do not use transformers' attention interface")

    kinds = [decoder.config.layer_types[layer] if isinstance(rotary.rope_type, dict) else None for layer in layers]
    rotating = {kind for kind in kinds if kind is None or decoder.config.rope_parameters.get(kind)}
    layouts = [(kind, interleaved) for kind in rotating for interleaved in (False, True)]
    stock = {layout: RopeSource(rotary, *layout, Config()) for layout in layouts}
    sources = {layout: RopeSource(rotary, *layout, config) for layout in layouts}
    for layer, kind in zip(layers, kinds, strict=True):
        candidates = [(stock[kind, way](1), sources[kind, way]) for way in (False, True) if kind in rotating]
        errors = [
            (_mismatch(rope, unrotated[layer], rotated[layer]), source)
            for rope, source in [*candidates, (NO_ROTATION, None)]
        ]
        error, source = min(errors, key=lambda pair: pair[0])
        if not error <= _PROBE_TOLERANCE:
            cause = "is of no known form" if error == error else "cannot be seen, as its states are not finite"
            raise _unknown_rotation(decoder, f"the rotation in layer {layer} {cause}")
        found[layer] = source
    return found


def switch_off_rotation(decoder: PreTrainedModel, overrides: Overrides) -> None:
    if (rotary := _rotary_of(decoder)) is not None:
        overrides.install(_IdentityRotary(rotary))
        for module in attention_modules(decoder):
            skip_rotation(module, overrides)


def _rotary_of(decoder: PreTrainedModel) -> Any:
    return getattr(decoder, "rotary_emb", getattr(decoder, "pos_emb", None))  # As LFM2-MoE names it in 5.17.


class _IdentityRotary(Replacement):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._widths: dict[str | None, int] = {}
        self._is_complex = False  # Llama 4's table is one complex tensor, where others have cosines and sines.

    def __call__(self, states: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        if layer_type not in self._widths:
            table = self.stock(states, position_ids[..., :1] * 0, *([layer_type] if layer_type else []))
            self._widths[layer_type], self._is_complex = table[0].shape[-1], table[0].is_complex()
        shape = (1, 1, self._widths[layer_type])
        if self._is_complex:
            return states.new_ones(shape, dtype=torch.complex64)
        return states.new_ones(shape), states.new_zeros(shape)


def _mismatch(rope: Rope, unrotated: Tensor, rotated: Tensor) -> float:
    ours = rope.rotate(unrotated, rope.table(0, PROBE_TOKENS, unrotated.device))
    return float((ours - rotated).norm() / rotated.norm().clamp_min(1e-30))


def _unknown_rotation(decoder: PreTrainedModel, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"'{decoder.config.model_type}' cannot be patched: {cause}. "
        "Use a family that docs/models.md lists, with weights that run unpatched in this dtype."
    )
