"""From the time of each turn to the figures that are reported. Each is a median over the repeats."""

from collections.abc import Callable
from statistics import fmean, median

from benchmark.speed.contenders import Measurement

Figure = Callable[[Measurement], float]
NOT_MEASURED = float("nan")


def read_seconds(result: Measurement, clock: str = "wall_seconds") -> float:
    return median(sum(getattr(timing, clock)) for timing in result.reading) or NOT_MEASURED


def token_seconds(result: Measurement, clock: str = "wall_seconds") -> float:
    """A mean over the tokens, so that the occasional slow one, such as a renewal, counts."""
    return median(fmean(getattr(timing, clock)) for timing in result.decoding)


def total_seconds(result: Measurement) -> float:
    return read_seconds(result) + token_seconds(result) * len(result.decoding[0].wall_seconds)


def hit_rate(result: Measurement) -> float:
    cache = result.details.get("cache", {})
    fetches = cache.get("hits", 0) + cache.get("misses", 0)
    return cache["hits"] / fetches if fetches else NOT_MEASURED


def gibibytes(count: int | None) -> float:
    return NOT_MEASURED if count is None else count / 2**30
