"""The hidden states that a call returns, collected pass by pass and put back among the padding."""

from typing import Any

import torch
from torch import Tensor

from infllm_plus.engine.sequence import Output, Sequence
from infllm_plus.hf.jobs import Job, Request


class Gathered:
    """`states` are [rows, the call's last columns, hidden]. Those of padding are zero."""

    def __init__(self, jobs: list[Job], width: int, request: Request) -> None:
        self._jobs, self._loss = {job.sequence: job for job in jobs}, request.loss
        self._shape = (sum(len(job.numbers) for job in jobs), min(width, request.last_columns or width))
        self._first_column = width - self._shape[1]
        self.states: list[Any] = []
        self.states_class: Any = None
        self._reached: set[Sequence] = set()

    @property
    def is_whole(self) -> bool:
        """Whether every row has hidden states. One that `reread` only indexed has none."""
        return all(sequence in self._reached or not len(job.inputs) for sequence, job in self._jobs.items())

    @torch.no_grad()
    def add(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._add(output)

    def _add(self, output: Output) -> None:
        job, chunk, self.states_class = self._jobs[output.sequence], output.chunk, output.states_class
        start, stop = chunk.own_inputs.start, chunk.own_inputs.stop
        self._reached.add(output.sequence)
        if not self.states:
            self.states = [None if own is None else own.new_zeros(*self._shape, own.shape[-1]) for own in output.states]
        if self._loss is not None:
            output.sequence.watch.check()  # Or the head would be blamed for a layer's NaN.
            scored = torch.arange(start, stop, device="cpu") if job.columns is None else job.columns[start:stop]
            self._loss.add(output.states_class, output.states[0], job.numbers, scored)
        if (first := max(start, job.tokens_before(self._first_column))) >= stop:
            return
        columns: Tensor | slice = slice(first - self._first_column, stop - self._first_column)
        if job.columns is not None:
            columns = job.columns[first:stop] - self._first_column
        for gathered, own in zip(self.states, output.states, strict=True):
            for number in job.numbers if own is not None else ():
                gathered[number, columns] = own[first - start :]
