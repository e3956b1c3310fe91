"""The tables of a run."""

import math
from collections.abc import Sequence

from benchmark.markdown import markdown_table, markdown_text
from benchmark.speed.contenders import FLOOR, UNPATCHED, Measurement
from benchmark.speed.figures import (
    Figure,
    answer_seconds,
    gibibytes,
    hit_rate,
    least,
    read_seconds,
    token_seconds,
    total_seconds,
)
from benchmark.speed.outcomes import list_item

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
        ratios[f"{phase}: speed / unpatched"] = [best_seconds(done, r, UNPATCHED, seconds) / seconds(r) for r in done]
    for phase, seconds in PHASES.items():
        ratios[f"{phase}: time / floor"] = [seconds(r) / best_seconds(done, r, FLOOR, seconds) for r in done]
    failures = [f"{markdown_text(r.label)} failed at {r.length} tokens: {r.error}" for r in results if r.error]
    notes = [
        f"{markdown_text(r.label)} at {r.length} tokens: {'; '.join(found)}." for r in done if (found := _notes(r))
    ]
    return "\n\n".join(filter(None, [_table(done, figures), _table(done, ratios), *notes, *failures]))


def outcome(result: Measurement) -> str:
    """An item of a Markdown list, for a contender that has just ended."""
    found = []
    if result.reading and not math.isnan(read_seconds(result)):
        found.append(f"read in {show_number(read_seconds(result))} s")
    if not result.error:
        found.append(f"{show_number(COLUMNS['decode ms'](result))} ms a decoded token")
        if not math.isnan(peak := COLUMNS["peak GPU GiB"](result)):
            found.append(f"{show_number(peak)} GiB on the GPU")
    said = "; ".join([*found, *([result.error] if result.error else _notes(result))])
    return list_item(
        f"{markdown_text(result.label)} at {result.length} tokens", not result.error, result.seconds, said, result.stack
    )


def _notes(result: Measurement) -> list[str]:
    """What the figures alone do not show."""
    notes = [f"{phase} with {kernel}" for phase, kernel in result.details.get("attention", {}).items()]
    decoded = min(len(timing.wall_seconds) for timing in result.decoding)
    if "cache" in result.details and math.isnan(read_seconds(result)):
        notes.append(f"its cache ended at only {result.details['cache']['tokens']} tokens")
    if decoded < (result.new_tokens or 0):
        notes.append(f"stopped after {decoded} of {result.new_tokens} new tokens")
    return notes


def best_seconds(results: Sequence[Measurement], beside: Measurement, reference: str, seconds: Figure) -> float:
    """The least time of the reference, over its dtypes. With several configs, the floor is that of the first."""
    runs = [r for r in results if r.length == beside.length and r.label.split()[0] == reference]
    if seconds is not total_seconds:
        return least(map(seconds, runs))
    # A model can change its attention kernel between reading and decoding, but not its dtype.
    pairs = [(a, b) for a in runs for b in runs if a.details["dtype"] == b.details["dtype"]]
    return least(read_seconds(reader) + answer_seconds(decoder) for reader, decoder in pairs)


def _table(results: Sequence[Measurement], columns: dict[str, list[float]]) -> str:
    filled = {name: values for name, values in columns.items() if not all(map(math.isnan, values))}
    rows = [
        [str(result.length), result.label, result.details["dtype"], *(show_number(v[n]) for v in filled.values())]
        for n, result in enumerate(results)
    ]
    return markdown_table(["tokens", "contender", "dtype", *filled], rows) if filled else ""


def show_number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
