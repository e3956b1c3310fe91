"""A call's attention mask and position ids, checked against what the cache has read."""

import torch
from torch import Tensor

from infllm_plus.engine.sequence import Sequence
from infllm_plus.errors import InputError
from infllm_plus.hf.state import Padding


def new_columns(mask: Tensor | None, batch: int, width: int, past: int, paddings: list[Padding]) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        kind = f"{mask.ndim}D" if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(
            f"A patched model cannot use a {kind} attention mask. Pass the 2D one: 1 for a token, 0 for padding."
        )
    if mask.shape not in ((batch, past + width), (batch, width)):
        raise InputError(
            f"The attention mask is {tuple(mask.shape)}. Pass one of {(batch, past + width)}: "
            f"{past} columns for the cache and {width} for the input."
        )
    mask = mask.cpu().bool()
    if past and mask.shape[1] > width:
        expected = torch.ones(batch, past, dtype=torch.bool, device="cpu")
        for number, padding in enumerate(paddings):
            for run in padding:
                expected[number, run.start : run.stop] = False
        if not torch.equal(mask[:, :past], expected):
            raise InputError(
                "The attention mask differs from the one with which the cached tokens were read, and they cannot be "
                "hidden or shown afterwards. Pass that mask, extended for the new tokens: given none, generate() "
                "hides every pad token."
            )
    return mask[:, -width:]


def check_prompt_ends(last_column: Tensor) -> None:
    if not last_column.all():
        raise InputError(
            f"Row {int(last_column.int().argmin())} of the prompt is empty or ends in padding, so there is no token "
            "to go on from. Give every row some text, and tokenize with padding_side='left'."
        )


def check_positions(given: Tensor, mask: Tensor | None, sequences: list[Sequence], past: int, width: int) -> None:
    mask = torch.ones(len(sequences), width, dtype=torch.bool, device="cpu") if mask is None else mask
    by_token = torch.tensor([own.length for own in sequences], device="cpu")[:, None] + mask.cumsum(1) - 1
    by_column = torch.arange(past, past + width, device="cpu")
    if given.shape[-1] != width or not any(((given == usual) | ~mask).all() for usual in (by_token, by_column)):
        raise InputError(
            "A patched model numbers its tokens itself, and cannot follow these position_ids. "
            "Leave them out, and put separate texts in separate rows."
        )


def true_runs(flags: Tensor, offset: int) -> Padding:
    edges = (torch.nn.functional.pad(flags.int(), (1, 1)).diff().nonzero()[:, 0] + offset).tolist()
    return tuple(range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True))
