"""Checking a patched model of an untested family against its own unpatched output."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from infllm_plus.errors import ConfigError, UnsupportedModelError
from infllm_plus.methods.setup import Setup
from infllm_plus.models.placement import input_device

_CHECKED_TOKENS = 96


@torch.no_grad()
def sample_output(decoder: PreTrainedModel, tokens: int = _CHECKED_TOKENS) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(decoder.config.vocab_size, (1, _CHECKED_TOKENS), generator=generator, device="cpu")
    return decoder(input_ids=ids[:, :tokens].to(input_device(decoder)), use_cache=False)[0]


def check_unlisted(decoder: PreTrainedModel, setup: Setup, expected: Tensor) -> None:
    """`expected` is the `sample_output` from before the patch."""
    moves_positions = setup.config.base is not None or setup.config.distance_scale != 1
    if moves_positions:
        raise ConfigError(
            "An unlisted family is checked against its unpatched output, which base and distance_scale change. "
            "Leave them out, and set the model's own rope_parameters instead."
        )
    got = sample_output(decoder, min(_CHECKED_TOKENS, setup.sizes.n_local)).float()
    wanted = expected[:, : got.shape[1]].float()
    error = float((got - wanted).norm() / wanted.norm())
    if not error <= (1e-4 if expected.dtype == torch.float32 else 5e-2):
        raise UnsupportedModelError(
            f"'{decoder.config.model_type}' differs from its unpatched output by {error:.2%} when patched, so its "
            "attention does something that the patch does not. Use a family that docs/models.md lists."
        )
