"""One pass of the stock decoder. Its chunk may hold steps of several rows, end to end."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from infllm_plus.hf.batch import Job
from infllm_plus.hf.installed import Patch
from infllm_plus.methods.step import Step
from infllm_plus.ops.partial import Scoring

Part = tuple[Job, list[Step]]


class Pass:
    def __init__(self, patch: Patch, parts: list[Part]) -> None:
        self.parts = parts
        self.layers_seen = 0
        self._patch = patch

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        self.layers_seen += 1
        if self._patch.slopes is not None:
            slopes = self._patch.ranks.own_heads(self._patch.slopes, len(queries))
            scoring = scoring._replace(slopes=slopes.to(queries.device))
        if not queries.dtype == keys.dtype == values.dtype:  # Norms under autocast return float32.
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        output = queries.new_empty(queries.shape[1], queries.shape[0], queries.shape[2])
        device, first = queries.device.type, 0
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            for job, steps in self.parts:
                for step in steps:
                    own = slice(first, first + step.count)
                    result = job.row.layers[layer].attend(step, queries[:, own], keys[:, own], values[:, own], scoring)
                    output[own] = result.transpose(0, 1)
                    first = own.stop
        return output

    def positions(self, device: torch.device) -> Tensor:
        """For a model that uses positions outside its rotation. They stay within what one step can attend to."""
        spans = [torch.arange(steps[0].start, steps[-1].stop, device=device) for _, steps in self.parts]
        positions = torch.cat(spans)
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
