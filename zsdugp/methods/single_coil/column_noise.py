"""The noise variance along the readout. Narrowband interference raises it in one image column."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.calibration.noise import find_outer_lines
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import to_image


@dataclass(frozen=True)
class ColumnNoiseConstants:
    """All values are empirical, and dimensionless unless a unit is given."""

    pixel_fraction: float = 0.5  # of each column: the pixels with the least high-pass power around them
    smoothing_radius: int = 3  # columns
    interference_ratio: float = 2.5  # a column above this multiple of the local median is exempt from smoothing
    # At a high SNR, texture and ringing bias the estimate upward. So above this multiple of the nominal variance, only
    # the excess over this fraction of the column's power counts.
    max_uncorrected_variance: float = 4
    texture_fraction: float = 0.03


CONSTANTS = ColumnNoiseConstants()


def estimate_column_noise(kspace: Tensor, mask: Tensor) -> Tensor:
    """Return the noise variance (slice, 1, 1, 1, x) of each image column, which is at least 1.

    Args:
        kspace: (slice, contrast, z, y, x), in units of the nominal noise standard deviation.
        mask: boolean (contrast, z, y, x), on the CPU. Only its outer lines are used.
    """
    outer_mask = mask & find_outer_lines(mask)[..., None]
    outer_fraction = upload_tensor(outer_mask.float().mean((1, 2, 3), keepdim=True).clamp_min(1e-6), kspace.device)
    power = compute_power(to_image(kspace * upload_tensor(outer_mask, kspace.device))) / outer_fraction
    # Pixels are ranked by the adjacent columns, since ranking by their own power would bias the estimate downward.
    adjacent_power = _stack_shifts(_stack_shifts(power, -1, (-2, -1, 1, 2)).sum(0), -2, range(-4, 5)).sum(0)
    adjacent_power = adjacent_power.flatten(1, 3)
    pixel_count = max(1, int(CONSTANTS.pixel_fraction * adjacent_power.shape[1]))
    variance = power.flatten(1, 3).gather(1, adjacent_power.topk(pixel_count, 1, largest=False).indices).mean(1)

    texture = CONSTANTS.texture_fraction * compute_power(to_image(kspace, (-1,))).mean((1, 2, 3))
    variance = torch.minimum(variance, CONSTANTS.max_uncorrected_variance + (variance - texture).clamp_min(0))

    shifts = range(-CONSTANTS.smoothing_radius, CONSTANTS.smoothing_radius + 1)
    median = _stack_shifts(variance, -1, shifts).sort(0).values[CONSTANTS.smoothing_radius]
    is_interference = variance > CONSTANTS.interference_ratio * median
    smoothed = _stack_shifts(torch.where(is_interference, median, variance), -1, shifts).mean(0)
    return torch.where(is_interference, variance, smoothed).clamp_min(1)[:, None, None, None]


def _stack_shifts(array: Tensor, axis: int, shifts: range | tuple[int, ...]) -> Tensor:
    return torch.stack([array.roll(shift, axis) for shift in shifts])
