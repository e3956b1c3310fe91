"""Cutting a row's call into steps and chunks, with the votes between them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import torch

from infllm_plus.errors import CacheError
from infllm_plus.methods.history import Term
from infllm_plus.methods.inf_llm_plus import SpanLayer
from infllm_plus.methods.row import Row
from infllm_plus.methods.selection import choose_blocks, find_favourite, put_best_last
from infllm_plus.methods.setup import Setup
from infllm_plus.methods.step import Ballot, Call, Choice, Favourite, Step, join_ballots
from infllm_plus.methods.vote import count_votes

# Among steps, `None` says that all before it must have gone through the model before the schedule can go on.
_Steps = Iterator[Step | None]
_FIRST_EARLY_RENEWAL = 2  # Tokens. After one, the vote found no more.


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
    """Refuse a prompt whose vote would need initial tokens' queries that the row did not keep."""
    if call.read_only or call.question_tokens or not (call.prompt and _must_choose(row, row.length + call.prompt)):
        return
    voting, pieces = {number for number, _ in _voting_layers(row)}, row.opening.pieces
    if any(voting - own.keys() for _, own in pieces) or not (pieces or row.length < row.setup.opening_tokens):
        raise CacheError(
            "question_first needs the initial tokens' queries, and this cache did not keep them. Read the text again "
            "with question_first and these retrieval_layers, its first tokens as a prompt and not as decoded ones."
        )


def _steps(row: Row, call: Call, start: int) -> _Steps:
    votes = row.setup.config.type == "inf-llm-plus"
    position, end = start + call.prompt, start + call.prompt + call.decoded
    if not votes:
        yield from _reading_steps(row, call, [*range(start, position, row.setup.longest_step), position], position)
    elif call.prompt:
        yield from _prompt_steps(row, call, start, position)
    while position < end:
        if position == row.history.current.renew_at:
            yield None
            _renew(row, call, position)
        step = (_step_under_selection if votes else _plain_step)(row, call, position, end)
        yield step
        position = step.stop


def _plain_step(row: Row, call: Call, start: int, end: int) -> Step:
    # inf-llm selects anew for every decoded token.
    stop = start + 1 if row.setup.config.type == "inf-llm" else min(end, start + row.setup.longest_step)
    return _decoding_step(row, call, start, stop)


def _step_under_selection(row: Row, call: Call, start: int, end: int) -> Step:
    """Decoded tokens attend together as long as each sees what it would see alone."""
    sizes, history = row.setup.sizes, row.history
    next_eviction = sizes.block_start(sizes.evicted_blocks(start) + 1) + sizes.n_local
    stop, is_voting = min(end, next_eviction, start + sizes.exc_block_size), False
    if (renew_at := history.current.renew_at) is not None:
        first_voter = _first_voter(row, renew_at)
        stop = min(stop, first_voter if start < first_voter else renew_at)
        is_voting = start >= first_voter and _must_choose(row, renew_at)
    step = _decoding_step(row, call, start, stop)
    step.choice = history.current.choice
    step.ballots = history.collect(start) if is_voting else None
    return step


def _prompt_steps(row: Row, call: Call, start: int, end: int) -> _Steps:
    history, size = row.history, row.setup.sizes.exc_block_size
    question = end if call.read_only else max(start, end - (call.question_tokens or size))
    edges = sorted({start, *range(question, start, -size), *range(end, question, -size)})
    voting = [edge for edge in edges[:-1] if edge >= question and _must_choose(row, edge)]
    reading = edges[: edges.index(voting[0]) + 1] if voting else edges

    if len(reading) > 1:
        history.begin(Term(start))
        yield from _keeping_the_opening(row, _reading_steps(row, call, reading, end))
    if voting:
        yield from _question_steps(row, call, [*voting, end])
    elif not call.read_only:
        history.begin(Term(question, renew_at=_renewal_after(row, end, end), prompt_end=end))


def _keeping_the_opening(row: Row, steps: Iterable[Step]) -> _Steps:
    for step in steps:
        step.ballots = {} if step.start < row.setup.opening_tokens else None
        yield step
        if step.ballots is not None:
            yield None
            row.opening = row.opening.extended(step.start, step.ballots)


def _question_steps(row: Row, call: Call, edges: list[int]) -> _Steps:
    """Run the question, let it vote, take it back, and run it again under the selection."""
    history, start, end = row.history, edges[0], edges[-1]
    spans = [(first, stop - first) for first, stop in pairwise(edges)]
    undoable = replace(call, undo_from=start)
    trials = [Step(undoable, *span, end, history.current.choice, ballots={}, is_trial=True) for span in spans]
    trials[-1].evicts = False
    yield None
    yield from trials
    yield None
    for layer in row.layers:
        layer.crop(start)

    boxes = [trial.ballots or {} for trial in trials]
    voters = {number: (join_ballots(box[number] for box in boxes), layer) for number, layer in _voting_layers(row)}
    fading = call.question_tokens is None
    opening_votes = fading and row.setup.opening_tokens > 0
    # Few of the initial tokens are the question, so when they vote nothing says which run to lift.
    lifts = row.setup.config.best_last and not opening_votes
    votes, agreement = count_votes(row.setup, voters.values(), start, fading, with_agreement=lifts)
    if call.report_layer_votes:
        for number, voter in voters.items():
            call.report_layer_votes(number, count_votes(row.setup, [voter], start, fading).votes)
    if opening_votes:
        votes = torch.maximum(votes, _opening_votes(row, voters, start))
    choice = choose_blocks(votes, row.setup.sizes.topk)
    favourite = None if agreement is None else find_favourite(agreement, choice.blocks, len(votes), start)
    choice = _adopt(row, call, start, choice, favourite)
    history.begin(Term(start, choice, votes, _renewal_after(row, end, end), favourite, end))
    yield from (Step(call, *span, end, choice) for span in spans)


def _opening_votes(row: Row, voters: dict[int, tuple[Ballot, SpanLayer]], start: int) -> torch.Tensor:
    first = [(own._replace(queries=row.opening.queries(number)), layer) for number, (own, layer) in voters.items()]
    return count_votes(row.setup, first, start, are_initial=True).votes


def _renew(row: Row, call: Call, position: int) -> None:
    history, choice, term = row.history, None, row.history.current
    if _must_choose(row, position):
        voters = [(history.waiting_ballot(number), layer) for number, layer in _voting_layers(row)]
        votes = count_votes(row.setup, voters, _first_voter(row, position)).votes
        if term.prompt_votes is not None:
            votes[: len(term.prompt_votes)].clamp_(min=term.prompt_votes)
        choice = _adopt(row, call, position, choose_blocks(votes, row.setup.sizes.topk), term.favourite)
    history.begin(term._replace(start=position, choice=choice, renew_at=_renewal_after(row, position, term.prompt_end)))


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


def _adopt(row: Row, call: Call, position: int, choice: Choice, favourite: Favourite | None) -> Choice:
    """Report a selection, and put it in the order of the span."""
    if call.report:
        call.report(position, None, choice.blocks, choice.scores)
    return put_best_last(choice, favourite) if row.setup.config.best_last else choice


def _must_choose(row: Row, position: int) -> bool:
    sizes = row.setup.sizes
    return 0 < sizes.topk < sizes.evicted_blocks(position)


def _renewal_after(row: Row, position: int, prompt_end: int) -> int | None:
    interval = row.setup.config.renew_every
    if row.setup.config.renew_early:  # Each time the answer has doubled.
        interval = min(interval, max(_FIRST_EARLY_RENEWAL, position - prompt_end))
    return position + interval if interval else None


def _first_voter(row: Row, renew_at: int) -> int:
    """Only tokens decoded since the last vote take part in a renewal."""
    term = row.history.current
    return max(renew_at - row.setup.config.renew_queries, term.start, term.prompt_end)


def _voting_layers(row: Row) -> Iterable[tuple[int, SpanLayer]]:
    for number, layer in enumerate(row.layers):
        if isinstance(layer, SpanLayer) and layer.index is not None:
            yield number, layer
