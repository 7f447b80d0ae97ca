"""Real volumes with positions in the patient's coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample


@dataclass(frozen=True)
class Volume:
    values: Tensor  # (z, y, x)
    origin: Tensor  # (3,): the position of voxel (0, 0, 0), in mm
    steps: Tensor  # (3, 3): the voxel step along z, y and x as rows, in mm

    @classmethod
    def from_centre(cls, values: Tensor, centre: Tensor, steps: Tensor) -> Volume:
        """Return the volume whose voxel `n // 2` is at the position `centre` (3,)."""
        return cls(values, centre - (torch.tensor(values.shape) // 2).float() @ steps, steps)

    def compute_positions(self, shape: Sequence[int] | None = None) -> Tensor:
        """Return the positions (z, y, x, 3) of the voxels, or of a grid of `shape` with the same corners."""
        sizes = zip(self.values.shape, shape or self.values.shape, strict=True)
        indices = torch.meshgrid([torch.linspace(0, size - 1, count) for size, count in sizes], indexing="ij")
        return self.origin + torch.stack(indices, -1) @ self.steps

    def sample_values(self, positions: Tensor, padding_mode: str = "border") -> Tensor:
        """Return the values (z, y, x) at `positions` (z, y, x, 3), as `grid_sample` does with `padding_mode`."""
        indices = (positions - self.origin) @ torch.linalg.inv(self.steps)
        coordinates = ((2 * indices + 1) / torch.tensor(self.values.shape) - 1).flip(-1)
        values = grid_sample(self.values[None, None], coordinates[None], padding_mode=padding_mode, align_corners=False)
        return values[0, 0]
