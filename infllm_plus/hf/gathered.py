"""The hidden states that a call returns, collected pass by pass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from infllm_plus.hf.passes import Pass


class Gathered:
    """Hidden states for the last columns of the call. Those of padding are zero."""

    def __init__(self, batch: int, width: int, last_columns: int) -> None:
        self._shape = (batch, min(width, last_columns or width))
        self._first_column = width - self._shape[1]
        self.states: list[Any] = []

    def add(self, current: Pass, spans: list[slice], outputs: Sequence[Tensor | None]) -> None:
        if not self.states:
            self.states = [None if out is None else out.new_zeros(*self._shape, out.shape[-1]) for out in outputs]
        end = 0
        for (job, steps), span in zip(current.parts, spans, strict=True):
            end += span.stop - span.start
            first = max(span.start, job.tokens_before(self._first_column))
            if steps[0].is_trial or first >= span.stop:
                continue
            columns: Tensor | slice = slice(first - self._first_column, span.stop - self._first_column)
            if job.columns is not None:
                columns = job.columns[first : span.stop] - self._first_column
            for state, output in zip(self.states, outputs, strict=True):
                for number in job.numbers if output is not None else ():
                    state[number, columns] = output[0, end - (span.stop - first) : end]  # type: ignore[index]
