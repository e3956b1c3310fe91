"""From the blocks' scores to the selected ones, and their places in the span."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor


class TopBlock(NamedTuple):
    """A question's best block, and the token before which its run is repositioned, if it is."""

    block: int
    before: int | None


class Reposition(NamedTuple):
    """The last `blocks` of a selection take positions inside the window, just before the token `before`."""

    blocks: int
    before: int


class Choice(NamedTuple):
    """A selection: block numbers in the order of the span, and the score of each."""

    blocks: tuple[int, ...]
    scores: tuple[float, ...]
    reposition: Reposition | None = None


def choose_blocks(scores: Tensor, topk: int, with_neighbours: bool = False) -> Choice:
    """Take the best blocks, the earlier on a tie, and perhaps after each its neighbours, until there are `topk`."""
    taken: dict[int, None] = {}
    for best in torch.sort(scores, descending=True, stable=True).indices[:topk].tolist():
        wanted = (best, best - 1, best + 1) if with_neighbours else (best,)
        taken.update(dict.fromkeys(block for block in wanted if 0 <= block < len(scores)))
    blocks = sorted(list(taken)[:topk])
    return Choice(tuple(blocks), tuple(scores[blocks].tolist()))


def find_top_block(scores: Tensor, selected: Sequence[int], evicted: int, before: int) -> TopBlock | None:
    """The best of the `selected` blocks, unless a block of the window, after the `evicted` ones, is better."""
    rivals = [*selected, *range(evicted, len(scores))]
    if not selected or (best := rivals[int(scores[rivals].argmax())]) >= evicted:
        return None
    goes_on_in_the_window = set(range(best, evicted)) <= set(selected)  # Moving it would tear the passage.
    return TopBlock(best, None if goes_on_in_the_window else before)


def put_best_last(choice: Choice, top: TopBlock | None) -> Choice:
    """Order the runs of adjacent blocks by their best score, and move the top block's run up to the question.

    A model trusts most what stands nearest.
    """
    runs: list[dict[int, float]] = []
    for block, score in zip(choice.blocks, choice.scores, strict=True):
        if not runs or block - 1 not in runs[-1]:
            runs.append({})
        runs[-1][block] = score
    runs.sort(key=lambda run: (top is not None and top.block in run, max(run.values())))
    moves = top is not None and top.block in runs[-1]
    reposition = Reposition(len(runs[-1]), top.before) if top and moves and top.before is not None else None
    return Choice(tuple(chain(*runs)), tuple(chain(*(run.values() for run in runs))), reposition)
