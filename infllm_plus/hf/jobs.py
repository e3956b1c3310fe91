"""From a forward call's inputs to the work for each distinct row. Padding is dropped here, and never computed."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from infllm_plus.engine.sequence import Sequence
from infllm_plus.errors import CacheError, InputError
from infllm_plus.hf.loss import POSITIONS_AT_ONCE, RunningLoss
from infllm_plus.hf.masks import check_positions, check_prompt_ends, new_columns, true_runs
from infllm_plus.hf.state import BatchState, Padding
from infllm_plus.methods.step import Call
from infllm_plus.plan.shape import Workload


@dataclass(frozen=True)
class Request:
    """What the caller of the whole model asked for."""

    mask: Tensor | None
    last_columns: int = 0  # Hidden states are needed for these only; 0 means all.
    read_only: bool = False
    score_from: int | None = None
    unknown_keywords: tuple[str, ...] = ()
    logits: int = 0  # How many positions of each row the head gets.
    has_labels: bool = False
    loss: RunningLoss | None = None  # With none, the stock model takes the loss of the logits that it returns.
    every_layer: bool = False  # Whether all hidden states are wanted.
    first_wanted: int | None = 0  # The first column whose hidden state is used. A call that only reads may have none.


@dataclass
class Job:
    """Rows of the batch that have the same past and the same new tokens, and are computed once."""

    numbers: list[int]
    sequence: Sequence
    inputs: Tensor  # Without padding.
    columns: Tensor | None  # Where each token stood, if there was padding.
    padding: Padding

    def tokens_before(self, column: int) -> int:
        if self.columns is None:
            return max(0, min(column, len(self.inputs)))
        return int((self.columns < column).sum())


def make_jobs(state: BatchState, inputs: Tensor, request: Request, position_ids: Tensor | None) -> list[Job]:
    """Check the call, and leave the cache as it was. Jobs may still share a sequence."""
    batch, width = inputs.shape[:2]
    past, generation = state.columns, state.generation
    _check_request(state, request, width)
    sequences, paddings = _sequences_for(state, batch)
    # Reading a mask would make a GPU wait at every token, and generated tokens are never padding.
    mask = None if state.is_generating else new_columns(request.mask, batch, width, past, paddings)
    if generation is not None and mask is not None:
        check_prompt_ends(mask[:, generation.prompt_end - past - 1])
    if not state.is_generating and position_ids is not None:
        check_positions(position_ids.cpu(), mask, sequences, past, width)

    jobs: list[Job] = []
    by_sequence: dict[Sequence, list[Job]] = {}
    for number, (sequence, padding) in enumerate(zip(sequences, paddings, strict=True)):
        columns, tokens = None, inputs[number]
        if mask is not None and not mask[number].all():
            columns = mask[number].nonzero()[:, 0]
            tokens, padding = tokens[columns.to(tokens.device)], padding + true_runs(~mask[number], past)
        siblings = by_sequence.setdefault(sequence, [])
        twin = next((job for job in siblings if job.padding == padding and torch.equal(job.inputs, tokens)), None)
        if twin is not None:
            twin.numbers.append(number)
        else:
            siblings.append(Job([number], sequence, tokens, columns, padding))
            jobs.append(siblings[-1])
    return jobs


def separate_sequences(jobs: list[Job]) -> None:
    """Give each job a sequence of its own."""
    taken: set[Sequence] = set()
    for job in jobs:
        if job.sequence in taken:
            job.sequence = job.sequence.fork()
        taken.add(job.sequence)


def workload(state: BatchState, jobs: list[Job], request: Request, width: int, ahead: int = 0) -> Workload:
    """The call in the planner's terms, with `ahead` more tokens for each row."""
    reads = tuple((job.sequence.length, job.sequence.length + len(job.inputs) + ahead) for job in jobs)
    question = state.generation.question_tokens if state.generation else None
    columns = min(width, request.last_columns or width)
    rows = sum(len(job.numbers) for job in jobs)
    scored = min(width, POSITIONS_AT_ONCE) if request.loss else rows * request.logits * request.has_labels
    generates = state.generation is not None
    decoded = ahead + max(call.stop - call.prompt_end for call in (make_call(state, job, request) for job in jobs))
    return Workload(
        reads, rows, (), question or 0, request.logits, columns, scored, generates, not request.read_only, decoded
    )


def make_call(state: BatchState, job: Job, request: Request) -> Call:
    count, generation, undo_from = len(job.inputs), state.generation, state.undo_from
    prompt = count
    if generation is not None:
        prompt = job.tokens_before(generation.prompt_end - state.columns)
    elif request.score_from is not None:
        prompt = job.tokens_before(request.score_from)
    # A lone token is decoded, unless generate() starts from it and would otherwise never select.
    must_select = generation is not None and (generation.question_tokens or not job.sequence.method.is_answering)
    if prompt == 1 and not request.read_only and not must_select:
        prompt = 0
    question = generation.question_tokens if generation else None
    if generation is not None and question and job.columns is not None:  # Padding is no part of a row's question.
        question = prompt - job.tokens_before(generation.prompt_end - state.columns - question)
    if undo_from is not None:
        undo_from = max(undo_from, generation.prompt_end if generation else 0) - sum(map(len, job.padding))
    return Call(
        start := job.sequence.length,
        start + prompt,
        start + count,
        is_decoding=count == 1 or state.is_generating,
        tally=state.tally,
        read_only=request.read_only,
        question_tokens=question,
        undo_from=undo_from,
        report=partial(state.report, job.numbers) if state.traces else None,
        report_queries=state.report_queries,
        final_length=start + count + (state.announced or 0),
        ends_text=state.announced == 0,
        wanted_from=None if request.first_wanted is None else start + job.tokens_before(request.first_wanted),
        is_embedded=job.inputs.ndim > 1,
        spelling=state.spelling,
        marks=state.marks,
    )


def commit(state: BatchState, jobs: list[Job], width: int) -> None:
    by_number = {number: job for job in jobs for number in job.numbers}
    state.sequences = [by_number[number].sequence for number in range(len(by_number))]
    state.padding = [by_number[number].padding for number in range(len(by_number))]
    state.columns += width


def _check_request(state: BatchState, request: Request, width: int) -> None:
    if state.generation is not None:  # generate() checks its own keywords.
        expected = state.generation.prompt_end - state.columns
        if expected > 0 and width != expected and (width < expected or state.undo_from is None):
            raise InputError(
                f"generate() was given {expected} new tokens, but {width} reached the model, so the question cannot "
                "be found. Adapters and hooks that add tokens, such as prompt tuning, are not supported: remove them."
            )
    elif request.unknown_keywords:
        raise InputError(
            f"A patched model does not take {', '.join(request.unknown_keywords)}, and will not ignore it. "
            "Check the spelling: the patch adds read_only and score_from."
        )
    if request.score_from is None:
        return
    if request.read_only:
        raise InputError("read_only and score_from exclude each other. Read in one call, and score in the next.")
    if not isinstance(request.score_from, int) or not 0 <= request.score_from <= width:
        raise InputError(
            f"score_from is {request.score_from!r}. Give a column of this call's input, from 0 to {width}."
        )


def _sequences_for(state: BatchState, batch: int) -> tuple[list[Sequence], list[Padding]]:
    if not state.columns:
        return [Sequence(state.setup)] * batch, [()] * batch
    held = len(state.sequences)
    # generate() repeats its inputs for beams and for several returned sequences, but not the cache.
    if batch != held and (state.generation is None or not held or batch % held):
        raise CacheError(
            f"The cache holds {held} rows, and the input has {batch}. "
            "Pass as many, or call cache.batch_repeat_interleave() or batch_select_indices() first."
        )
    sources = [number * held // batch for number in range(batch)]
    return [state.sequences[source] for source in sources], [state.padding[source] for source in sources]
