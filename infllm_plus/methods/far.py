"""Attention to keys beyond the window, which `inf-llm` and `infinite-lm` place at one distance from the query."""

from torch import Tensor

from infllm_plus.ops.partial import Band, Group, Scoring


def at_distance(queries: Tensor, keys: Tensor, values: Tensor, band: Band, scoring: Scoring, distance: int) -> Group:
    """The queries come rotated for `distance`. Under ALiBi, every key gets the bias `-slope * distance`."""
    if scoring.slopes is None:
        return Group(queries, keys, values, band, scoring)
    return Group(queries, keys, values, band, scoring._replace(slopes=None), scoring.slopes[:, None] * -distance)
