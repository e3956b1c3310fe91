"""Scores as Markdown tables, which read well in a terminal too."""

from collections.abc import Iterator
from statistics import fmean

from benchmark.intervals import Bounds, Interval, paired_interval
from benchmark.markdown import markdown_table
from benchmark.scoring.predictions import ScoredFolder
from benchmark.scoring.summary import breakdown, by_category, category_means, percent, summarize
from benchmark.suites.tasks import Task
from infllm_plus.files.json_files import Row

POOLED = "all rows"
TaskRows = dict[Task, list[Row]]


def folder_table(folder: ScoredFolder) -> str:
    missing = {task.name: folder.missing(task) for task in folder.rows}
    missing[POOLED] = sum(missing.values())
    lines = []
    for name, rows in _lines(folder.rows):
        summary = summarize(rows)
        scores = ["", ""]
        if summary["scored"]:
            scores = [f"{summary['score']:.2f}", "{:.1f} to {:.1f}".format(*summary["interval"])]
        counts = [summary["scored"], summary["truncated"], summary["failed"], missing.get(name, "")]
        counts.append(summary.get("reasoning_cut", ""))
        logprob = f"{summary['gold_logprob']:.3f}" if "gold_logprob" in summary else ""
        lines.append([name, *scores, *map(str, counts), logprob])
    for name, mean in category_means(folder.rows).items():
        lines.append([name, f"{percent(mean.mean):.2f}", f"{percent(mean.low):.1f} to {percent(mean.high):.1f}"])
    header = ["task", "score", "95% interval", "scored", "truncated", "failed", "missing"]
    return _markdown([*header, "cut in reasoning", "gold log-prob"], lines)


def score_comparison(names: list[str], paired: list[TaskRows]) -> str:
    lines = _compare(paired, "score", (0.0, 1.0), scale=100, digits=2)
    means = [category_means(rows) for rows in paired]
    gains = [_category_gains(rows, paired[0]) for rows in paired[1:]]
    for name in means[0]:
        cells = [f"{percent(own[name].mean):.2f}" if name in own else "" for own in means]
        lines.append([name, "", *cells, *(_gain(own[name], 100, 2) if name in own else "" for own in gains)])
    return _markdown(_comparison_header(names), lines)


def logprob_comparison(names: list[str], paired: list[TaskRows]) -> str | None:
    lines = _compare(paired, "gold_logprob", None, scale=1, digits=3)
    return _markdown(_comparison_header(names), lines) if lines else None


def _compare(paired: list[TaskRows], key: str, bounds: Bounds | None, scale: int, digits: int) -> list[list[str]]:
    lines = []
    for versions in zip(*map(_lines, paired), strict=True):
        by_row = zip(*([row[key] for row in rows] for _, rows in versions), strict=True)
        complete = [values for values in by_row if None not in values]
        if not complete:
            continue
        baseline, *others = zip(*complete, strict=True)
        cells = [f"{scale * fmean(values):.{digits}f}" for values in (baseline, *others)]
        cells += [_gain(paired_interval(values, baseline, bounds), scale, digits) for values in others]
        lines.append([versions[0][0], str(len(complete)), *cells])
    return lines


def _category_gains(rows: TaskRows, baseline: TaskRows) -> dict[str, Interval]:
    """Over the tasks that have a score in both."""
    gains = {}
    for task in baseline:
        if all(any("error" not in row for row in own[task]) for own in (rows, baseline)):
            gains[task] = paired_interval(
                [row["score"] for row in rows[task]], [row["score"] for row in baseline[task]]
            )
    return by_category(gains, baseline)


def _gain(gain: Interval, scale: int, digits: int) -> str:
    mean, low, high = (f"{scale * value:+.{digits}f}" for value in (gain.mean, gain.low, gain.high))
    return f"{mean} ({low} to {high})" + ("" if gain.excludes_zero else ", within noise")


def _comparison_header(names: list[str]) -> list[str]:
    return ["task", "rows", *names, *(f"{name} minus {names[0]} (95%)" for name in names[1:])]


def _lines(rows: TaskRows) -> Iterator[tuple[str, list[Row]]]:
    for task, scored in rows.items():
        yield task.name, scored
        yield from ((f"{task.name}: {name}", part) for name, part in breakdown(task, scored).items())
    if len(rows) > 1:
        yield POOLED, [row for scored in rows.values() for row in scored]


def _markdown(header: list[str], lines: list[list[str]]) -> str:
    """Columns without a value are left out."""
    padded = [line + [""] * (len(header) - len(line)) for line in lines]
    titles, *cells = zip(*(column for column in zip(header, *padded, strict=True) if any(column[1:])), strict=True)
    return markdown_table(titles, cells)
