"""One pass of the stock decoder. Its chunk may hold steps of several rows, end to end."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from infllm_plus.hf.batch import Job
from infllm_plus.hf.finite import sample
from infllm_plus.hf.installed import Patch
from infllm_plus.methods.row import Row
from infllm_plus.methods.schedule import join_steps
from infllm_plus.methods.step import Step
from infllm_plus.ops.partial import Scoring
from infllm_plus.retrieval.heads import Queries

Part = tuple[Job, list[Step]]


class Pass:
    def __init__(self, patch: Patch, parts: list[Part]) -> None:
        self.parts = parts
        self.layers_seen = 0
        self.is_reversible = True  # Not while a layer holds only a part of the pass.
        self.samples: list[Tensor] | None = None  # Each layer adds its own, if there is a list.
        self._patch = patch

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if self.samples is not None:
            self.samples.append(sample(keys, values))
        scoring = self._patch.with_slopes(scoring, queries)
        if not queries.dtype == keys.dtype == values.dtype:  # Norms under autocast return float32.
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        device, self.is_reversible = queries.device.type, False
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            output = self._attend_steps(layer, queries, keys, values, scoring)
        self.layers_seen, self.is_reversible = self.layers_seen + 1, True
        return output

    def _attend_steps(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        first = 0
        for row, step in self._joined:
            if step.ballots is not None and layer in row.setup.layers_with_queries(step.start):
                step.ballots[layer] = Queries(queries[:, first : first + step.count].clone(), scoring.scale)
            first += step.count
        if len(self._joined) == 1:
            ((row, step),) = self._joined
            result = row.layers[layer].attend(step, queries, keys, values, scoring)
            return result.transpose(0, 1).contiguous().type_as(queries)
        output, first = queries.new_empty(queries.shape[1], queries.shape[0], queries.shape[2]), 0
        for row, step in self._joined:
            own = slice(first, first + step.count)
            result = row.layers[layer].attend(step, queries[:, own], keys[:, own], values[:, own], scoring)
            output[own] = result.transpose(0, 1)
            first = own.stop
        return output

    @cached_property
    def _joined(self) -> list[tuple[Row, Step]]:
        return [(job.row, step) for job, steps in self.parts for step in join_steps(job.row.setup, steps)]

    @property
    def tokens(self) -> int:
        return sum(steps[-1].stop - steps[0].start for _, steps in self.parts)

    def split(self, most_tokens: int) -> list["Pass"]:
        """The same work in smaller passes. A step stays whole wherever a cut would change the output."""
        if self.tokens <= most_tokens:
            return [self]
        pieces: list[Pass] = []
        for job, steps in self.parts:
            for step in (piece for whole in steps for piece in self._cut(whole, most_tokens)):
                if not pieces or pieces[-1].tokens + step.count > most_tokens:
                    pieces.append(Pass(self._patch, []))
                parts = pieces[-1].parts
                if not parts or parts[-1][0] is not job:
                    parts.append((job, []))
                parts[-1][1].append(step)
        return pieces

    def _cut(self, step: Step, most_tokens: int) -> list[Step]:
        if step.ballots is not None or (step.stop > self._patch.sizes.n_local and self._patch.config.type != "origin"):
            return [replace(step, _tables={})]  # So that its tables go with the smaller pass.
        starts = range(step.start, step.stop, most_tokens)
        return [
            Step(step.call, start, min(most_tokens, step.stop - start), step.reach, step.choice) for start in starts
        ]

    def positions(self, device: torch.device) -> Tensor:
        """For a model that uses positions outside its rotation. They stay within what one step can attend to."""
        runs = [torch.arange(steps[0].start, steps[-1].stop, device=device) for _, steps in self.parts]
        positions = torch.cat(runs)
        return positions if self._patch.config.type == "origin" else positions.clamp_(max=self._patch.sizes.span - 1)


def passes(patch: Patch, schedules: list[tuple[Job, Iterator[list[Step]]]]) -> Iterator[Pass]:
    """Pack the rows' chunks into passes of at most `chunk_size` tokens. Each must run before the next is asked for."""
    while schedules:
        parts: list[Part] = []
        unfinished, tokens = [], 0
        for job, schedule in schedules:
            steps = next(schedule, None)
            if steps is None:
                continue
            unfinished.append((job, schedule))
            count = steps[-1].stop - steps[0].start
            if parts and tokens + count > patch.sizes.chunk_size:
                yield Pass(patch, parts)
                parts, tokens = [], 0
            parts.append((job, steps))
            tokens += count
        if parts:
            yield Pass(patch, parts)
        schedules = unfinished
