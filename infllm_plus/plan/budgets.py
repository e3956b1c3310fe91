"""The bytes that a job may take on each tier: as the settings say, or else what is free."""

from collections.abc import Sequence
from dataclasses import dataclass

from infllm_plus.memory.spill import free_space
from infllm_plus.methods.setup import Setup
from infllm_plus.plan import machine
from infllm_plus.plan.shape import Shape

# Of memory that is merely free, this much is left to the allocator and to other programs.
_SPARED_PART = 10
_MOST_SPARED = 4 << 30


@dataclass(frozen=True)
class Budgets:
    devices: tuple[int, ...]  # For each share of the model.
    spared: int  # Of a device's budget, a reserve that a job may use but the index may not.
    host: int
    host_includes_device: bool  # On a CPU, and with unified memory, both draw on the same free memory.
    disk: int  # Free space.
    host_yet_to_spare: int  # What the host's reserve lacks. It takes half of any memory that is freed, until full.


def find_budgets(shape: Shape, setup: Setup, taken: Sequence[int], card: int | None = None) -> Budgets:
    """`taken` is what the model and its caches already hold on each device. `card` stands in for a device's size."""
    config, allocator = setup.config, setup.allocator
    devices, spared = [], 0
    for share, own in zip(shape.shares, taken, strict=True):
        if isinstance(config.device_memory, float):
            devices.append(int(config.device_memory * (card or machine.device_memory(share.device).total)))
        elif config.device_memory is not None:
            devices.append(config.device_memory)
        else:
            devices.append(machine.device_memory(share.device).free + own)
        # A budget may promise more than is there. The index can live elsewhere, so it never finds that out.
        if config.device_memory is None or (own and card is None):
            memory = machine.device_memory(share.device)
            spared = max(spared, devices[-1] - (memory.free + own - _spared(memory)))

    host: int | None = config.host_memory
    card_is_here = card is None or any(taken) or shape.on_cpu  # Otherwise the plan is for a card of that size.
    shared, yet_to_spare = host is None and card_is_here and machine.is_unified(shape.shares[0].device), 0
    if host is None:
        memory = machine.host_memory()
        host = max(0, memory.free - _spared(memory)) + shape.ranks * (allocator.used["host"] + shared * sum(taken))
        yet_to_spare = _spared(memory._replace(free=memory.total)) - _spared(memory)
    disk = free_space(allocator.spill_dir) if allocator.spill_dir else 0
    return Budgets(tuple(devices), spared, host, shared, disk, yet_to_spare)


def _spared(memory: machine.Memory) -> int:
    """Never more than half of what is free, so that a small job still runs on a busy machine."""
    return min(memory.total // _SPARED_PART, _MOST_SPARED, memory.free // 2)
