"""The loss of a long text, summed while it is read, so that the logits of all positions never exist together."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss, pad

from infllm_plus.engine.finite import check_logits
from infllm_plus.errors import InputError

POSITIONS_AT_ONCE = 256
_IGNORED = -100


class RunningLoss:
    """`head` turns a decoder's output into logits, as only the model knows how."""

    def __init__(self, labels: Tensor, inputs: Tensor, head: Callable[[Any], Tensor], ignored: int | None) -> None:
        self._ignored = _IGNORED if ignored is None else ignored
        given = tuple(labels.shape) if isinstance(labels, Tensor) else f"a {type(labels).__name__}"
        if given != inputs.shape[:2]:
            raise InputError(
                f"labels is {given}. Pass a tensor of {tuple(inputs.shape[:2])}: one for each token of the input, "
                f"and {self._ignored} for those that do not count."
            )
        self._targets = pad(labels[:, 1:], (0, 1), value=self._ignored).cpu().long()
        self._head = head
        self._sums: list[float] = []
        self._count = 0

    @property
    def first_column(self) -> int:
        """The first column in which some row has a label to predict."""
        return int((self._targets != self._ignored).any(0).cumsum(0).eq(0).sum())

    def add(self, output_class: type, states: Tensor, rows: list[int], columns: Tensor) -> None:
        """`states` [tokens, hidden] stand at `columns` in each of `rows`."""
        for piece, piece_columns in zip(states.split(POSITIONS_AT_ONCE), columns.split(POSITIONS_AT_ONCE), strict=True):
            targets = self._targets[torch.tensor(rows, device="cpu")[:, None], piece_columns]
            if count := int((targets != self._ignored).sum()):
                logits = self._head(output_class(last_hidden_state=piece[None]))[0]
                self._check_targets(targets, logits.shape[-1])
                log_probabilities = logits.float().log_softmax(-1)
                for own in targets.to(logits.device):
                    self._sums.append(
                        float(nll_loss(log_probabilities, own, ignore_index=self._ignored, reduction="sum"))
                    )
                if not math.isfinite(sum(self._sums[-len(targets) :])):
                    check_logits(logits[:, None])
                self._count += count

    def _check_targets(self, targets: Tensor, vocabulary: int) -> None:
        """On a GPU such a label trips an assertion, after which the process cannot use the card."""
        wrong = targets[(targets != self._ignored) & ((targets < 0) | (targets >= vocabulary))]
        if len(wrong):
            raise InputError(
                f"labels holds {int(wrong[0])}. Give token ids from 0 to {vocabulary - 1}, "
                f"and {self._ignored} for those that do not count."
            )

    def mean(self, count: int | Tensor | None = None) -> Tensor:
        total = torch.tensor(sum(self._sums), dtype=torch.float32, device="cpu")
        return total / (self._count if count is None else int(count))
