"""A model's own rotation, applied at positions of our choosing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

# Up to here angles are rounded to float32, as the model rounds them. Further on that would blur nearby positions.
_FLOAT32_POSITIONS = 1 << 14

Table = tuple[Tensor, Tensor]


@dataclass(eq=False)
class Rope:
    """Rotates the first `2 * len(frequencies)` channels of a head. With no frequencies it does nothing."""

    frequencies: Tensor
    magnitude: float = 1.0
    interleaved: bool = False
    _placed: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)
    _means: dict[tuple[int, torch.device], Table] = field(default_factory=dict, repr=False)

    @cached_property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def table(self, start: int, count: int, device: torch.device) -> Table:
        """Cosines and signed sines for `count` positions, each [count, width]."""
        return self.table_of_runs((start,), count, device)

    def table_of_runs(self, starts: Sequence[int], count: int, device: torch.device) -> Table:
        """The tables of `count` positions from each of `starts`, end to end."""
        worker = torch.device("cpu") if device.type == "mps" else device  # Apple GPUs have no float64.
        if worker not in self._placed:
            self._placed[worker] = self.frequencies.to(worker, torch.float64)
        runs = [torch.arange(start, start + count, dtype=torch.float64, device=worker) for start in starts]
        positions = (runs[0] if len(runs) == 1 else torch.cat(runs))[:, None]
        angles = positions * self._placed[worker]
        if min(starts) < _FLOAT32_POSITIONS:
            angles = torch.where(positions < _FLOAT32_POSITIONS, angles.float().double(), angles)
        cos, sin = ((part * self.magnitude).float().to(device) for part in (angles.cos(), angles.sin()))
        axis = -1 if self.interleaved else -2
        return torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2)

    def table_against_unrotated(self, distance: int, device: torch.device) -> Table:
        """For queries that meet unrotated keys: it carries the magnitude that the keys would have had."""
        cos, sin = self.table(distance, 1, device)
        return cos * self.magnitude, sin * self.magnitude

    def mean_table_against_unrotated(self, distances: int, device: torch.device) -> Table:
        """The mean of those tables for all distances below `distances`."""
        if (distances, device) not in self._means:
            cos, sin = (part.mean(0, keepdim=True) * self.magnitude for part in self.table(0, distances, device))
            self._means[distances, device] = cos, sin
        return self._means[distances, device]

    def rotate(self, states: Tensor, table: Table) -> Tensor:
        """Rotate `states` [heads, tokens, head_dim] in float32, and return them in their own dtype."""
        cos, sin = table
        width = cos.shape[-1]
        if width == 0:
            return states
        whole = width == states.shape[-1]
        turning = states if whole else states[..., :width]
        if self.interleaved:
            partners = turning.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partners = turning.roll(width // 2, -1)
        turned = (turning * cos).addcmul_(partners, sin)
        turned = turned if turned.dtype == states.dtype else turned.to(states.dtype)
        return turned if whole else torch.cat([turned, states[..., width:]], -1)


NO_ROTATION = Rope(torch.empty(0, device="cpu"))
