"""Checking a job against the budgets before any of it is read, and telling the ledger how much room there is."""

import warnings
from collections.abc import Collection
from dataclasses import replace

import torch

from infllm_plus.config.amounts import show_bytes
from infllm_plus.errors import MemoryBudgetError
from infllm_plus.hf.installed import Patch, decoder_of
from infllm_plus.hf.placement import placement_of
from infllm_plus.hf.settings import tell_span_once
from infllm_plus.hf.shapes import loaded_shape
from infllm_plus.methods.row import Row
from infllm_plus.methods.setup import Setup
from infllm_plus.plan import machine
from infllm_plus.plan.budgets import Budgets, find_budgets
from infllm_plus.plan.report import Plan, make_plan
from infllm_plus.plan.shape import Shape, Workload
from infllm_plus.plan.stored import row_bytes, total
from infllm_plus.plan.usage import Usage, fit, fit_block_cache


def fitted_setup(patch: Patch) -> Setup:
    shape, _, budgets = _situation(patch, patch.setup, Workload(()), ())
    return fit_block_cache(shape, patch.setup, budgets)


def admit(patch: Patch, setup: Setup, work: Workload, rows: Collection[Row] = ()) -> int:
    """Make room for `work` on `rows`, or refuse it. Returns the tokens that may go through the model at once."""
    if (chunk := try_to_admit(patch, setup, work, rows)) is None:
        plan = current_plan(patch, setup, work, rows)
        raise MemoryBudgetError(f"The new tokens were not read. {' '.join(plan.problems)}\n{plan}")
    tell_span_once(patch, work.tokens)
    return chunk


def try_to_admit(patch: Patch, setup: Setup, work: Workload, rows: Collection[Row]) -> int | None:
    shape, work, budgets = _situation(patch, setup, work, rows)
    usage = fit(shape, setup, work, budgets)
    if not usage.fits:
        return None
    _warn_of_missing_memory(shape, setup, usage)
    setup.ledger.host_room = usage.host_room // shape.ranks
    for share, device in zip(shape.shares, usage.devices, strict=True):
        setup.ledger.limit_index(share.device, device.index_room)
    return usage.chunk


def current_plan(patch: Patch, setup: Setup, work: Workload, rows: Collection[Row]) -> Plan:
    shape, work, budgets = _situation(patch, setup, work, rows)
    return make_plan(shape, setup, work, budgets)


def shape_of(patch: Patch) -> Shape:
    placement = placement_of(decoder_of(patch.model))
    if placement not in patch.shapes:
        patch.shapes[placement] = loaded_shape(patch.model)
    return patch.shapes[placement]


def with_backend(shape: Shape, setup: Setup) -> Shape:
    """For a loaded model. This tries the backend, as its first step would."""
    likes = (torch.empty(0, shape.features, dtype=shape.dtype, device=share.device) for share in shape.shares)
    has_kernels = all(like.is_cuda and setup.backend(like).attend_tokens is not None for like in likes)
    return replace(shape, has_kernels=has_kernels)


def _warn_of_missing_memory(shape: Shape, setup: Setup, usage: Usage) -> None:
    """It is no refusal, since the machine may have swap space."""
    budget, added = setup.config.host_memory, usage.host - shape.ranks * setup.ledger.used["host"]
    if budget is not None and added > 0 and added > machine.host_memory().free:
        warnings.warn(
            f"This text fits host_memory ({show_bytes(budget)}), but not the memory that is free, so the system may "
            "swap or kill the process. Lower host_memory or leave it out, and set spill_dir.",
            stacklevel=1,
        )


def _situation(patch: Patch, setup: Setup, work: Workload, rows: Collection[Row]) -> tuple[Shape, Workload, Budgets]:
    shape, living = shape_of(patch), [row for row in setup.ledger.rows() if row.length]
    shape, taken = with_backend(shape, setup) if work.reads else shape, []
    for share in shape.shares:
        held = total(row_bytes(shape, setup, share, row.length) for row in living)
        taken.append(share.weights + held.window + held.block_cache + setup.ledger.used[share.device])
    idle = tuple(row.length for row in living if row not in rows)
    return shape, replace(work, idle=idle), find_budgets(shape, setup, taken)
