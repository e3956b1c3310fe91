"""One forward call on the engine: admitted, run to its end, and committed to the cache."""

from infllm_plus.engine.admission import admit, current_plan, try_to_admit
from infllm_plus.engine.engine import Engine
from infllm_plus.engine.notice import tell_span_once
from infllm_plus.engine.patch import Patch
from infllm_plus.engine.recovery import is_out_of_memory
from infllm_plus.errors import MemoryBudgetError
from infllm_plus.hf.gathered import Gathered
from infllm_plus.hf.jobs import Job, Request, commit, make_call, separate_sequences, workload
from infllm_plus.hf.state import Admitted, BatchState
from infllm_plus.models.placement import placement_of

_TOKENS_ADMITTED_AHEAD = 64


def run_jobs(patch: Patch, state: BatchState, jobs: list[Job], request: Request, width: int) -> Gathered:
    _admit(patch, state, jobs, request, width)
    most_tokens = min(state.admitted.chunk, state.largest_chunk or state.admitted.chunk)
    engine, calls = Engine(patch, most_tokens, request.every_layer), [make_call(state, job, request) for job in jobs]
    try:
        for job, call in zip(jobs, calls, strict=True):
            engine.prepare(job.sequence, call)
        separate_sequences(jobs)
        gathered = Gathered(jobs, width, request)
        with state.changing():
            for job, call in zip(jobs, calls, strict=True):
                engine.add(job.sequence, call, job.inputs)
            while engine.scheduler.running and not any(job.sequence.error for job in jobs):
                gathered.add(engine.step())
            for job in jobs:  # The caller wants all rows or none.
                if job.sequence.error:
                    raise job.sequence.error
            commit(state, jobs, width)
            state.placement = placement_of(patch.decoder)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryBudgetError(
            "Memory ran out although the plan allowed this call, so something else is using it. Free that, or "
            "set device_memory and host_memory to what is really there, and start from a new cache or a fork.\n"
            f"{current_plan(patch, state.setup, workload(state, jobs, request, width), state.sequences)}"
        ) from error
    if engine.scheduler.most_tokens < most_tokens:
        state.largest_chunk = engine.scheduler.most_tokens
    return gathered


def _admit(patch: Patch, state: BatchState, jobs: list[Job], request: Request, width: int) -> None:
    """Check the call against the budgets. Decoding is checked for 64 tokens at once, since planning takes time."""
    end, rows, held = state.columns + width, sum(len(job.numbers) for job in jobs), state.sequences
    ahead = _TOKENS_ADMITTED_AHEAD if width == 1 or state.is_generating else 0
    if ahead and end <= state.admitted.columns and rows == state.admitted.rows:
        return
    if ahead and (chunk := try_to_admit(patch, state.setup, workload(state, jobs, request, width, ahead), held)):
        state.admitted = Admitted(end + ahead, rows, chunk)
        tell_span_once(patch, workload(state, jobs, request, width).tokens)
    else:
        state.admitted = Admitted(end, rows, admit(patch, state.setup, workload(state, jobs, request, width), held))
