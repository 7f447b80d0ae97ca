"""Properties of a sampling mask: resolution, acceleration and the partial Fourier side."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zsdugp.operators.extent import Extent
from zsdugp.operators.fourier import compute_outer_product, crop_or_pad, get_offsets

# Up to this fraction of interior samples may be zero through quantisation, not undersampling. Empirical.
_MAX_QUANTISED_FRACTION = 0.2


@dataclass(frozen=True)
class Sampling:
    """A boolean `mask` (contrast, z, y, x). It stays on the CPU, so that reading it never synchronises with a GPU."""

    mask: Tensor
    band_count: int = 1  # of a multiband scan: its FOV is extended along y, and its lines are this many samples apart

    @cached_property
    def extents(self) -> list[list[Extent]]:
        """The z, y and x extents of each contrast."""
        return [
            [Extent.from_mask(grid.any(other_axes).tolist()) for other_axes in ((1, 2), (0, 2), (0, 1))]
            for grid in self.mask
        ]

    @property
    def band(self) -> list[int]:
        """The smallest (z, y, x) grid that holds every contrast's resolution."""
        return [max(extent.band for extent in axis) for axis in zip(*self.extents, strict=True)]

    @cached_property
    def within_band(self) -> Sampling:
        """The sampling cropped to `band`, without the zero padding of a low-resolution scan."""
        return Sampling(crop_or_pad(self.mask, self.band))

    @cached_property
    def covered(self) -> Tensor:
        """The partial Fourier window (contrast, z, y, x)."""
        return torch.stack(
            [compute_outer_product([torch.tensor(axis.covered) for axis in axes]) for axes in self.extents]
        )

    @cached_property
    def is_accelerated(self) -> bool:
        """Whether the scan is undersampled: by skipped lines, or by a checkerboard or random pattern."""
        if any(extent.step > 1 for axes in self.extents for extent in axes):
            return True
        if not self.has_gaps:
            return False
        rows = self.mask.any(-1) if self.mask.shape[1] > 1 else self.mask
        is_interior = (rows.cumsum(-1) > 0) & (rows.flip(-1).cumsum(-1) > 0).flip(-1)
        return bool(rows.sum() < (1 - _MAX_QUANTISED_FRACTION) * is_interior.sum())

    @cached_property
    def has_gaps(self) -> bool:
        """Whether any sample inside the partial Fourier window is missing. Only then are there aliases."""
        return bool((self.mask != self.covered).any())

    @cached_property
    def central_acceleration(self) -> float:
        """The acceleration factor within the central 12 samples of each axis."""
        window = [min(size, 12) for size in self.mask.shape[-3:]]
        return float(crop_or_pad(self.covered, window).sum() / crop_or_pad(self.mask, window).sum().clamp_min(1))


def get_offsets_toward_skipped(extent: Extent) -> Tensor:
    """Return the offset (line,) of each line of `extent` from the centre, positive on the skipped side."""
    return get_offsets(extent.size) * (-1 if extent.skipped == "early" else 1)


def find_full_axes(mask: Tensor) -> list[int]:
    """Return the negative indices of the fully sampled axes of `mask` (..., z, y, x), in the order z, x, y."""
    return [axis for axis in (-3, -1, -2) if (mask.any(axis) == mask.all(axis)).all()]


def find_sampled_block(mask: Tensor, centre: tuple[int, int], max_size: int) -> tuple[slice, slice]:
    """Return the index ranges of a fully sampled rectangle of `mask` (y, x) around the index `centre`.

    Each side has at most `max_size` samples. The rectangle is empty if `centre` was not acquired.
    """
    if not mask[centre[0], centre[1]]:
        return slice(0, 0), slice(0, 0)
    bounds = [[index, index + 1] for index in centre]
    # Growing all four sides in turn keeps the block square where the sampled region is round.
    for _ in range(max_size):
        for axis, side, direction in ((0, 0, -1), (1, 0, -1), (0, 1, 1), (1, 1, 1)):
            candidate = [list(pair) for pair in bounds]
            candidate[axis][side] += direction
            start, stop = candidate[axis]
            is_in_range = start >= 0 and stop <= mask.shape[axis] and stop - start <= max_size
            if is_in_range and mask[slice(*candidate[0]), slice(*candidate[1])].all():
                bounds = candidate
    return slice(*bounds[0]), slice(*bounds[1])
