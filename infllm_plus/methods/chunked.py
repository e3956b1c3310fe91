"""Llama 4's chunked attention: the text is cut every `window` tokens, and a token sees only its own piece."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from infllm_plus.methods.dense import DenseLayer
from infllm_plus.methods.step import Step
from infllm_plus.ops.partial import Scoring


class ChunkedLayer(DenseLayer):
    """It stores the last `window` tokens, as a sliding layer does, but sees only those of the query's own piece."""

    def attend(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        assert self._window is not None
        edges = [step.start, *range(self._first_seen(step.start) + self._window, step.stop, self._window), step.stop]
        outputs = []
        for start, stop in pairwise(edges):
            piece = replace(step, start=start, count=stop - start, cuts=())
            states = (own.narrow(1, start - step.start, piece.count) for own in (queries, keys, values))
            outputs.append(super().attend(piece, next(states), next(states), next(states), scoring))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _first_seen(self, position: int) -> int:
        assert self._window is not None
        return position - position % self._window
