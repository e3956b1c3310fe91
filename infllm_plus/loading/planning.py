"""`plan_memory`, and the plan that `load_model` makes before it reads a weight."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from infllm_plus.config import Config, ConfigSource, load_config
from infllm_plus.config.values import Whole, convert
from infllm_plus.engine.admission import with_backend
from infllm_plus.engine.patch import patch_of
from infllm_plus.errors import ConfigError, MemoryBudgetError, UnsupportedModelError
from infllm_plus.loading.checkpoint import read_hf_config
from infllm_plus.loading.placement import choose_devices, choose_dtype, may_offload
from infllm_plus.loading.tensor_parallel import check_divisible
from infllm_plus.loading.weight_sizes import packing_of, planned_shares
from infllm_plus.methods.setup import Setup
from infllm_plus.models.decoder import unwrap
from infllm_plus.models.families import check_supported
from infllm_plus.models.setups import describe_setup
from infllm_plus.models.shapes import describe_shape, loaded_shape
from infllm_plus.plan.advice import LONGEST_SEARCHED
from infllm_plus.plan.budgets import find_budgets
from infllm_plus.plan.report import Plan, make_plan
from infllm_plus.plan.shape import Shape, Workload
from infllm_plus.plan.usage import fit, fit_block_cache

_MOST_DEVICES = 1024
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")


def plan_memory(
    model: str | os.PathLike[str] | PreTrainedConfig | nn.Module | None = None,
    cfg: ConfigSource = None,
    *,
    tokens: int | str,
    device_memory: int | float | str | None = None,
    host_memory: int | str | None = None,
    n_devices: int | None = None,
    question_tokens: int | None = None,
    **overrides: Any,
) -> Plan:
    """The memory that `tokens` would take, and whether that fits. Of a name or folder only config.json is read.

    With a size for `device_memory`, a model that is not loaded is planned for cards of that size, wherever this runs.
    A fraction in `cfg` then counts as a fraction of that size. `tokens` are one sequence's prompt and answer together.
    `n_devices` share the layers evenly, or the heads under `tensor_parallel`, and the fullest is shown.
    """
    if cfg is None and isinstance(model, nn.Module) and (patch := patch_of(model)):
        cfg = patch.config
    config, card = load_config(cfg, **overrides), Config(device_memory=device_memory).device_memory  # type: ignore[arg-type]
    if card is not None and not (isinstance(card, int) and isinstance(config.device_memory, float)):
        config = replace(config, device_memory=card)
    if host_memory is not None:
        config = load_config(config, host_memory=host_memory)
    length = _count("tokens", tokens, LONGEST_SEARCHED)
    question = 0 if question_tokens is None else _count("question_tokens", question_tokens, length)
    work = Workload(((0, length),), question=question)
    count = None if n_devices is None else _count("n_devices", n_devices, _MOST_DEVICES)
    card = card if isinstance(card, int) else None

    if isinstance(model, nn.Module):
        hf_config = unwrap(model).config
        check_supported(hf_config, config)
        if count is None and unwrap(model).device.type != "meta":
            setup = _setup(hf_config, config)
            if patch := patch_of(model):
                setup.retriever.take_heads(patch.setup.retriever)
            return _plan(with_backend(loaded_shape(unwrap(model)), setup), setup, work, card, is_loaded=True)
    elif isinstance(model, PreTrainedConfig):
        hf_config = model
    else:
        config = config if model is None else load_config(config, path=model)
        hf_config = read_hf_config(config)
    check_supported(hf_config, config)
    elsewhere = (card or isinstance(config.device_memory, int)) and config.device_map != "cpu"
    shape_for = partial(_planned_shape, hf_config, *_hardware(hf_config, config, count, bool(elsewhere)))
    plan = _plan(shape_for(config), _setup(hf_config, config), work, card, shape_for)
    if _has_unknown_weights(hf_config, config):
        note = "The size of these quantised weights is unknown, so they are counted as if they were not quantised."
        return replace(plan, changes=(*plan.changes, note))
    return plan


def check_before_loading(hf_config: PreTrainedConfig, config: Config) -> None:
    """Refuse a model that cannot hold even one step. Longer prompts are checked when they come."""
    shape_for = partial(_planned_shape, hf_config, *_hardware(hf_config, config, None, elsewhere=False))
    shape = shape_for(config)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # patch_model gives them.
        setup = _setup(hf_config, config)
    budgets = find_budgets(shape, setup, [0] * len(shape.shares), None)
    if fit(shape, fit_block_cache(shape, setup, budgets), Workload(((0, setup.sizes.exc_block_size),)), budgets).fits:
        return
    if may_offload(config) and config.device_memory is None:
        return
    if _has_unknown_weights(hf_config, config):
        warnings.warn("The size of these quantised weights is unknown, so they are loaded unplanned.", stacklevel=3)
        return
    # The advice is for a full window: a budget that holds one step would load the model, and refuse every long text.
    plan = _plan(shape, setup, Workload(((0, 2 * setup.sizes.span),)), shape_for=shape_for)
    raise MemoryBudgetError(f"{hf_config.name_or_path} was not loaded. {' '.join(plan.problems)}\n{plan}")


def _plan(
    shape: Shape,
    setup: Setup,
    work: Workload,
    card: int | None = None,
    shape_for: Callable[[Config], Shape] | None = None,
    is_loaded: bool = False,
) -> Plan:
    config, in_4_bits = setup.config, None
    if work.question > setup.sizes.n_local:
        raise ConfigError(
            f"question_tokens is {work.question:,}, but a question must fit n_local ({setup.sizes.n_local:,}). "
            "Shorten it, or raise n_local."
        )
    budgets = find_budgets(shape, setup, [share.weights * is_loaded for share in shape.shares], card)
    setup = fit_block_cache(shape, setup, budgets)
    if shape_for and shape.ranks == 1 and not fit(shape, setup, work, budgets).fits_devices:
        in_4_bits = shape_for(replace(config, quantization="4bit"))
    return make_plan(shape, setup, work, budgets, in_4_bits)


def _setup(hf_config: Any, config: Config) -> Setup:
    return describe_setup(hf_config.get_text_config(decoder=True), config)


def _has_unknown_weights(hf_config: PreTrainedConfig, config: Config) -> bool:
    packing = packing_of(hf_config, config)
    return packing is not None and packing.bits is None


def _hardware(
    hf_config: PreTrainedConfig, config: Config, count: int | None, elsewhere: bool
) -> tuple[list[torch.device], torch.dtype]:
    """The devices over which the layers are spread, and the dtype."""
    if config.tensor_parallel > 1:
        check_divisible(hf_config, config)
        if count not in (None, config.tensor_parallel):
            raise ConfigError(
                f"There are {count} devices, but tensor_parallel is {config.tensor_parallel}. Match them."
            )
        count = 1
    if elsewhere:
        native = "float16" if hf_config.dtype == torch.float16 else "bfloat16"
        return [torch.device("cuda")] * (count or 1), getattr(torch, config.dtype or native)
    devices = choose_devices(config if (count or 1) == 1 else replace(config, device_map="auto"))
    if (count or 0) > len(devices):
        raise ConfigError(f"This machine does not have {count} devices. Give device_memory, the size of each.")
    return devices[:count], choose_dtype(config, hf_config)


def _planned_shape(hf_config: Any, devices: list[torch.device], dtype: torch.dtype, config: Config) -> Shape:
    text = hf_config.get_text_config(decoder=True)
    if name := next((name for name in _SIZES if getattr(text, name) < 1), None):
        raise UnsupportedModelError(f"The model's {name} is {getattr(text, name)}. Restore its own config.json.")
    shares, packed = planned_shares(hf_config, config, dtype, devices), packing_of(hf_config, config) is not None
    shape = describe_shape(text, dtype, shares, config.tensor_parallel, packed)
    return replace(shape, has_kernels=config.backend == "triton")


def _count(name: str, value: Any, most: int) -> int:
    count = convert(name, value, Whole)
    if not 0 < count <= most:
        raise ConfigError(f"{name} is {count:,}. Give a number from 1 to {most:,}.")
    return count
