"""From the time of each turn to the figures that are reported. Each is a median over the repeats."""

import math
from collections.abc import Callable, Iterable
from statistics import fmean, median

from benchmark.speed.contenders import Measurement

Figure = Callable[[Measurement], float]
NOT_MEASURED = float("nan")


def read_seconds(result: Measurement, clock: str = "wall_seconds") -> float:
    return median(sum(getattr(timing, clock)) for timing in result.reading) or NOT_MEASURED


def token_seconds(result: Measurement, clock: str = "wall_seconds") -> float:
    """A mean over the tokens, so that the occasional slow one, such as a renewal, counts."""
    return median(fmean(getattr(timing, clock)) for timing in result.decoding)


def answer_seconds(result: Measurement) -> float:
    """For all the tokens that were asked for, even if it was stopped early."""
    return token_seconds(result) * (result.new_tokens or len(result.decoding[0].wall_seconds))


def total_seconds(result: Measurement) -> float:
    return read_seconds(result) + answer_seconds(result)


def hit_rate(result: Measurement) -> float:
    cache = result.details.get("cache", {})
    fetches = cache.get("hits", 0) + cache.get("misses", 0)
    return cache["hits"] / fetches if fetches else NOT_MEASURED


def least(times: Iterable[float]) -> float:
    return min((time for time in times if not math.isnan(time)), default=NOT_MEASURED)


def gibibytes(count: int | None) -> float:
    return NOT_MEASURED if count is None else count / 2**30
