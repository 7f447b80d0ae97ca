"""K-space as its acquired readouts alone, which for an accelerated volume is many times smaller than its grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.operators.fourier import crop_or_pad

# Lines are processed in blocks of this many, which bounds the temporary memory.
BLOCK_LINE_COUNT = 1024


@dataclass(frozen=True)
class Lines:
    samples: Tensor  # (line, coil, x), centred, and zero where not measured
    is_measured: Tensor  # boolean (line, x)
    positions: Tensor  # (line, 3): the contrast, and the offsets from the k-space centre along z and y
    contrast_count: int

    @classmethod
    def from_dense(cls, kspace: Tensor, mask: Tensor) -> Lines:
        """Copy the lines of `kspace` (contrast, coil, z, y, x) that `mask` (contrast, z, y, x) touches."""
        is_acquired = mask.any(-1)
        positions = is_acquired.nonzero() - _get_origin(mask.shape[1:])
        return cls(kspace.movedim(1, 3)[is_acquired], mask[is_acquired], positions, len(mask))

    def average(self, rows: Tensor | slice = slice(None)) -> Lines:
        """Return `rows` with one line for each position: the mean of its measurements, sample by sample."""
        positions, indices = self.positions[rows].unique(dim=0, return_inverse=True)
        samples, is_measured = self.samples[rows], self.is_measured[rows]
        if len(positions) == len(samples):
            return Lines(samples, is_measured, self.positions[rows], self.contrast_count)
        counts = torch.zeros(len(positions), samples.shape[2]).index_add_(0, indices, is_measured.float())
        totals = samples.new_zeros(len(positions), *samples.shape[1:]).index_add_(0, indices, samples)
        return Lines(totals.div_(counts.clamp_min(1)[:, None]), counts > 0, positions, self.contrast_count)

    def apply_mask(self, mask: Tensor) -> None:
        """Set the samples outside `mask` (contrast, z, y, x) to zero, in place."""
        indices = (self.positions + _get_origin(mask.shape[1:])).clamp_min(0).minimum(torch.tensor(mask.shape[:3]) - 1)
        self.samples.mul_(crop_or_pad(mask[tuple(indices.T)], self.samples.shape[2:])[:, None])

    def to_dense(self, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return k-space (contrast, coil, z, y, x) and its mask (contrast, z, y, x), padded or cropped to `grid`."""
        indices = self.positions + _get_origin(grid)
        is_inside = ((indices >= 0) & (indices < torch.tensor([self.contrast_count, *grid[:2]]))).all(1)
        rows = slice(None) if is_inside.all() else is_inside  # a slice copies nothing
        index = tuple(indices[rows].T)
        kspace = self.samples.new_zeros(self.contrast_count, self.samples.shape[1], *grid)
        mask = self.is_measured.new_zeros(self.contrast_count, *grid)
        kspace.movedim(1, 3)[index] = crop_or_pad(self.samples[rows], grid[2:])
        mask[index] = crop_or_pad(self.is_measured[rows], grid[2:])
        return kspace, mask


def _get_origin(grid: Sequence[int]) -> Tensor:
    """Return the index (contrast, z, y) of the position (0, 0, 0) on `grid` (z, y, x)."""
    return torch.tensor([0, grid[0] // 2, grid[1] // 2])
