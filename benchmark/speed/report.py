"""The tables of a run."""

import math
from collections.abc import Sequence

from benchmark.markdown import markdown_table
from benchmark.speed.contenders import FLOOR, UNPATCHED, Measurement
from benchmark.speed.figures import (
    NOT_MEASURED,
    Figure,
    gibibytes,
    hit_rate,
    read_seconds,
    token_seconds,
    total_seconds,
)

COLUMNS: dict[str, Figure] = {
    "read s": read_seconds,
    "read CPU s": lambda result: read_seconds(result, "cpu_seconds"),
    "read tokens/s": lambda result: result.length / read_seconds(result),
    "decode ms": lambda result: 1000 * token_seconds(result),
    "decode CPU ms": lambda result: 1000 * token_seconds(result, "cpu_seconds"),
    "peak host GiB": lambda result: gibibytes(result.details["peak_host_bytes"]),
    "peak GPU GiB": lambda result: gibibytes(result.details["peak_device_bytes"]),
    "device cache GiB": lambda result: gibibytes(result.details.get("cache", {}).get("device_bytes")),
    "hit rate": hit_rate,
}
PHASES: dict[str, Figure] = {"read": read_seconds, "decode": token_seconds, "both": total_seconds}


def tables(results: Sequence[Measurement]) -> str:
    done = [result for result in results if not result.error]
    figures = {name: [figure(result) for result in done] for name, figure in COLUMNS.items()}
    ratios = {}
    for phase, seconds in PHASES.items():
        ratios[f"{phase}: speed / unpatched"] = [_best(done, r, UNPATCHED, seconds) / seconds(r) for r in done]
    for phase, seconds in PHASES.items():
        ratios[f"{phase}: time / floor"] = [seconds(r) / _best(done, r, FLOOR, seconds) for r in done]
    failures = [f"{r.label} failed at {r.length} tokens: {r.error}" for r in results if r.error]
    return "\n\n".join(filter(None, [_table(done, figures), _table(done, ratios), *failures]))


def _best(results: Sequence[Measurement], beside: Measurement, reference: str, seconds: Figure) -> float:
    """The least time of the reference, over its dtypes. With several configs, the floor is that of the first."""
    times = [seconds(r) for r in results if r.length == beside.length and r.label.split()[0] == reference]
    return min((time for time in times if not math.isnan(time)), default=NOT_MEASURED)


def _table(results: Sequence[Measurement], columns: dict[str, list[float]]) -> str:
    filled = {name: values for name, values in columns.items() if not all(map(math.isnan, values))}
    rows = [
        [str(result.length), result.label, result.details["dtype"], *(_number(values[n]) for values in filled.values())]
        for n, result in enumerate(results)
    ]
    return markdown_table(["tokens", "contender", "dtype", *filled], rows) if filled else ""


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
