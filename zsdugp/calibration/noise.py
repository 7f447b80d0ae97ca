"""Estimation of the noise covariance between coils, from a noise scan or from the image data."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from zsdugp.calibration.prewhitening import compute_covariance, compute_mean_variance, compute_whitening_matrix
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import get_offsets, to_image


@dataclass(frozen=True)
class NoiseConstants:
    """Empirical. Ratios are of powers."""

    background_fraction: float = 0.25  # of the pixels of the outer readouts, taken as noise
    # A readout whose median power exceeds that of the median readout by this ratio contains a spike.
    spike_ratio: float = 4
    # Weight of the identity in an estimate from image data. That holds some signal, which prewhitening would suppress.
    data_shrinkage: float = 0.3
    peripheral_fraction: float = 0.05  # of the acquired samples, taken as the edge of k-space
    min_peripheral_count: int = 256  # samples
    max_white_ratio: float = 1.6  # between two estimates of the same white noise
    # A noise scan is on the wrong scale if the background exceeds its power by the first ratio. Without a background,
    # the edge of k-space must exceed it by the second, which is more than signal reaches there.
    max_noise_ratio: float = 2.5
    max_signal_ratio: float = 1000
    # With fewer acquired samples than this, the background is not resolved from the object.
    min_sample_count: int = 1024


CONSTANTS = NoiseConstants()


def find_outer_lines(mask: Tensor) -> Tensor:
    """Return a mask (contrast, z, y) of the outer half of the acquired readouts of `mask` (contrast, z, y, x)."""
    is_acquired = mask.any(-1)
    along_z, along_y = (get_offsets(size) / size for size in mask.shape[1:3])
    distance = torch.hypot(along_z[:, None], along_y)
    return is_acquired & (distance >= distance.expand_as(is_acquired)[is_acquired].median())


def extract_background_samples(kspace: Tensor, mask: Tensor) -> Tensor:
    """Return nearly pure noise (slice, coil, sample): the weakest pixels along x of the outer readouts.

    `kspace` is (slice, contrast, coil, z, y, x); `mask` is (contrast, z, y, x), on the CPU.
    """
    lines = tuple(find_outer_lines(mask).nonzero().T)
    acquired_fraction = mask[lines].float().mean(-1, keepdim=True).to(kspace.device)
    readouts = kspace.transpose(1, 2)[(slice(None), slice(None), *lines)]
    profiles = to_image(readouts, (-1,)) * acquired_fraction.rsqrt()  # slice, coil, line, x

    # Samples are ranked by the adjacent lines. Ranking them by their own energy would bias the variance downward.
    energy = compute_power(profiles).sum(1, keepdim=True)
    neighbour_energy = sum((energy.roll(shift, -2) for shift in (-2, -1, 1, 2)), torch.zeros_like(energy))
    neighbour_energy = avg_pool2d(neighbour_energy, (1, 9), stride=1, padding=(0, 4), count_include_pad=False)
    median_energy = energy.sort(-1).values[..., energy.shape[-1] // 2, None]
    has_spike = (
        median_energy > CONSTANTS.spike_ratio * median_energy.sort(-2).values[:, :, median_energy.shape[-2] // 2, None]
    )
    neighbour_energy = neighbour_energy.masked_fill(has_spike, torch.inf).flatten(2)
    sample_count = max(1, int(neighbour_energy.shape[-1] * CONSTANTS.background_fraction))
    indices = neighbour_energy.topk(sample_count, largest=False).indices
    return profiles.flatten(2).gather(2, indices.expand(-1, profiles.shape[1], -1))


def extract_peripheral_samples(kspace: Tensor, mask: Tensor) -> Tensor:
    """Return the acquired samples (slice, coil, sample) with the highest spatial frequencies.

    `kspace` is (slice, contrast, coil, z, y, x); `mask` is (contrast, z, y, x), on the CPU.
    """
    along_z, along_y, along_x = ((get_offsets(size) / size).square() for size in mask.shape[1:])
    radius = (along_z[:, None, None] + along_y[:, None] + along_x).expand_as(mask)
    acquired_count = int(mask.sum())
    count = max(int(CONSTANTS.peripheral_fraction * acquired_count), CONSTANTS.min_peripheral_count)
    count = min(count, acquired_count)
    is_peripheral = mask & (radius >= radius[mask].kthvalue(acquired_count - count + 1).values)
    return kspace.transpose(1, 2)[(slice(None), slice(None), *is_peripheral.nonzero().T)]


def estimate_noise_covariance(kspace: Tensor, mask: Tensor, noise: Tensor | None, min_variance: Tensor) -> Tensor:
    """Return the covariance (slice, coil, coil) of the noise in `kspace`.

    Args:
        kspace: (slice, contrast, coil, z, y, x).
        mask: boolean (contrast, z, y, x), on the CPU.
        noise: a noise scan (slice, coil, sample), which gives the correlations. Its level is checked against `kspace`,
            because averaging, a wrong dwell time or a converter's scale factor can apply to only one of them.
        min_variance: the lower bound (slice,) of the mean variance, in the squared units of `kspace`.
    """
    from_background = compute_covariance(extract_background_samples(kspace, mask))
    from_periphery = compute_covariance(extract_peripheral_samples(kspace, mask))
    background_level, peripheral_level = compute_mean_variance(from_background), compute_mean_variance(from_periphery)
    # Both hold noise plus signal. The first has less signal, unless tissue fills the FOV.
    has_no_background = background_level > CONSTANTS.max_white_ratio * peripheral_level
    from_data = torch.where(has_no_background[:, None, None], from_periphery, from_background)
    level = compute_mean_variance(from_data)
    if noise is None:
        correlation = _shrink_covariance(from_data, CONSTANTS.data_shrinkage)
    else:
        coil_count, sample_count = noise.shape[-2:]
        from_scan = compute_covariance(noise)
        correlation = _shrink_covariance(from_scan, coil_count / (coil_count + 10 * sample_count) + 1e-3)
        has_signal = has_no_background | (int(mask.sum()) < CONSTANTS.min_sample_count)
        level = _select_noise_level(compute_mean_variance(from_scan), correlation, from_data, has_signal)
    return correlation * torch.maximum(level, min_variance)[:, None, None]


def _shrink_covariance(matrix: Tensor, shrinkage: float) -> Tensor:
    """Return `matrix` (slice, coil, coil) blended with the identity by `shrinkage`, with a mean variance of 1."""
    matrix = matrix / compute_mean_variance(matrix).clamp_min(1e-30)[:, None, None]
    matrix = (1 - shrinkage) * matrix + shrinkage * torch.eye(matrix.shape[-1], device=matrix.device)
    return matrix / compute_mean_variance(matrix)[:, None, None]


def _select_noise_level(scan_level: Tensor, correlation: Tensor, from_data: Tensor, has_signal: Tensor) -> Tensor:
    """Return the noise variance (slice,): the noise scan's `scan_level`, unless the image data contradict it.

    `correlation` is the scan's normalised covariance, and `from_data` the covariance of the weakest image samples,
    both (slice, coil, coil). `has_signal` (slice,) is true where those samples may contain signal.
    """
    transform = compute_whitening_matrix(correlation)
    variances = torch.linalg.eigvalsh(transform @ from_data @ transform.mH)
    # Noise is equal in all prewhitened coil modes, and signal concentrates in a few.
    weak_mode_level = variances[:, variances.shape[1] // 4]
    max_ratio = torch.where(has_signal, CONSTANTS.max_signal_ratio, CONSTANTS.max_noise_ratio)
    is_too_weak = weak_mode_level > scan_level * max_ratio
    level = torch.where(is_too_weak, CONSTANTS.max_white_ratio * weak_mode_level, scan_level)
    return level.minimum(compute_mean_variance(from_data))
