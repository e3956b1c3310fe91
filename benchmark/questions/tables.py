"""The journal as Markdown tables."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median

from benchmark.intervals import Interval, mean_interval, mean_of_intervals, paired_interval
from benchmark.journal import Record
from benchmark.markdown import markdown_table

BASELINE = "bm25"
Scores = dict[object, float]  # By the question's index, or by its set and index.


def score_table(results: Sequence[Record]) -> str:
    """A row for each set, measure and method. With several sets, their unweighted means follow, and all
    their questions pooled.
    """
    rows, sets = [], _grouped(results, "set")
    of_each_set: dict[tuple[str, str], list[tuple[Interval, Interval | None]]] = {}
    pooled: dict[tuple[str, str], Scores] = {}
    for (name,), own in sets.items():
        for measure in dict.fromkeys(measure for result in own for measure in result["scores"]):
            methods = _best_windows([result for result in own if measure in result["scores"]], measure)
            for method, (window, scores) in methods.items():
                score = mean_interval(list(scores.values()))
                gain = _gain(scores, methods[BASELINE][1]) if method != BASELINE and BASELINE in methods else None
                of_each_set.setdefault((measure, method), []).append((score, gain))
                pooled.setdefault((measure, method), {}).update({(name, n): score for n, score in scores.items()})
                rows.append([name, measure, _name(method, window), *_cells(score, gain)])
    for (measure, method), pairs in of_each_set.items():
        if len(pairs) == len(sets) > 1:
            gains = [gain for _, gain in pairs if gain]
            gain = mean_of_intervals(gains) if len(gains) == len(sets) else None
            rows.append(["mean", measure, method, *_cells(mean_of_intervals([score for score, _ in pairs]), gain)])
            scores, baseline = pooled[measure, method], pooled.get((measure, BASELINE), {})
            gain = _gain(scores, baseline) if method != BASELINE else None
            rows.append(["pooled", measure, method, *_cells(mean_interval(list(scores.values())), gain)])
    return markdown_table(["set", "measure", "method", "questions", "score (95%)", "less BM25 (95%)"], rows)


def cost_table(results: Sequence[Record], readings: Sequence[Record]) -> str:
    rows, read = [], _grouped(readings, "set", "method", "window")
    for (name, method, window), own in _grouped(results, "set", "method", "window").items():
        costs = ["", "", ""]
        if texts := read.get((name, method, window)):
            tokens, seconds, stored, index = (
                sum(text[key] for text in texts) for key in ("tokens", "seconds", "stored_bytes", "index_bytes")
            )
            costs = [f"{1000 * seconds / tokens:.3g}", f"{stored / tokens:,.0f}", f"{index / tokens:,.0f}"]
        lengths = [length for result in own if (length := result["first_passage_characters"]) is not None]
        seconds = median(result["seconds"] for result in own)
        rows.append(
            [name, _name(method, window), *costs, f"{seconds:.3g}", f"{fmean(lengths):,.0f}" if lengths else ""]
        )
    header = ["set", "method", "reading, ms a token", "bytes a token", "of them index", "s a question"]
    return markdown_table([*header, "first passage, characters"], rows)


def _best_windows(results: Sequence[Record], measure: str) -> dict[str, tuple[int | None, Scores]]:
    """Each method's scores with its best window. Choosing it in hindsight can only flatter the baselines."""
    best = {}
    for (method,), own in _grouped(results, "method").items():
        windows = [
            (window, {result["index"]: result["scores"][measure] for result in group})
            for (window,), group in _grouped(own, "window").items()
        ]
        # A window that an interrupted run left with a few lucky questions must not win.
        best[method] = max(windows, key=lambda pair: (len(pair[1]), fmean(pair[1].values())))
    return best


def _gain(scores: Scores, baseline: Scores) -> Interval | None:
    both = [index for index in scores if index in baseline]
    return paired_interval([scores[index] for index in both], [baseline[index] for index in both]) if both else None


def _cells(score: Interval, gain: Interval | None) -> list[str]:
    def percent(interval: Interval, sign: str) -> str:
        return f"{100 * interval.mean:{sign}.1f} ({100 * interval.low:{sign}.1f} to {100 * interval.high:{sign}.1f})"

    return [str(score.n), percent(score, ""), percent(gain, "+") if gain else ""]


def _name(method: str, window: int | None) -> str:
    return method if window is None else f"{method}, window {window}"


def _grouped(records: Iterable[Record], *names: str) -> dict[tuple, list[Record]]:
    groups: dict[tuple, list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record[name] for name in names), []).append(record)
    return groups
