"""From the votes to the selected blocks, and their places in the span."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from infllm_plus.methods.step import Choice, Favourite, Lift
from infllm_plus.methods.vote import Count


def choose_blocks(votes: Tensor, topk: int) -> Choice:
    """In order of vote, the earlier on a tie, take a block and then its neighbours, up to `topk`."""
    taken: dict[int, None] = {}
    for best in torch.sort(votes, descending=True, stable=True).indices[:topk].tolist():
        taken.update(dict.fromkeys(block for block in (best, best - 1, best + 1) if 0 <= block < len(votes)))
    blocks = sorted(list(taken)[:topk])
    return Choice(tuple(blocks), tuple(votes[blocks].tolist()))


def find_favourite(count: Count, selected: Sequence[int], question_start: int) -> Favourite | None:
    """The selected block that the question agrees on most, unless it agrees more on one of the window."""
    if count.agreement is None:
        return None
    rivals = [*selected, *range(len(count.votes), len(count.agreement))]
    best = rivals[int(count.agreement[rivals].argmax())]
    return Favourite(best, question_start) if best < len(count.votes) else None


def put_best_last(choice: Choice, favourite: Favourite | None, evicted: int) -> Choice:
    """Order the runs of adjacent blocks by their highest vote, and lift the favourite's run to the question.

    A model trusts most what stands nearest.
    """
    runs: list[dict[int, float]] = []
    for block, vote in zip(choice.blocks, choice.scores, strict=True):
        if not runs or block - 1 not in runs[-1]:
            runs.append({})
        runs[-1][block] = vote
    runs.sort(key=lambda run: (favourite is not None and favourite.block in run, max(run.values())))
    lift = None
    # A run that goes on in the window is not torn from it.
    if favourite and favourite.block in runs[-1] and evicted - 1 not in runs[-1]:
        lift = Lift(len(runs[-1]), favourite.question_start)
    return Choice(tuple(chain(*runs)), tuple(chain(*(run.values() for run in runs))), lift)
