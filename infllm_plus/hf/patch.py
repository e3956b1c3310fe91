"""`patch_model` and `unpatch_model`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from infllm_plus.config import Config, ConfigSource, Sizes, derive_sizes, load_config
from infllm_plus.config.calibrated import layers_for
from infllm_plus.errors import ConfigError, UnsupportedModelError
from infllm_plus.hf import families
from infllm_plus.hf.admission import fitted_setup
from infllm_plus.hf.forward import DecoderForward, ModelForward
from infllm_plus.hf.generation import patch_generation
from infllm_plus.hf.installed import ATTRIBUTE, Patch, decoder_of, patch_of, unwrap
from infllm_plus.hf.overrides import Overrides
from infllm_plus.hf.parallel import Ranks
from infllm_plus.hf.placement import input_device
from infllm_plus.hf.rotary import RopeSource, no_rotation, rope_changes_after, switch_off_rotation, take_over_rotation
from infllm_plus.hf.seam import redirect_attention
from infllm_plus.memory.ledger import Ledger
from infllm_plus.memory.spill import open_spill_dir
from infllm_plus.memory.transfers import Host
from infllm_plus.methods.setup import LayerSetup, Setup

__all__ = ["patch_model", "patch_of", "unpatch_model"]

Model = TypeVar("Model", bound=nn.Module)

_CHECKED_TOKENS = 96


def patch_model(model: Model, cfg: ConfigSource = None, **overrides: Any) -> Model:
    """Let `model` read any length in bounded device memory. Patches in place; patching again replaces the settings.

    `cfg` is a YAML path, a shipped config's name, a mapping, an OmegaConf node or a `Config`. Keywords override it.
    """
    config, target = load_config(cfg, **overrides), unwrap(model)
    _refuse_remote_code(target)
    families.check_supported(target.config, config)
    previous = patch_of(target)
    if previous is None and isinstance(vars(decoder_of(target)).get("forward"), DecoderForward):
        raise UnsupportedModelError(
            "This model's decoder is already patched through another object. Call unpatch_model on that one first."
        )
    unpatch_model(target)
    try:
        _install(target, config, previous.model_identity if previous else object())
    except BaseException:
        if previous is not None:
            _install(target, previous.config, previous.model_identity)
        raise
    return model


def unpatch_model(model: Model) -> Model:
    """Give `model` its own attention back. Does nothing to a model that is not patched."""
    if patch := patch_of(model):
        patch.overrides.undo()
    return model


def _install(model: PreTrainedModel, config: Config, identity: object) -> None:
    decoder, overrides = decoder_of(model), Overrides()
    slopes = families.alibi_slopes(decoder.config)
    try:
        with _evaluating(model):
            expected = None if families.is_listed(decoder.config) else _sample_output(decoder, _CHECKED_TOKENS)
            redirect_attention(decoder, overrides)
            if slopes is None:
                ropes = take_over_rotation(decoder, config, overrides)
            else:
                switch_off_rotation(decoder, overrides)
                ropes = [None] * decoder.config.num_hidden_layers
            ranks = Ranks(model)
            setup = describe_setup(decoder.config, config, ropes, ranks)
            patch = Patch(setup, families.trained_window(decoder.config), slopes, ranks, overrides, identity, model)
            patch.setup = fitted_setup(patch)

            overrides.set(model, ATTRIBUTE, patch)
            overrides.install(DecoderForward(decoder, patch))
            if decoder is not model:
                overrides.install(ModelForward(model))
            if model.can_generate():
                patch_generation(model, patch, overrides)
            if expected is not None:
                _check_unlisted(decoder, setup, expected)
    except BaseException:
        overrides.undo()
        raise


def describe_setup(
    hf_config: Any, config: Config, ropes: Sequence[RopeSource | None] = (), ranks: Ranks | None = None
) -> Setup:
    """With no `ropes` and `ranks` it serves a plan only."""
    windows = families.sliding_windows(hf_config)
    # Where every layer slides, every layer retrieves, and its window is taken as the trained one.
    retrieving = [number for number, window in enumerate(windows) if window is None or all(windows)]
    trained = min([families.trained_window(hf_config), *filter(None, (windows[number] for number in retrieving))])
    changes_after = rope_changes_after(hf_config)
    sizes = derive_sizes(config, min(trained, changes_after or trained))
    if config.type == "origin":
        retrieving = []
    else:
        _warn_of_long_span(config, sizes, trained)
    voting = _voting_layers(hf_config, config, retrieving) if config.type == "inf-llm-plus" and sizes.topk else ()
    layers = tuple(
        LayerSetup(number, rope or no_rotation, window, number in retrieving, number in voting)
        for number, (rope, window) in enumerate(zip_longest(ropes, windows))
    )
    ledger = Ledger(Host(config.pin_memory, config.async_global_stream), open_spill_dir(config.spill_dir))
    return Setup(config, sizes, layers, changes_after, ranks.sum if ranks else torch.clone, ledger)


def _voting_layers(hf_config: Any, config: Config, retrieving: list[int]) -> list[int]:
    if named := config.retrieval_layers or layers_for(config.calibrated_layers, str(hf_config.name_or_path)):
        voting = [number + hf_config.num_hidden_layers if number < 0 else number for number in named]
        if set(voting) <= set(retrieving):
            return voting
        misfit = f"{list(named)}, but the layers of this model that attend globally are {retrieving}."
        if config.retrieval_layers:
            raise ConfigError(f"retrieval_layers is {misfit} Choose among those, or leave the key out.")
        # It only shares a name with the calibrated model, as a pruned copy does.
        warnings.warn(f"calibrated_layers gives {misfit} The upper half will vote: calibrate again.", stacklevel=5)
    return retrieving[len(retrieving) // 2 :]


def _warn_of_long_span(config: Config, sizes: Sizes, trained: int) -> None:
    # The other types place every key within n_local of its query, the initial tokens apart.
    span = sizes.span if config.type == "inf-llm-plus" else sizes.n_local + sizes.n_init * (config.type == "stream-llm")
    if span * config.distance_scale > trained:
        warnings.warn(
            f"These settings span {span} tokens, and the model was trained to attend to {trained}. "
            "Expect worse answers: lower n_local (tokens) or topk (blocks).",
            stacklevel=5,
        )


def _refuse_remote_code(model: PreTrainedModel) -> None:
    if type(model).__module__.startswith("transformers_modules"):
        raise UnsupportedModelError(
            f"{type(model).__name__} is remote code, which has no seam for the patch. Open the checkpoint in a native "
            f"class instead: model, tokenizer = infllm_plus.load_model(path={model.config.name_or_path!r})"
        )


@torch.no_grad()
def _sample_output(decoder: PreTrainedModel, tokens: int) -> Tensor:
    ids = torch.randint(decoder.config.vocab_size, (1, _CHECKED_TOKENS), generator=torch.Generator().manual_seed(0))
    return decoder(input_ids=ids[:, :tokens].to(input_device(decoder)), use_cache=False)[0]


def _check_unlisted(decoder: PreTrainedModel, setup: Setup, expected: Tensor) -> None:
    moves_positions = setup.config.base is not None or setup.config.distance_scale != 1
    if moves_positions:
        raise ConfigError(
            "An unlisted family is checked against its unpatched output, which base and distance_scale change. "
            "Leave them out, and set the model's own rope_parameters instead."
        )
    got = _sample_output(decoder, min(_CHECKED_TOKENS, setup.sizes.n_local)).float()
    wanted = expected[:, : got.shape[1]].float()
    error = float((got - wanted).norm() / wanted.norm())
    if not error <= (1e-4 if expected.dtype == torch.float32 else 5e-2):
        raise UnsupportedModelError(
            f"'{decoder.config.model_type}' differs from its unpatched output by {error:.2%} when patched, so its "
            "attention does something that the patch does not. Use a family that docs/models.md lists."
        )


@contextmanager
def _evaluating(model: PreTrainedModel) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
