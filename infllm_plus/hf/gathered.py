"""The hidden states that a call returns, collected pass by pass."""

from typing import Any

import torch
from torch import Tensor

from infllm_plus.hf.loss import RunningLoss
from infllm_plus.hf.passes import Pass


class Gathered:
    """Hidden states for the last columns of the call. Those of padding are zero."""

    def __init__(self, batch: int, width: int, last_columns: int, loss: RunningLoss | None) -> None:
        self._loss = loss
        self._shape = (batch, min(width, last_columns or width))
        self._first_column = width - self._shape[1]
        self.states: list[Any] = []
        self.output_class: Any = None

    def add(self, current: Pass, slices: list[slice], result: Any) -> None:
        """`slices` say which of its job's inputs each part of the pass holds."""
        self.output_class, outputs = type(result), [result.last_hidden_state, *(result.hidden_states or ())]
        if not self.states:
            self.states = [None if out is None else out.new_zeros(*self._shape, out.shape[-1]) for out in outputs]
        end = 0
        for (job, steps), own in zip(current.parts, slices, strict=True):
            end += own.stop - own.start
            if self._loss is not None and not steps[0].is_trial:
                scored = torch.arange(own.start, own.stop, device="cpu") if job.columns is None else job.columns[own]
                self._loss.add(type(result), outputs[0][0, end - len(scored) : end], job.numbers, scored)
            first = max(own.start, job.tokens_before(self._first_column))
            if steps[0].is_trial or first >= own.stop:
                continue
            columns: Tensor | slice = slice(first - self._first_column, own.stop - self._first_column)
            if job.columns is not None:
                columns = job.columns[first : own.stop] - self._first_column
            for state, output in zip(self.states, outputs, strict=True):
                for number in job.numbers if output is not None else ():
                    state[number, columns] = output[0, end - (own.stop - first) : end]
