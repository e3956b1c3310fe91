"""A job set against its budgets, and the sizes that make it fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from infllm_plus.methods.layer import Stored
from infllm_plus.methods.setup import Setup
from infllm_plus.plan.budgets import Budgets
from infllm_plus.plan.card import staging_bytes, workspace_bytes
from infllm_plus.plan.shape import Shape, Share, Workload
from infllm_plus.plan.stored import selection_bytes, sequence_bytes, total
from infllm_plus.plan.working import activation_bytes, logit_bytes

# Room is kept for a second window, since a question is put to a fork of its document.
_ROWS_EXPECTED = 2
# `reread` indexes in pieces of 528 tokens. With only one in a pass, a card would wait for the launches.
_TOKENS_THAT_FILL_A_CARD = 8192


class DeviceUsage(NamedTuple):
    items: dict[str, int]
    budget: int
    index_room: int

    @property
    def total(self) -> int:
        return sum(self.items.values())


@dataclass(frozen=True)
class Usage:
    """Bytes off the device are those of all ranks."""

    devices: tuple[DeviceUsage, ...]
    chunk: int
    index: int
    blocks: int
    host: int
    host_room: int
    beyond_host: int  # What this job adds to the disk.
    disk_room: int
    staging: int  # Pinned buffers, which `host_room` already leaves out.
    host_lacking: int  # What the host's budget lacks to hold the job with no disk.

    @property
    def fullest(self) -> DeviceUsage:
        return max(self.devices, key=lambda device: device.total - device.budget)

    @property
    def fits_devices(self) -> bool:
        return self.fullest.total <= self.fullest.budget

    @property
    def fits(self) -> bool:
        return self.fits_devices and self.beyond_host <= self.disk_room


def fit(shape: Shape, setup: Setup, work: Workload, budgets: Budgets) -> Usage:
    """The usage with the largest chunk that fits, or else with the smallest."""
    takes_from_host = budgets.host_includes_device and shape.ranks == 1
    for chunk in _chunks(shape, setup):
        usage = _usage(shape, setup, work, budgets, chunk)
        if usage.fits if takes_from_host else usage.fits_devices:
            break
    return usage


def fit_block_cache(shape: Shape, setup: Setup, budgets: Budgets) -> Setup:
    """Where a smaller chunk is not enough for a long text, leave the block cache no spare slots."""
    sizes = setup.sizes
    if setup.config.max_cached_block is not None:
        return setup
    if fit(shape, setup, Workload(((0, 2 * sizes.span),), rows=_ROWS_EXPECTED), budgets).fits_devices:
        return setup
    return replace(setup, sizes=replace(sizes, max_cached_block=sizes.topk))


def _chunks(shape: Shape, setup: Setup) -> Iterator[int]:
    config, chunk, step = setup.config, setup.sizes.chunk_size, setup.sizes.exc_block_size
    # Ranks must cut their chunks alike, and each sees other free memory.
    may_shrink = config.chunk_size is None and (shape.ranks == 1 or config.device_memory is not None)
    if may_shrink and setup.method.rereads and not shape.on_cpu:
        chunk = _TOKENS_THAT_FILL_A_CARD
    yield chunk
    while may_shrink and chunk > step:
        yield (chunk := max(1, chunk // 2 // step) * step)


def _usage(shape: Shape, setup: Setup, work: Workload, budgets: Budgets, chunk: int) -> Usage:
    used, devices = setup.allocator.used, []
    index, blocks, moved = 0, selection_bytes(shape, setup, work), 0
    for share, budget in zip(shape.shares, budgets.devices, strict=True):
        held = sequence_bytes(shape, setup, share, work.tokens)
        idle = total(sequence_bytes(shape, setup, share, tokens) for tokens in work.idle)
        items = {
            "weights": share.weights,
            "window": work.rows * held.window,
            "block cache": work.rows * held.block_cache,
            "other caches": idle.window + idle.block_cache,
            "activations": activation_bytes(shape, setup, work, chunk),
            "logits": logit_bytes(shape, work),
            "workspace": workspace_bytes(shape, setup, share, work),
        }
        expected = max(0, _ROWS_EXPECTED - work.rows - len(work.idle)) * (held.window + held.block_cache)
        room = 0 if setup.config.faiss else max(0, budget - budgets.spared - expected - sum(items.values()))
        growth = total(_growth(shape, setup, share, *read) for read in work.reads)
        wanted = used[share.device] + growth.indexed
        items["index"] = min(wanted, room)
        devices.append(DeviceUsage(items, budget, room))
        index, blocks, moved = index + wanted, blocks + growth.blocks, moved + wanted - items["index"]

    staging = shape.ranks * staging_bytes(shape, setup, work.tokens)
    left = budgets.host - staging
    if budgets.host_includes_device:
        left -= shape.ranks * sum(device.total for device in devices)
    before, added = shape.ranks * used["host"], shape.ranks * (blocks + moved)
    host = min(before + added, max(before, left))
    index, blocks = shape.ranks * index, shape.ranks * blocks
    beyond, lacking = before + added - host, max(0, before + added - left)
    return Usage(tuple(devices), chunk, index, blocks, host, max(0, left), beyond, budgets.disk, staging, lacking)


def _growth(shape: Shape, setup: Setup, share: Share, before: int, after: int) -> Stored:
    """New bytes from `before` to `after` tokens: the lesser of filling the last slabs and, as a fork, starting anew."""
    sizes = setup.sizes
    added = sizes.evicted_blocks(after) - sizes.evicted_blocks(before)
    if not added:
        return Stored()
    shortest = sizes.span + 1 if setup.method.rereads else 0  # A shorter text has no index.
    lengths = (before, after, max(shortest, sizes.block_start(added) + sizes.n_local))
    old, new, afresh = (sequence_bytes(shape, setup, share, tokens) for tokens in lengths)
    return Stored(
        indexed=min(new.indexed - old.indexed, afresh.indexed), blocks=min(new.blocks - old.blocks, afresh.blocks)
    )
