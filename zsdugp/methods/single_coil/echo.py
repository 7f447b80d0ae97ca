"""The position of the echo (the k-space peak), and the symmetrically sampled band around it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import GRID, get_offsets, get_spatial_axes, orient_vector
from zsdugp.operators.sampling import Sampling


@dataclass(frozen=True)
class Echo:
    """Both fields map an axis to an integer sample count (slice, contrast, 1, 1, 1)."""

    shifts: dict[int, Tensor]  # from the k-space centre
    symmetric_radii: dict[int, Tensor]  # of the band that was acquired on both sides of the echo

    @classmethod
    def from_kspace(cls, kspace: Tensor, sampling: Sampling, is_shared: bool) -> Echo:
        """Locate the echo of `kspace` (slice, contrast, z, y, x), which was acquired with `sampling`.

        With `is_shared`, all contrasts get the same echo, as contrasts that share a phase must.
        """
        weights = compute_power(kspace)
        if is_shared:
            weights = weights.sum(1, keepdim=True).expand(kspace.shape)
        weights = (weights / weights.amax(GRID, keepdim=True).clamp_min(1e-30)).square()
        shifts, radii = {}, {}
        for axis in get_spatial_axes(kspace.shape):
            offsets = orient_vector(axis, get_offsets(kspace.shape[axis], kspace.device))
            centroid = (weights * offsets).sum(GRID, keepdim=True) / weights.sum(GRID, keepdim=True).clamp_min(1)
            bounds = torch.tensor([[extents[axis].first, extents[axis].last] for extents in sampling.extents])
            first, last = upload_tensor(bounds.T, kspace.device)[..., None, None, None]
            shifts[axis] = centroid.round().long()
            radii[axis] = torch.minimum(shifts[axis] - first, last - shifts[axis])
        return cls(shifts, radii)

    def centre_kspace(self, array: Tensor, direction: int = 1) -> Tensor:
        """Roll `array` (slice, contrast, z, y, x) to centre the echo, which removes a linear phase from the image.

        A `direction` of -1 inverts the roll.
        """
        for axis, shift in self.shifts.items():
            size = array.shape[axis]
            source = (orient_vector(axis, torch.arange(size, device=array.device)) + direction * shift) % size
            array = array.gather(axis, source.expand(array.shape))
        return array
