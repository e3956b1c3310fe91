"""The journal as Markdown tables."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from benchmark.intervals import mean_interval, paired_interval
from benchmark.journal import Record
from benchmark.markdown import markdown_table
from benchmark.replies import reasoning_note

Cell = tuple[str, int | None, str]


def cells_of(replies: Iterable[Record]) -> dict[Cell, dict[int, Record]]:
    """The replies by (task, length, method) and then by question. A ceiling has no length, and comes first."""
    cells: dict[Cell, dict[int, Record]] = {}
    for reply in sorted(replies, key=lambda reply: (reply["task"], reply["length"] or 0)):
        cells.setdefault((reply["task"], reply["length"], reply["method"]), {})[reply["index"]] = reply
    return cells


def recall_table(replies: Sequence[Record]) -> str:
    cells, rows = cells_of(replies), []
    for (task, length, method), own in cells.items():
        scores = [reply["score"] for reply in own.values()]
        interval = mean_interval(scores)
        selected = [reply["selected"] for reply in own.values() if reply["selected"] is not None]
        rows.append(
            [
                task,
                str(length or "short"),
                method,
                f"{sum(scores):.4g}/{len(scores)}",
                f"{100 * interval.mean:.1f} ({100 * interval.low:.0f} to {100 * interval.high:.0f})",
                *_against_ceiling(own, cells.get((task, None, "ceiling"), {}) if length else {}),
                f"{sum(selected):.3g}/{len(selected)}" if selected else "",
            ]
        )
    header = ["task", "tokens", "method", "right", "score (95%)", "of ceiling", "less ceiling (95%)", "fact selected"]
    return markdown_table(header, rows) + reasoning_note(replies)


def perplexity_table(records: Sequence[Record]) -> str:
    rows, samples = [], []
    firsts: dict[int, Record] = {}
    for record in sorted(records, key=lambda record: record["length"]):
        length, losses = record["length"], record["losses"]
        first, loss = firsts.setdefault(length, record), fmean(losses)
        change = "" if first is record else f"{loss / fmean(first['losses']) - 1:+.2%} against {first['method']}"
        positions = f"{length - len(losses)} to {length - 1}"
        rows.append([str(length), record["method"], positions, f"{loss:.4f}", f"{math.exp(min(loss, 99)):.4g}", change])
        if record["continuation"]:
            samples.append(f"    {record['method']}, {length}: {record['ending']!r} -> {record['continuation']!r}")
    table = markdown_table(["tokens", "method", "scored positions", "loss", "perplexity", "change in loss"], rows)
    return "\n\n".join([table, *samples])


def reading_table(records: Sequence[Record]) -> str:
    amounts, rows = ("device", "index", "host", "disk", "resident"), []
    for record in records:
        start = 0
        for note in record["notes"]:
            pace = [f"{1000 * note[clock] / (note['tokens'] - start):.2f}" for clock in ("seconds", "cpu_seconds")]
            sizes = [f"{note[f'{amount}_bytes'] / 2**30:.2f}" for amount in amounts]
            rows.append([record["method"], f"{start} to {note['tokens']}", *pace, *sizes])
            start = note["tokens"]
    return markdown_table(["method", "tokens", "ms a token", "CPU ms a token", *(f"{a} GiB" for a in amounts)], rows)


def _against_ceiling(own: dict[int, Record], ceiling: dict[int, Record]) -> list[str]:
    common = sorted(own.keys() & ceiling.keys())
    if not common:
        return ["", ""]
    scores, baseline = ([cell[index]["score"] for index in common] for cell in (own, ceiling))
    gap = paired_interval(scores, baseline)
    share = f"{sum(scores) / sum(baseline):.0%}" if sum(baseline) else ""
    return [share, f"{100 * gap.mean:+.1f} ({100 * gap.low:+.0f} to {100 * gap.high:+.0f})"]
