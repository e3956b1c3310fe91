"""Cutting a row's call into steps and chunks, with the votes between them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

from infllm_plus.methods.row import Row
from infllm_plus.methods.setup import Setup
from infllm_plus.methods.step import Call, Step
from infllm_plus.retrieval.heads import join_queries

# Among steps, `None` says that all before it must have gone through the model before the schedule can go on.
_Steps = Iterator[Step | None]


def chunks(row: Row, call: Call) -> Iterator[list[Step]]:
    """Yields what goes through the model at once. The caller must run each chunk before it asks for the next."""
    start, chunk_size = row.length, row.setup.sizes.chunk_size
    chunk: list[Step] = []
    for step in _steps(row, call, start):
        if chunk and (step is None or step.stop - chunk[0].start > chunk_size):
            yield chunk
            chunk = []
        if step is not None:
            chunk.append(step)
    if chunk:
        yield chunk
    row.length = start + call.prompt + call.decoded


def join_steps(setup: Setup, steps: Iterable[Step]) -> list[Step]:
    """Join the steps of a chunk that only read. Each query still sees what it would have seen in its own step."""
    if setup.config.type == "inf-llm":  # It selects anew at every step, by the scores of the one before.
        return list(steps)
    joined: list[Step] = []
    for step in steps:
        if joined and _can_join(last := joined[-1], step):
            joined[-1] = Step(last.call, last.start, last.count + step.count, last.reach, cuts=(*last.cuts, step.start))
        else:
            joined.append(step)
    return joined


def _can_join(earlier: Step, later: Step) -> bool:
    return earlier.reach == later.reach and all(not step.choice and step.ballots is None for step in (earlier, later))


def check_opening(row: Row, call: Call) -> None:
    """Refuse a prompt whose selection would need initial tokens' queries that the row did not keep."""
    asks = call.prompt and not call.read_only and not call.question_tokens
    if asks and row.selector.must_choose(row.length + call.prompt):
        row.selector.check_initial_queries(row.length)


def needs_heads(row: Row, call: Call) -> bool:
    """Whether the call selects blocks, or evicts some that a later selection will search."""
    sizes, selector, prompt_end = row.setup.sizes, row.selector, row.length + call.prompt
    last_step = max(row.length, prompt_end - min(sizes.exc_block_size, call.question_tokens or sizes.exc_block_size))
    asks = call.prompt > 0 and not call.read_only and selector.must_choose(last_step)
    renews = call.decoded > 0 and selector.must_choose(prompt_end + call.decoded)
    return asks or renews or call.final_length > sizes.span


def _steps(row: Row, call: Call, start: int) -> _Steps:
    votes = row.setup.config.type == "inf-llm-plus"
    position, end = start + call.prompt, start + call.prompt + call.decoded
    if not votes:
        yield from _reading_steps(row, call, [*range(start, position, row.setup.longest_step), position], position)
    elif call.prompt:
        yield from _prompt_steps(row, call, start, position)
    while position < end:
        if position == row.selector.state.renew_at:
            yield None
            row.selector.renew(dict(enumerate(row.layers)), position, call.report)
        step = (_step_under_selection if votes else _plain_step)(row, call, position, end)
        yield step
        position = step.stop


def _plain_step(row: Row, call: Call, start: int, end: int) -> Step:
    # inf-llm selects anew for every decoded token.
    stop = start + 1 if row.setup.config.type == "inf-llm" else min(end, start + row.setup.longest_step)
    return _decoding_step(row, call, start, stop)


def _step_under_selection(row: Row, call: Call, start: int, end: int) -> Step:
    """Decoded tokens attend together as long as each sees what it would see alone."""
    sizes, selector = row.setup.sizes, row.selector
    next_eviction = sizes.block_start(sizes.evicted_blocks(start) + 1) + sizes.n_local
    stop, is_voting = min(end, next_eviction, start + sizes.exc_block_size), False
    if (renew_at := selector.state.renew_at) is not None and (first := selector.first_renewing_token) is not None:
        stop = min(stop, first if start < first else renew_at)
        is_voting = start >= first and selector.must_choose(renew_at)
    step = _decoding_step(row, call, start, stop)
    step.choice = selector.state.choice
    if is_voting:
        step.ballots = {}
        selector.history.add_waiting(start, step.ballots)
    return step


def _prompt_steps(row: Row, call: Call, start: int, end: int) -> _Steps:
    selector, size = row.selector, row.setup.sizes.exc_block_size
    question = end if call.read_only else max(start, end - (call.question_tokens or size))
    edges = sorted({start, *range(question, start, -size), *range(end, question, -size)})
    voting = [edge for edge in edges[:-1] if edge >= question and selector.must_choose(edge)]
    reading = edges[: edges.index(voting[0]) + 1] if voting else edges

    if len(reading) > 1:
        selector.slide(start)
        yield from _keeping_the_opening(row, _reading_steps(row, call, reading, end))
    if voting:
        yield from _question_steps(row, call, [*voting, end])
    elif not call.read_only:
        selector.slide(question, prompt_end=end)


def _keeping_the_opening(row: Row, steps: Iterable[Step]) -> _Steps:
    for step in steps:
        step.ballots = {} if step.start < row.setup.opening_tokens else None
        yield step
        if step.ballots is not None:
            yield None
            own = {layer: own.states[:, : row.setup.opening_tokens - step.start] for layer, own in step.ballots.items()}
            row.selector.initial_queries = row.selector.initial_queries.extended(step.start, own)


def _question_steps(row: Row, call: Call, edges: list[int]) -> _Steps:
    """Run the question, let it vote, take it back, and run it again under the selection."""
    selector, start, end = row.selector, edges[0], edges[-1]
    spans = [(first, stop - first) for first, stop in pairwise(edges)]
    undoable = replace(call, undo_from=start)
    trials = [Step(undoable, *span, end, selector.state.choice, ballots={}, is_trial=True) for span in spans]
    trials[-1].evicts = False
    yield None
    yield from trials
    yield None
    for layer in row.layers:
        layer.crop(start)
    boxes = [trial.ballots or {} for trial in trials]
    queries = {number: join_queries(box[number] for box in boxes) for number in row.setup.retriever.layers}
    if call.report_queries:
        call.report_queries(queries)
    selector.select(
        queries, dict(enumerate(row.layers)), range(start, end), call.question_tokens is not None, call.report
    )
    yield from (Step(call, *span, end, selector.state.choice) for span in spans)


def _reading_steps(row: Row, call: Call, edges: list[int], reach: int) -> Iterator[Step]:
    sizes, start = row.setup.sizes, edges[0]
    for stop, following in zip(edges[1:], [*edges[2:], None], strict=False):
        # Inside the window the cuts change nothing, and one large step is faster.
        is_full = following is None or following > sizes.n_local or following - start > sizes.chunk_size
        if is_full or start < row.setup.opening_tokens:  # A step with ballots cannot be cut to save memory.
            yield Step(call, start, stop - start, reach)
            start = stop


def _decoding_step(row: Row, call: Call, start: int, stop: int) -> Step:
    threshold = row.setup.rope_changes_after
    still_changing = row.setup.config.type == "origin" or start < row.setup.sizes.span
    if threshold is not None and stop > threshold and still_changing:
        stop = start + 1  # Each token has a rotation of its own there.
    return Step(call, start, stop - start, reach=stop)
