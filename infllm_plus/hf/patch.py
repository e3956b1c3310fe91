"""`patch_model` and `unpatch_model`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from infllm_plus.config import Config, ConfigSource, load_config
from infllm_plus.engine.admission import fitted_setup
from infllm_plus.engine.patch import ATTRIBUTE, Patch, patch_of
from infllm_plus.errors import UnsupportedModelError
from infllm_plus.hf.forward import DecoderForward, ModelForward
from infllm_plus.hf.generation import patch_generation
from infllm_plus.hf.text_only import bypass_media
from infllm_plus.index.sentences import Spelling
from infllm_plus.models import families
from infllm_plus.models.attention_hook import redirect_attention, take_over_history
from infllm_plus.models.decoder import decoder_of, unwrap
from infllm_plus.models.hub_kernels import switch_off_hub_kernels
from infllm_plus.models.overrides import Overrides
from infllm_plus.models.parallel import Ranks
from infllm_plus.models.placement import layer_devices
from infllm_plus.models.probe import output_for_no_tokens
from infllm_plus.models.rotary import switch_off_rotation, take_over_rotation
from infllm_plus.models.setups import describe_setup
from infllm_plus.models.unlisted import check_unlisted, sample_output
from infllm_plus.ops.cards import cpu_has_bfloat16

__all__ = ["patch_model", "unpatch_model"]

Model = TypeVar("Model", bound=nn.Module)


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
        _install(
            target, config, *((previous.model_identity, previous.setup.spelling) if previous else (object(), None))
        )
    except BaseException:
        if previous is not None:
            _install(target, previous.config, previous.model_identity, previous.setup.spelling)
        raise
    if previous is None and config.dtype != "bfloat16":
        _warn_of_emulated_bfloat16(target)
    return model


def unpatch_model(model: Model) -> Model:
    """Give `model` its own attention back. Does nothing to a model that is not patched."""
    if patch := patch_of(model):
        patch.overrides.undo()
    return model


def _install(model: PreTrainedModel, config: Config, identity: object, spelling: Spelling | None) -> None:
    decoder, overrides = decoder_of(model), Overrides()
    slopes = families.alibi_slopes(decoder.config)
    try:
        switch_off_hub_kernels(model, overrides)
        with _evaluating(model):
            expected = None if families.is_listed(decoder.config) else sample_output(decoder)
            redirect_attention(decoder, overrides)
            take_over_history(decoder, overrides)
            if slopes is None:
                ropes = take_over_rotation(decoder, config, overrides)
            else:
                switch_off_rotation(decoder, overrides)
                ropes = [None] * decoder.config.num_hidden_layers
            ranks = Ranks(model)
            setup = replace(describe_setup(decoder.config, config, ropes, ranks), spelling=spelling)
            patch = Patch(setup, families.trained_window(decoder.config), slopes, ranks, overrides, identity, model)
            patch.setup = fitted_setup(patch)
            if setup.method.rereads:
                patch.no_output = output_for_no_tokens(decoder)

            overrides.set(model, ATTRIBUTE, patch)
            overrides.install(DecoderForward(decoder, patch))
            if model.config.model_type in families.WRAPPERS:
                bypass_media(model, overrides)
            if decoder is not model:
                overrides.install(ModelForward(model))
            if model.can_generate():
                patch_generation(model, patch, overrides)
            if expected is not None:
                check_unlisted(decoder, setup, expected)
    except BaseException:
        overrides.undo()
        raise


def _warn_of_emulated_bfloat16(model: PreTrainedModel) -> None:
    """from_pretrained() keeps a checkpoint's own dtype, which is mostly bfloat16."""
    decoder = decoder_of(model)
    is_bfloat16 = decoder.get_input_embeddings().weight.dtype == torch.bfloat16
    on_cpu = all(device.type == "cpu" for device in layer_devices(decoder))
    if is_bfloat16 and on_cpu and not (cpu_has_bfloat16() or torch.cpu.get_capabilities().get("bf16")):  # Arm's name.
        warnings.warn(
            "This model is in bfloat16, for which this CPU has no instructions, so it will read several times "
            "slower than in float32. Call model.float() first, or use load_model, which picks the dtype. If the "
            "model is to stay as it is, or to move to a GPU, pass dtype='bfloat16' to silence this.",
            stacklevel=3,
        )


def _refuse_remote_code(model: PreTrainedModel) -> None:
    if type(model).__module__.startswith("transformers_modules"):
        raise UnsupportedModelError(
            f"{type(model).__name__} is remote code, which has no attention hook. Open the checkpoint in a native "
            f"class instead: model, tokenizer = infllm_plus.load_model(path={model.config.name_or_path!r})"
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
