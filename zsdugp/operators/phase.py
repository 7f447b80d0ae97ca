"""Estimates of the image's smooth phase."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.backend.device import get_batch_size
from zsdugp.operators.extent import Extent
from zsdugp.operators.filters import blur_image, compute_power
from zsdugp.operators.fourier import compute_outer_product, get_offsets, to_image, to_kspace
from zsdugp.operators.sampling import Sampling


@dataclass(frozen=True)
class LocalPhaseConstants:
    """Empirical."""

    fine_sigma: float = 0.9  # pixels: the Gaussian filter of the fine phase
    deviation_sigma: float = 2.0  # pixels: the window over which its deviation is averaged
    # The fine phase has weight 1/2 where the power of its deviation is that of these two terms together.
    half_weight_power: float = 0.2  # noise variances
    half_weight_angle_rad: float = 0.1


CONSTANTS = LocalPhaseConstants()


def compute_unit_phase(array: Tensor) -> Tensor:
    """Return `array / |array|`, and 1 where `array` is zero."""
    return torch.where(array == 0, 1, array.sgn())


def estimate_windowed_phase(image: Tensor, sampling: Sampling, width: int) -> Tensor:
    """Return the unit phase of `image` after a Hamming window in k-space, as in the paper.

    Args:
        image: unaliased (slice, channel, z, y, x).
        sampling: the mask of each channel. The window is limited to its symmetric region, because an asymmetric
            window would turn edges into false phase.
        width: the full width of the window, in samples.
    """
    widths = width, width * sampling.band_count, width
    windows = [compute_outer_product([*map(_make_hamming_window, extents, widths)]) for extents in sampling.extents]
    return compute_unit_phase(to_image(to_kspace(image) * torch.stack(windows).to(image.device)))


def _make_hamming_window(extent: Extent, width: int) -> Tensor:
    radius = min(width // 2, extent.symmetric_radius)
    offsets = get_offsets(extent.size)
    return torch.where(offsets.abs() <= radius, 0.54 + 0.46 * torch.cos(math.pi * offsets / max(radius, 1)), 0)


def estimate_local_phase(image: Tensor, maps: Tensor, sigma: float) -> Tensor:
    """Return the smooth unit phase of `image` (slice, channel, z, y, x), which is in units of the noise.

    It is the phase of the coil images blurred by `sigma` pixels, and so is insensitive to roughness in the phase of
    `maps` (slice, set, coil, z, y, x). A finer estimate replaces it where the image deviates significantly.
    """
    channels = image.unflatten(1, (-1, maps.shape[1]))
    total = torch.zeros_like(channels)
    for chunk in maps[:, None].split(get_batch_size(image.device, image.numel()), dim=3):
        total += blur_image(chunk * channels[:, :, :, None], sigma).mul_(chunk.conj()).sum(3)
    smooth = compute_unit_phase(total.flatten(1, 2))
    fine = blur_image(image * smooth.conj(), CONSTANTS.fine_sigma)
    magnitude = compute_power(fine).sqrt_()
    # The local power of `fine - magnitude`.
    deviation = blur_image(2 * magnitude * (magnitude - fine.real), CONSTANTS.deviation_sigma)
    angle_power = (CONSTANTS.half_weight_angle_rad * magnitude).square()
    fine_weight = deviation / (deviation + CONSTANTS.half_weight_power + angle_power)
    return smooth * compute_unit_phase((fine - magnitude).mul_(fine_weight).add_(magnitude))
