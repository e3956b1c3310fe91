"""`plan_memory`, and the plan that `load_model` makes before it reads a weight."""

import os
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from infllm_plus.config import Config, ConfigSource, load_config
from infllm_plus.config.values import convert
from infllm_plus.errors import ConfigError, MemoryBudgetError
from infllm_plus.hf.families import check_supported
from infllm_plus.hf.installed import patch_of, unwrap
from infllm_plus.hf.loading.checkpoint import read_hf_config
from infllm_plus.hf.loading.placement import choose_devices, choose_dtype, may_offload
from infllm_plus.hf.loading.tensor_parallel import check_divisible
from infllm_plus.hf.loading.weight_sizes import packing_of, planned_shares
from infllm_plus.hf.patch import describe_setup
from infllm_plus.hf.shapes import describe_shape, loaded_shape
from infllm_plus.plan.advice import LONGEST_SEARCHED
from infllm_plus.plan.budgets import find_budgets
from infllm_plus.plan.report import Plan, make_plan
from infllm_plus.plan.shape import Shape, Workload
from infllm_plus.plan.usage import fit_block_cache

_MOST_DEVICES = 1024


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
    A fraction in `cfg` then counts as a fraction of that size.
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
            return _plan(hf_config, config, loaded_shape(unwrap(model)), work, card, is_loaded=True)
    elif isinstance(model, PreTrainedConfig):
        hf_config = model
    else:
        config = config if model is None else load_config(config, path=model)
        hf_config = read_hf_config(config)
    check_supported(hf_config, config)
    elsewhere = (card or isinstance(config.device_memory, int)) and config.device_map != "cpu"
    shape = _planned_shape(hf_config, config, *_hardware(hf_config, config, count, bool(elsewhere)))
    return _plan(hf_config, config, shape, work, card)


def check_before_loading(hf_config: PreTrainedConfig, config: Config) -> None:
    """Refuse a model that cannot hold even one step. Longer prompts are checked when they come."""
    shape = _planned_shape(hf_config, config, *_hardware(hf_config, config, None, elsewhere=False))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # patch_model gives them.
        plan = _plan(hf_config, config, shape, None, None)
    packing = packing_of(hf_config, config)
    if plan.fits or (may_offload(config) and config.device_memory is None):
        return
    if packing and packing.bits is None:
        warnings.warn("The size of these quantised weights is unknown, so they are loaded unplanned.", stacklevel=3)
        return
    raise MemoryBudgetError(f"{hf_config.name_or_path} was not loaded. {' '.join(plan.problems)}\n{plan}")


def _plan(
    hf_config: Any, config: Config, shape: Shape, work: Workload | None, card: int | None, is_loaded: bool = False
) -> Plan:
    setup = describe_setup(hf_config.get_text_config(decoder=True), config)
    budgets = find_budgets(shape, setup, [share.weights * is_loaded for share in shape.shares], card)
    work = work or Workload(((0, setup.sizes.exc_block_size),))
    return make_plan(shape, fit_block_cache(shape, setup, budgets), work, budgets)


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


def _planned_shape(hf_config: Any, config: Config, devices: list[torch.device], dtype: torch.dtype) -> Shape:
    shares, packed = planned_shares(hf_config, config, dtype, devices), packing_of(hf_config, config) is not None
    return describe_shape(hf_config.get_text_config(decoder=True), dtype, shares, config.tensor_parallel, packed)


def _count(name: str, value: Any, most: int) -> int:
    count = convert(name, value, int)
    if not 0 < count <= most:
        raise ConfigError(f"{name} is {count:,}. Give a number from 1 to {most:,}.")
    return count
