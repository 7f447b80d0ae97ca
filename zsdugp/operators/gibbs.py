"""Gibbs ringing suppression by local subvoxel shifts (Kellner et al., Magn Reson Med 76, 1574, 2016).

Near an edge, some shift of the grid samples the ringing at its zero crossings. Each voxel takes the shift with the
least total variation on one of its sides, and is interpolated back from that grid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.operators.fourier import get_offsets, get_spatial_axes, orient_vector, to_image, to_kspace


@dataclass(frozen=True)
class GibbsConstants:
    shift_count: int = 10  # on each side, up to half a voxel
    window: tuple[int, ...] = (1, 2, 3)  # voxels from the centre whose differences are summed, as in the paper


CONSTANTS = GibbsConstants()


def suppress_ringing(image: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Return the complex `image` (..., z, y, x), whose voxels must have the acquired size, with less ringing.

    `axes` are negative, and by default all that are encoded.
    """
    axes = axes or get_spatial_axes(image.shape)
    # Each axis gets the part of k-space that is nearest to its own edge, since that part rings along it.
    frequencies = (
        orient_vector(axis, get_offsets(image.shape[axis], image.device) / image.shape[axis]) for axis in axes
    )
    weights = [1 / (1 + 1e-6 + torch.cos(2 * math.pi * frequency)) for frequency in frequencies]
    kspace = to_kspace(image) / sum(weights)
    parts = (_suppress_along_axis(to_image(kspace * weight), axis) for axis, weight in zip(axes, weights, strict=True))
    return sum(parts, torch.zeros_like(image))


def _suppress_along_axis(image: Tensor, axis: int) -> Tensor:
    spectrum = torch.fft.fft(image, dim=axis)
    frequencies = orient_vector(axis, torch.fft.fftfreq(image.shape[axis], device=image.device))
    best, min_variation = image, torch.full_like(image.real, math.inf)
    for step in sorted(range(-CONSTANTS.shift_count, CONSTANTS.shift_count + 1), key=abs):
        shift = step / (2 * CONSTANTS.shift_count)
        shifted = torch.fft.ifft(spectrum * torch.exp(2j * math.pi * shift * frequencies), dim=axis)
        difference = (shifted.roll(-1, axis) - shifted).abs()  # to the next voxel
        after = torch.stack([difference.roll(-distance, axis) for distance in CONSTANTS.window]).sum(0)
        variation = torch.minimum(after, after.roll(CONSTANTS.window[0] + CONSTANTS.window[-1] + 1, axis))
        restored = (1 - abs(shift)) * shifted + abs(shift) * shifted.roll(1 if shift > 0 else -1, axis)
        best, min_variation = torch.where(variation < min_variation, restored, best), min_variation.minimum(variation)
    return best
