"""A table for each task: every score's mean, and the plans' gain over each baseline on the same cases."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from benchmark.intervals import Interval, mean_interval, paired_interval
from benchmark.journal import Record
from benchmark.markdown import markdown_table

_HEADER = ["set", "method", "measure", "n", "% (95% interval)", "whole less this", "CPU s a case", "peak MiB"]
_UNBOUNDED = ("relative_error",)
_POOLED = ("routing", "support")  # Their sets are alike enough for one figure.


def tables(results: list[Record]) -> str:
    by_task: dict[str, list[Record]] = defaultdict(list)
    for result in results:
        by_task[result["task"]] += [result, *[result | {"set": "(all)"}] * (result["task"] in _POOLED)]
    return "\n\n".join(f"## {task}\n\n{markdown_table(_HEADER, [*_rows(own)])}" for task, own in by_task.items())


def _rows(results: list[Record]) -> Iterator[list[str]]:
    groups: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
    for result in results:
        for measure in result["scores"]:
            groups[result["set"], measure, result["method"]].append(result)
    for (name, measure, method), own in sorted(groups.items()):
        bounds = None if measure in _UNBOUNDED else (0.0, 1.0)
        ours = {result["case"]: result["scores"][measure] for result in groups.get((name, measure, "whole"), ())}
        pairs = [(ours[result["case"]], result["scores"][measure]) for result in own if result["case"] in ours]
        gain = paired_interval([a for a, _ in pairs], [b for _, b in pairs], None) if pairs else None
        peak = max(result.get("peak_device_bytes") or result.get("peak_host_bytes") or 0 for result in own)
        yield [
            *(name, method, measure, str(len(own))),
            _shown(mean_interval([result["scores"][measure] for result in own], bounds)),
            _shown(gain) if gain and method != "whole" else "",
            f"{fmean(result['cpu_seconds'] for result in own):.2f}",
            f"{peak / 2**20:,.0f}",
        ]


def _shown(interval: Interval) -> str:
    return f"{100 * interval.mean:.1f}" + f" ({100 * interval.low:.1f} to {100 * interval.high:.1f})" * (interval.n > 1)
