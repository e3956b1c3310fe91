"""From the votes to the selected blocks, and their places in the span."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from infllm_plus.methods.step import Choice, Favourite, Lift


def choose_blocks(votes: Tensor, topk: int) -> Choice:
    """In order of vote, the earlier on a tie, take a block and then its neighbours, up to `topk`."""
    taken: dict[int, None] = {}
    for best in torch.sort(votes, descending=True, stable=True).indices[:topk].tolist():
        taken.update(dict.fromkeys(block for block in (best, best - 1, best + 1) if 0 <= block < len(votes)))
    blocks = sorted(list(taken)[:topk])
    return Choice(tuple(blocks), tuple(votes[blocks].tolist()))


def find_favourite(agreement: Tensor, selected: Sequence[int], evicted: int, before: int) -> Favourite | None:
    """The selected block with the most agreement, unless one of the window, after the `evicted`, has more."""
    rivals = [*selected, *range(evicted, len(agreement))]
    best = rivals[int(agreement[rivals].argmax())]
    if best >= evicted:
        return None
    goes_on_in_the_window = set(range(best, evicted)) <= set(selected)  # Then a lift would tear it.
    return Favourite(best, None if goes_on_in_the_window else before)


def put_best_last(choice: Choice, favourite: Favourite | None) -> Choice:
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
    if favourite and favourite.before is not None and favourite.block in runs[-1]:
        lift = Lift(len(runs[-1]), favourite.before)
    return Choice(tuple(chain(*runs)), tuple(chain(*(run.values() for run in runs))), lift)
