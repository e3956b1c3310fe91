"""Why a job does not fit, and what to change."""

from collections.abc import Iterator
from dataclasses import replace

from infllm_plus.config.amounts import show_apart, show_at_least, show_bytes
from infllm_plus.methods.setup import Setup
from infllm_plus.plan.budgets import Budgets
from infllm_plus.plan.shape import Shape, Workload
from infllm_plus.plan.usage import Usage, fit
from infllm_plus.plan.working import scoring_bytes

LONGEST_SEARCHED = 1 << 32


def longest_context(shape: Shape, setup: Setup, work: Workload, budgets: Budgets) -> int:
    """The greatest length to which the job's sequences could grow, with logits for the last token only."""
    fitting, failing = 0, LONGEST_SEARCHED + 1
    while failing - fitting > 1:
        tokens = (fitting + failing) // 2
        reads = tuple((min(before, tokens - 1), tokens) for before, _ in work.reads)
        if fit(shape, setup, replace(work, reads=reads, logits=1, hidden_states=1, scored=0), budgets).fits:
            fitting = tokens
        else:
            failing = tokens
    return fitting


def problems(setup: Setup, usage: Usage) -> Iterator[str]:
    config, device = setup.config, usage.fullest
    origin = _origin("device_memory", config.device_memory)
    if device.items["weights"] > device.budget:
        weights, budget = show_apart(device.items["weights"], device.budget)
        yield f"The weights alone ({weights}) exceed {origin} ({budget})."
    elif not usage.fits_devices:
        needed, budget = show_apart(device.total, device.budget)
        yield f"The device needs {needed}, which exceeds {origin} ({budget})."
    if usage.beyond_host > usage.disk_room:
        origin = _origin("host_memory", config.host_memory)
        # A remedy names the amount to allow, which must not read the same as the budget that is too small.
        _, budget = show_apart(_host_needed(usage), config.host_memory or usage.host_room)
        excess, free = show_apart(usage.beyond_host, usage.disk_room)
        disk = f"spill_dir has only {free} free" if config.spill_dir else "no spill_dir is set"
        yield f"The stored blocks exceed {origin} ({budget}) by {excess}, and {disk}."


def remedies(
    shape: Shape, setup: Setup, work: Workload, budgets: Budgets, usage: Usage, in_4_bits: Shape | None
) -> Iterator[str]:
    config, device = setup.config, usage.fullest
    if not usage.fits_devices:
        allow = _allow("device_memory", config.device_memory, device.total, device.total - device.budget)
        yield f"{allow}, or use more devices."
        yield from _device_remedies(shape, setup, work, budgets, usage)
        if not shape.unpacked_weight and device.items["weights"] > device.total // 4:
            if all(share.device.type == "cpu" for share in shape.shares) and shape.ranks == 1:
                yield "Set quantization: 8bit, for weights of one byte each. That is faster, and changes the output."
            effect = "for weights of about a third of the size"
            if in_4_bits is not None:
                effect = f"and the device needs {show_at_least(fit(in_4_bits, setup, work, budgets).fullest.total)}"
            yield f"Set quantization: 4bit, {effect}. That changes the output."
    if usage.beyond_host > usage.disk_room:
        to_free = usage.host_lacking + min(usage.host_lacking, budgets.host_yet_to_spare)
        yield f"{_allow('host_memory', config.host_memory, _host_needed(usage), to_free)}."
        yield f"Set spill_dir to a folder with {show_at_least(usage.beyond_host)} free. The output stays the same."
        if setup.method.stores_blocks:
            yield "Set type: reread, which keeps only the token ids and an index. That changes the output."
        if setup.method.stores_blocks and setup.config.kv_dtype != "int8":
            yield "Set kv_dtype: int8, to store a little over one byte for each number. That changes the output."


def _device_remedies(shape: Shape, setup: Setup, work: Workload, budgets: Budgets, usage: Usage) -> Iterator[str]:
    config, sizes, device = setup.config, setup.sizes, usage.fullest

    def would_fit(changed: Setup = setup, job: Workload = work) -> bool:
        return fit(shape, changed, job, budgets).fits_devices

    if work.hidden_states > 1 and would_fit(job=replace(work, logits=1, hidden_states=1, scored=0)):
        yield "Pass logits_to_keep=1, so that not every position's logits are held at once."
    if work.idle and would_fit(job=replace(work, idle=())):
        yield "Delete the caches and documents that are no longer needed."
    if work.rows > 1 and would_fit(job=replace(work, rows=1)):
        yield "Use fewer rows or beams. A Document takes two: its own, and a question's."
    least = {"chunk_size": sizes.exc_block_size, "max_cached_block": sizes.topk}
    least = {key: value for key, value in least.items() if value < getattr(sizes, key)}
    if least and would_fit(replace(setup, sizes=replace(sizes, **least))):
        yield f"Set {' and '.join(f'{key}: {value}' for key, value in least.items())}. That costs only speed."
    scoring = scoring_bytes(shape, setup, work)[1]
    if scoring and would_fit(replace(setup, retriever=replace(setup.retriever, ropes={}))):
        fewer = "Shorten the question" if work.question > sizes.exc_block_size else "Lower exc_block_size"
        size = show_bytes(scoring)
        yield f"A selection takes {size} at this length. {fewer}, or raise block_size. That changes the output."
    if device.total - device.items["window"] - device.items["block cache"] < device.budget:
        smaller = "Lower n_local or topk" if setup.method.is_bounded else f"Choose a type other than {config.type}"
        yield f"{smaller}. That changes the output."


def _host_needed(usage: Usage) -> int:
    return usage.staging + usage.host + usage.beyond_host


def _origin(key: str, setting: float | None) -> str:
    return f"the free {key.replace('_', ' ')}" if setting is None else key


def _allow(key: str, setting: float | None, needed: int, lacking: int) -> str:
    if setting is None:
        return f"Free another {show_at_least(lacking)} of {key.replace('_', ' ')}"
    return f"Allow {show_at_least(needed)} of {key}"
