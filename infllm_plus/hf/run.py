"""One call's jobs on their way through the stock decoder: admitted, run pass by pass, and committed."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from infllm_plus.errors import MemoryBudgetError, UnsupportedModelError
from infllm_plus.hf.admission import admit, current_plan, shape_of, try_to_admit
from infllm_plus.hf.batch import Job, Request, commit, make_call, separate_rows, workload
from infllm_plus.hf.decoding import decode_tokens
from infllm_plus.hf.finite import Findings, check_decoded
from infllm_plus.hf.gathered import Gathered
from infllm_plus.hf.heads import find_heads
from infllm_plus.hf.installed import Patch
from infllm_plus.hf.passes import Pass, passes
from infllm_plus.hf.placement import input_device, placement_of
from infllm_plus.hf.recovery import can_take_back, is_out_of_memory, take_back
from infllm_plus.hf.seam import stock_arguments
from infllm_plus.hf.settings import tell_span_once
from infllm_plus.hf.state import Admitted, BatchState
from infllm_plus.methods.schedule import chunks, needs_heads
from infllm_plus.plan.shape import Workload

_TOKENS_ADMITTED_AHEAD = 64


class Run:
    def __init__(self, patch: Patch, state: BatchState, jobs: list[Job], request: Request, width: int) -> None:
        self._patch, self._state, self._jobs, self._request, self._width = patch, state, jobs, request, width
        self._rows = sum(len(job.numbers) for job in jobs)
        self._starts = {id(job): job.row.length for job in jobs}
        self._is_decoding = width == 1 or state.is_generating
        self._gathered = Gathered(self._rows, width, request.last_columns, request.loss)
        self._findings = Findings()

    def through(self, stock: Callable[..., Any], decoder: PreTrainedModel, input_name: str) -> Gathered:
        state, jobs = self._state, self._jobs
        self._admit()
        try:
            if state.setup.retriever.needs_calibration and any(
                needs_heads(job.row, make_call(state, job, self._request)) for job in jobs
            ):
                find_heads(self._patch, state.setup, state.admitted.chunk)
            separate_rows(jobs)
            with torch.no_grad(), state.changing():
                schedules = [(job, chunks(job.row, make_call(state, job, self._request))) for job in jobs]
                for whole in passes(self._patch, schedules):
                    self._run_in_pieces(whole, partial(self._run, stock, decoder, input_name))
                self._findings.check()
                commit(state, jobs, self._width)
                state.placement = placement_of(decoder)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise MemoryBudgetError(
                "Memory ran out although the plan allowed this call, so something else is using it. Free that, or "
                "set device_memory and host_memory to what is really there, and start from a new cache or a fork.\n"
                f"{current_plan(self._patch, state.setup, self._workload(), state.rows)}"
            ) from error
        return self._gathered

    def _admit(self) -> None:
        """Decoding is admitted for many tokens at once, so that most of its steps pay only for the first test."""
        state, end = self._state, self._state.columns + self._width
        if self._is_decoding and end <= state.admitted.columns and self._rows == state.admitted.rows:
            return
        if not self._is_decoding or not all(
            job.row.selector.state.choice and job.row.selector.state.renew_at for job in self._jobs
        ):
            check_decoded(state)
        ahead = _TOKENS_ADMITTED_AHEAD if self._is_decoding else 0
        if ahead and (chunk := try_to_admit(self._patch, state.setup, self._workload(ahead), state.rows)):
            state.admitted = Admitted(end + ahead, self._rows, chunk)
            tell_span_once(self._patch, self._workload().tokens)
        else:
            state.admitted = Admitted(end, self._rows, admit(self._patch, state.setup, self._workload(), state.rows))

    def _workload(self, ahead: int = 0) -> Workload:
        return workload(self._state, self._jobs, self._request, self._width, ahead)

    def _run_in_pieces(self, whole: Pass, run: Callable[[Pass], None]) -> None:
        state, waiting = self._state, [whole]
        while waiting:
            most_tokens = min(state.admitted.chunk, state.largest_chunk or state.admitted.chunk)
            current, *waiting[:1] = waiting[0].split(most_tokens)
            try:
                run(current)
                continue
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and (smaller := self._smaller_chunk(current))):
                    raise
            # Only here has the exception let go of the failed pass's tensors.
            take_back(current)
            warnings.warn(f"A chunk ran out of memory. Going on with chunks of {smaller} tokens.", stacklevel=1)
            state.largest_chunk = smaller
            waiting[:0] = current.split(smaller)

    def _smaller_chunk(self, failed: Pass) -> int | None:
        smaller = max(self._patch.sizes.exc_block_size, failed.tokens // 2)
        # The other ranks of a split model would be left waiting.
        possible = shape_of(self._patch).ranks == 1 and len(failed.split(smaller)) > 1 and can_take_back(failed)
        return smaller if possible else None

    def _run(self, stock: Callable[..., Any], decoder: PreTrainedModel, input_name: str, current: Pass) -> None:
        device, starts, layers = input_device(decoder), self._starts, len(self._patch.setup.layers)
        slices = [
            slice(steps[0].start - starts[id(job)], steps[-1].stop - starts[id(job)]) for job, steps in current.parts
        ]
        tokens = torch.cat([job.inputs[own] for (job, _), own in zip(current.parts, slices, strict=True)])
        inputs, current.samples = tokens[None].to(device), None if self._is_decoding else []
        if self._is_decoding and len(tokens) == len(slices) and inputs.ndim == 2 and not self._request.every_layer:
            output = decode_tokens(self._patch, stock, decoder, inputs, current)
        else:
            output = stock(**{input_name: inputs}, **stock_arguments(decoder, current, current.positions(device)))
        if current.layers_seen != layers:
            raise UnsupportedModelError(
                f"The patch took effect in {current.layers_seen} of {layers} layers. "
                "If the model was changed after it was patched, call patch_model again."
            )
        if current.samples is None:
            if any(job.row.selector.state.start == steps[0].start for job, steps in current.parts):
                check_decoded(self._state)  # A vote has just waited for the device anyway.
            self._state.unchecked = output.last_hidden_state
        else:
            # A vote or a loss would stumble over a NaN first, and could not say where it came from.
            votes = any(step.ballots is not None for _, steps in current.parts for step in steps)
            self._findings.add(output.last_hidden_state, current.samples, votes or self._request.loss is not None)
        current.is_reversible = False  # A loss that is half added cannot be taken back.
        self._gathered.add(current, slices, output)
