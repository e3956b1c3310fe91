"""The record that a patched model carries."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from infllm_plus.config import Config, Sizes
from infllm_plus.engine.graphs import Replays
from infllm_plus.errors import UnsupportedModelError
from infllm_plus.methods.setup import Setup
from infllm_plus.models.decoder import decoder_of, unwrap
from infllm_plus.models.overrides import Overrides, Replacement
from infllm_plus.models.parallel import Ranks
from infllm_plus.ops.partial import Scoring
from infllm_plus.plan.shape import Shape

ATTRIBUTE = "_infllm_plus"


@dataclass(eq=False)
class Patch:
    setup: Setup
    trained_window: int
    slopes: Tensor | None
    ranks: Ranks
    overrides: Overrides
    model_identity: object  # Caches remember it. It survives patching again; a copy of the model gets its own.
    model: Any = field(repr=False)
    shapes: dict[str, Shape] = field(default_factory=dict)  # By placement, since the model may be moved.
    has_told_span: bool = False
    no_output: Any = field(default=None, repr=False)  # What the decoder would return for no tokens.
    replays: Replays = field(default_factory=Replays, repr=False)
    compiled_decoder: Callable[..., Any] | None = field(default=None, repr=False)
    _placed_slopes: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.decoder = decoder_of(self.model)
        self._before_the_patch = Replacement(self.decoder)

    @property
    def stock(self) -> Callable[..., Any]:
        """The decoder's own forward."""
        return self._before_the_patch.stock

    def __getstate__(self) -> dict[str, Any]:
        """The compiled decoder is bound to this model's weights, so a copy of the model compiles its own."""
        return vars(self) | {"compiled_decoder": None}

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def sizes(self) -> Sizes:
        return self.setup.sizes

    def with_slopes(self, scoring: Scoring, queries: Tensor) -> Scoring:
        if self.slopes is None:
            return scoring
        if queries.device not in self._placed_slopes:
            own = self.ranks.own_heads(len(self.slopes))
            slopes = self.slopes if len(self.slopes) == len(queries) else self.slopes[own.start : own.stop]
            self._placed_slopes[queries.device] = slopes.to(queries.device)
        return scoring._replace(slopes=self._placed_slopes[queries.device])


def patch_of(model: nn.Module) -> Patch | None:
    return vars(unwrap(model)).get(ATTRIBUTE)


def require_patch(model: nn.Module) -> Patch:
    if (patch := patch_of(model)) is None:
        raise UnsupportedModelError("The model is not patched. Call patch_model(model) first, or use load_model.")
    return patch
