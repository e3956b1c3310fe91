"""A folder's scores by task and by category, and the files that store them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from benchmark.intervals import Interval, mean_interval, mean_of_intervals
from benchmark.scoring.predictions import ScoredFolder
from benchmark.scoring.scorer import Scorer
from benchmark.suites.tasks import Task
from infllm_plus.config.versions import package_versions, source_commit
from infllm_plus.files.json_files import Row, write_json

FORMAT_VERSION = 1
DETAILS_NAME = "result_details.json"
_LENGTH_BUCKETS = {"0-4k": (-math.inf, 4000), "4-8k": (4000, 8000), "8k+": (8000, math.inf)}


def summarize(rows: list[Row]) -> Row:
    """Scores run from 0 to 100, and a failed row counts as 0. Without one answered row there is no score."""
    failed = sum("error" in row for row in rows)
    summary: Row = {"score": None, "interval": None, "scored": len(rows) - failed, "failed": failed}
    summary["truncated"] = sum(row["truncated"] for row in rows)
    if cut := sum(row["reasoning_cut"] for row in rows):
        summary["reasoning_cut"] = cut
    if summary["scored"]:
        interval = mean_interval([row["score"] for row in rows])
        summary |= {"score": percent(interval.mean), "interval": [percent(interval.low), percent(interval.high)]}
    if logprobs := [row["gold_logprob"] for row in rows if row["gold_logprob"] is not None]:
        summary["gold_logprob"] = round(fmean(logprobs), 4)
    return summary


def breakdown(task: Task, rows: list[Row]) -> dict[str, list[Row]]:
    """The parts that the official scorers report, less the empty ones."""
    parts = {}
    if task.suite == "longbench_e":
        for name, (low, high) in _LENGTH_BUCKETS.items():
            parts[name] = [row for row in rows if low <= row["length"] < high]
    elif task.suite == "longbench_v2":
        for name in ("easy", "hard", "short", "medium", "long"):
            parts[name] = [row for row in rows if name in (row["difficulty"], row["length"])]
    return {name: part for name, part in parts.items() if part}


def category_means(rows: dict[Task, list[Row]]) -> dict[str, Interval]:
    answered = {task: scored for task, scored in rows.items() if any("error" not in row for row in scored)}
    return by_category({task: mean_interval([row["score"] for row in own]) for task, own in answered.items()}, rows)


def by_category(intervals: dict[Task, Interval], tasks: Iterable[Task]) -> dict[str, Interval]:
    """As on LongBench's leaderboard: tasks within a category, then categories, for each language of `tasks` apart.

    InfiniteBench's average is over its tasks.
    """
    boards: dict[str, dict[str, list[Interval]]] = defaultdict(lambda: defaultdict(list))
    present = {language for task in tasks if task.suite == "longbench" for language in task.languages[:1]}
    for task, interval in intervals.items():
        if task.suite == "longbench_v2":
            continue
        names = [f"longbench {language}" for language in task.languages if language in present]
        for board in names if task.suite == "longbench" else [task.suite]:
            boards[board][task.category].append(interval)
    means: dict[str, Interval] = {}
    for board, categories in boards.items():
        own = {name: mean_of_intervals(members) for name, members in categories.items()}
        by_task = [member for members in categories.values() for member in members]
        own["average"] = mean_of_intervals(by_task if board == "infinitebench" else list(own.values()))
        means |= {f"{board}: {name}": mean for name, mean in own.items()}
    return means


def store_results(folder: ScoredFolder, scorer: Scorer) -> None:
    tasks = {
        task.name: summarize(rows)
        | {"missing": folder.missing(task), "metric": task.metric, "scorer": scorer.describe(task)}
        | {"parts": {name: summarize(part) for name, part in breakdown(task, rows).items()}}
        for task, rows in folder.rows.items()
    }
    means = category_means(folder.rows)
    details = {
        "format": FORMAT_VERSION,
        "tasks": tasks,
        "categories": {name: percent(mean.mean) for name, mean in means.items()},
        "category_intervals": {name: [percent(mean.low), percent(mean.high)] for name, mean in means.items()},
        "scorer_versions": package_versions(["rouge", "rouge-score", "jieba", "scipy"]),
        "scorer_commit": source_commit(),
        "run": folder.record,
    }
    write_json(folder.path / DETAILS_NAME, details)
    write_json(folder.path / "result.json", {name: task["score"] for name, task in tasks.items() if task["scored"]})


def percent(share: float) -> float:
    return round(100 * share, 2)
