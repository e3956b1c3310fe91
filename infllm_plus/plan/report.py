"""`Plan`: a job's memory, item by item, for people and for programs."""

from dataclasses import dataclass, replace

from infllm_plus.config import Config
from infllm_plus.config.amounts import show_apart, show_bytes
from infllm_plus.methods.setup import Setup
from infllm_plus.plan.advice import LONGEST_SEARCHED, longest_context, problems, remedies
from infllm_plus.plan.budgets import Budgets
from infllm_plus.plan.shape import Shape, Workload
from infllm_plus.plan.usage import fit

_CACHE_ITEMS = ("window", "block cache", "index")
_OPTIONAL_ITEMS = ("other caches", "workspace")


@dataclass(frozen=True)
class Plan:
    """`items` and `device_bytes` are the peak on the fullest device. The other sizes are totals over all of them."""

    config: Config  # With the sizes that were lowered to fit.
    tokens: int
    hardware: str
    fits: bool
    items: dict[str, int]
    device_bytes: int
    index_bytes: int
    host_bytes: int
    disk_bytes: int
    device_budget: int
    host_budget: int
    longest_context: int
    changes: tuple[str, ...]
    problems: tuple[str, ...]
    remedies: tuple[str, ...]
    staging_bytes: int = 0  # Host memory through which a card fetches blocks. `host_budget` is what it leaves.

    @property
    def cache_bytes(self) -> int:
        """What `cache.stats()` reports as `device_bytes`."""
        return sum(self.items[name] for name in _CACHE_ITEMS)

    def __str__(self) -> str:
        items = {name: (show_bytes(size), "") for name, size in self.items.items()}
        items["index"] = _part_of(self.items["index"], self.index_bytes, " in all")
        table = [
            ("device", *_part_of(self.device_bytes, self.device_budget)),
            *((f"  {name}", *cells) for name, cells in items.items()),
            ("host store", *_part_of(self.host_bytes, self.host_budget)),
            *[("host staging", show_bytes(self.staging_bytes), "")] * bool(self.staging_bytes),
            ("disk", show_bytes(self.disk_bytes), ""),
        ]
        longest = f"{self.longest_context:,} tokens{' or more' * (self.longest_context == LONGEST_SEARCHED)}"
        lines = [
            f"{self.tokens:,} tokens, {self.config.type}, {self.hardware}",
            *(f"  {name:<15}{size:>11}  {note}".rstrip() for name, size, note in table),
            *self.changes,
            " ".join(["It fits." if self.fits else "It does not fit.", *self.problems]),
            f"The longest context that fits is {longest}." if self.longest_context else "No context fits.",
            *(f"- {remedy}" for remedy in self.remedies),
        ]
        return "\n".join(lines)


def _part_of(part: int, whole: int, ending: str = "") -> tuple[str, str]:
    size, limit = show_apart(part, whole)
    return size, f"of {limit}{ending}"


def make_plan(shape: Shape, setup: Setup, work: Workload, budgets: Budgets, in_4_bits: Shape | None = None) -> Plan:
    usage, sizes = fit(shape, setup, work, budgets), setup.sizes
    lowered = {}
    if usage.chunk < sizes.chunk_size:
        lowered["chunk_size"] = usage.chunk
    if setup.config.max_cached_block is None and sizes.max_cached_block == sizes.topk > 0:
        lowered["max_cached_block"] = sizes.topk
    count, dtype = shape.ranks * len(shape.shares), str(shape.dtype).removeprefix("torch.")
    devices = f"{count} devices" if count > 1 else "the CPU" if shape.on_cpu else "one card"
    device = usage.fullest
    return Plan(
        config=replace(setup.config, **lowered),  # type: ignore[arg-type]
        tokens=work.tokens,
        hardware=f"{dtype} on {devices}",
        fits=usage.fits,
        items={name: size for name, size in device.items.items() if size or name not in _OPTIONAL_ITEMS},
        device_bytes=device.total,
        index_bytes=usage.index,
        host_bytes=usage.host + (0 if setup.config.spill_dir else usage.beyond_host),
        disk_bytes=usage.beyond_host if setup.config.spill_dir else 0,
        device_budget=device.budget,
        host_budget=usage.host_room,
        longest_context=longest_context(shape, setup, work, budgets),
        changes=tuple(f"{key} is lowered to {value}, which costs only speed." for key, value in lowered.items()),
        problems=tuple(problems(setup, usage)),
        remedies=tuple(remedies(shape, setup, work, budgets, usage, in_4_bits)),
        staging_bytes=usage.staging,
    )
