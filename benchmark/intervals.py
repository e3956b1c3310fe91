"""95% confidence intervals that stay honest when the sample is small or all of its values agree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

TAIL = 0.025
Bounds = tuple[float, float]


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float
    n: int

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def mean_interval(values: Sequence[float], bounds: Bounds | None = (0.0, 1.0)) -> Interval:
    """The mean of `values`, which lie within `bounds`. Pass None for a quantity without bounds.

    Hits and misses get Clopper and Pearson's exact interval, and unbounded values Student's. Other bounded values
    get Student's with one imagined value at the bound on each side, since a small sample often lacks its rare values.
    """
    mean, n = fmean(values), len(values)
    if bounds is None:
        return Interval(mean, *_student(values), n)
    floor, ceiling = bounds
    if min(values) < floor or max(values) > ceiling:
        raise ValueError(f"The values must lie within {bounds}.")
    if set(values) <= {floor, ceiling}:
        from scipy import stats  # Slow to import.

        exact = stats.binomtest(sum(value == ceiling for value in values), n).proportion_ci(1 - 2 * TAIL)
        low, high = (floor + (ceiling - floor) * float(share) for share in exact)
    else:
        low, high = _student([*values, floor])[0], _student([*values, ceiling])[1]
    return Interval(mean, max(low, floor), min(high, ceiling), n)


def paired_interval(values: Sequence[float], baseline: Sequence[float], bounds: Bounds | None = (0.0, 1.0)) -> Interval:
    """The mean of `values[i] - baseline[i]`. `bounds` are those of the values, not of their differences."""
    differences = [value - base for value, base in zip(values, baseline, strict=True)]
    if bounds is None:
        return mean_interval(differences, None)
    width = bounds[1] - bounds[0]
    return mean_interval(differences, (-width, width))


def mean_of_intervals(intervals: Sequence[Interval]) -> Interval:
    """The unweighted mean of independent estimates. On each side, their margins add as the errors of a sum do."""
    mean, count = fmean(own.mean for own in intervals), len(intervals)
    below = math.hypot(*(own.mean - own.low for own in intervals)) / count
    above = math.hypot(*(own.high - own.mean for own in intervals)) / count
    return Interval(mean, mean - below, mean + above, sum(own.n for own in intervals))


def _student(values: Sequence[float]) -> Bounds:
    from scipy import stats

    n = len(values)
    if n < 2:
        return -math.inf, math.inf
    margin = float(stats.t.ppf(1 - TAIL, n - 1)) * stdev(values) / math.sqrt(n)
    return fmean(values) - margin, fmean(values) + margin
