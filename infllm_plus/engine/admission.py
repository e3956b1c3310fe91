"""Checking a job against the budgets before any of it is read, and telling the allocator how much room there is."""

import warnings
from collections.abc import Collection
from dataclasses import replace

import torch

from infllm_plus.config.amounts import show_bytes
from infllm_plus.engine.notice import tell_span_once
from infllm_plus.engine.patch import Patch
from infllm_plus.engine.sequence import Sequence
from infllm_plus.errors import MemoryBudgetError
from infllm_plus.memory.allocator import Allocator
from infllm_plus.methods.setup import Setup
from infllm_plus.models.placement import placement_of
from infllm_plus.models.shapes import loaded_shape
from infllm_plus.plan import machine
from infllm_plus.plan.budgets import Budgets, find_budgets
from infllm_plus.plan.report import Plan, make_plan
from infllm_plus.plan.shape import Shape, Workload
from infllm_plus.plan.stored import sequence_bytes, total
from infllm_plus.plan.usage import Usage, fit, fit_block_cache


def fitted_setup(patch: Patch) -> Setup:
    """The patch's setup, with a smaller block cache if the default one would not fit the device."""
    shape, _, budgets = _situation(patch, patch.setup, Workload(()), ())
    return fit_block_cache(shape, patch.setup, budgets)


def admit(patch: Patch, setup: Setup, work: Workload, sequences: Collection[Sequence] = ()) -> int:
    """Make room for `work` on `sequences`, or refuse it. Returns the tokens that may go through the model at once."""
    if (chunk := try_to_admit(patch, setup, work, sequences)) is None:
        plan = current_plan(patch, setup, work, sequences)
        raise MemoryBudgetError(f"The new tokens were not read. {' '.join(plan.problems)}\n{plan}")
    tell_span_once(patch, work.tokens)
    return chunk


def try_to_admit(patch: Patch, setup: Setup, work: Workload, sequences: Collection[Sequence]) -> int | None:
    """As `admit`, but None for work that does not fit."""
    shape, work, budgets = _situation(patch, setup, work, sequences)
    usage = fit(shape, setup, work, budgets)
    if not usage.fits:
        return None
    _warn_of_missing_memory(shape, setup, usage)
    setup.allocator.host_room = usage.host_room // shape.ranks
    for share, device in zip(shape.shares, usage.devices, strict=True):
        setup.allocator.limit_index(share.device, device.index_room)
    return usage.chunk


def could_fit_alone(patch: Patch, setup: Setup, work: Workload) -> bool:
    """Whether `work` would fit if every other sequence gave its memory back. It changes nothing."""
    shape, work, budgets = _situation(patch, setup, work, setup.allocator.sequences())
    budgets = replace(budgets, disk=budgets.disk + setup.allocator.used["disk"])
    return fit(shape, replace(setup, allocator=Allocator(setup.host)), work, budgets).fits


def current_plan(patch: Patch, setup: Setup, work: Workload, sequences: Collection[Sequence]) -> Plan:
    shape, work, budgets = _situation(patch, setup, work, sequences)
    return make_plan(shape, setup, work, budgets)


def shape_of(patch: Patch) -> Shape:
    placement = placement_of(patch.decoder)
    if placement not in patch.shapes:
        patch.shapes[placement] = loaded_shape(patch.model)
    return patch.shapes[placement]


def with_backend(shape: Shape, setup: Setup) -> Shape:
    """`shape` with `has_kernels` set, for a loaded model. This runs the backend's self-test, if it is yet to run."""
    likes = (torch.empty(0, shape.head_dim, dtype=shape.dtype, device=share.device) for share in shape.shares)
    has_kernels = all(like.is_cuda and setup.backend(like).attend_tokens is not None for like in likes)
    return replace(shape, has_kernels=has_kernels)


def _warn_of_missing_memory(shape: Shape, setup: Setup, usage: Usage) -> None:
    """Warn if the job fits `host_memory` but not the free memory. It may still run, on swap space."""
    budget, added = setup.config.host_memory, usage.host - shape.ranks * setup.allocator.used["host"]
    if budget is not None and added > 0 and added > machine.host_memory().free:
        warnings.warn(
            f"This text fits host_memory ({show_bytes(budget)}), but not the memory that is free, so the system may "
            "swap or kill the process. Lower host_memory or leave it out, and set spill_dir.",
            stacklevel=1,
        )


def _situation(
    patch: Patch, setup: Setup, work: Workload, sequences: Collection[Sequence]
) -> tuple[Shape, Workload, Budgets]:
    """The planner's inputs. Living sequences other than `sequences` count as idle, and keep their memory."""
    shape, living = shape_of(patch), [own for own in setup.allocator.sequences() if own.length]
    shape, taken = with_backend(shape, setup) if work.reads else shape, []
    for share in shape.shares:
        held = total(sequence_bytes(shape, setup, share, own.length) for own in living)
        taken.append(share.weights + held.window + held.block_cache + setup.allocator.used[share.device])
    idle = tuple(own.length for own in living if own not in sequences)
    return shape, replace(work, idle=idle), find_budgets(shape, setup, taken)
