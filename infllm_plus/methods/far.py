"""Attention to far keys, which all stand at one distance from their query."""

from torch import Tensor

from infllm_plus.ops.backends import Backend
from infllm_plus.ops.partial import Band, Partial, Scoring


def attend_at_distance(
    backend: Backend, queries: Tensor, keys: Tensor, values: Tensor, band: Band, scoring: Scoring, distance: int
) -> Partial:
    """The queries come rotated for `distance`. Under ALiBi one distance is one bias for the whole group."""
    if scoring.slopes is None:
        return backend.attend(queries, keys, values, band, scoring)
    output, lse = backend.attend(queries, keys, values, band, scoring._replace(slopes=None))
    return Partial(output, lse - scoring.slopes[:, None] * distance)
