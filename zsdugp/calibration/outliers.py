"""Detection of k-space spikes, and of readouts corrupted by an interference burst.

Conjugate symmetry would copy each such outlier to the opposite side of k-space.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.operators.filters import blur_image, compute_power
from zsdugp.operators.fourier import GRID, compute_outer_product, get_offsets, orient_vector, to_image, to_kspace


@dataclass(frozen=True)
class OutlierConstants:
    """Empirical."""

    # The power of a candidate sample, and of a candidate readout, relative to that of the neighbouring lines.
    spike_ratio: float = 25
    burst_ratio: float = 4
    max_spike_fraction: float = 0.2  # of a readout's samples; with more spikes it is a burst
    neighbour_line_count: int = 7  # on each side, so that a few consecutive outliers do not mask each other
    echo_radius: int = 2  # samples: there are no candidates this close to the k-space peak or centre
    # The background magnitude is below both of these: relative to bright tissue, and to the image's 10th percentile.
    max_background_to_tissue: float = 0.25
    max_background_to_decile: float = 2.5
    min_background_fraction: float = 0.04  # of the pixels; with less, no candidate is confirmed or cleared
    # A candidate is an outlier if the background contains its stripe pattern to within this relative error,
    tolerance: float = 0.35
    # and if the candidates of its readout put at least this fraction of a uniform spread of their energy there.
    min_spread: float = 0.1


CONSTANTS = OutlierConstants()


def find_outliers(kspace: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return two masks like `kspace`: the acquired inliers, and those of them that remain outlier candidates.

    A grid phantom or a tagging pattern also has peaks in k-space. Its stripes end at the object's boundary, whereas
    those of interference continue through the background.

    Args:
        kspace: one coil (slice, contrast, z, y, x).
        mask: boolean (contrast, z, y, x), on the CPU.
    """
    is_acquired = upload_tensor(mask, kspace.device).expand(kspace.shape)
    spikes, bursts = _find_candidates(kspace, is_acquired)
    candidates = kspace * (spikes | bursts)
    background = _find_background(to_image(kspace - candidates))
    background_fraction = background.mean(GRID, keepdim=True)
    # The energy of each candidate in the background: as observed, and as expected if no other samples cancel it there.
    observed, expected = (
        (to_kspace(to_image(samples) * background) * candidates.conj()).real for samples in (kspace, candidates)
    )
    line_observed, line_expected, line_power = (
        energy.sum(-1, keepdim=True) for energy in (observed, expected, compute_power(candidates))
    )
    has_background = background_fraction > CONSTANTS.min_background_fraction
    is_testable = has_background & (line_expected > CONSTANTS.min_spread * background_fraction * line_power)
    is_spike = spikes & ((observed - expected).abs() < CONSTANTS.tolerance * expected)
    is_burst = bursts & ((line_observed - line_expected).abs() < CONSTANTS.tolerance * line_expected)
    is_inlier = is_acquired & ~((is_spike | is_burst) & is_testable)
    is_cleared = has_background & (line_observed < CONSTANTS.tolerance * background_fraction * line_power)
    return is_inlier, is_inlier & (spikes | bursts) & ~is_cleared


def _find_candidates(kspace: Tensor, is_acquired: Tensor) -> tuple[Tensor, Tensor]:
    """Return masks of the samples, and of the readouts (..., 1), with far more power than the neighbouring lines."""
    power = compute_power(kspace)
    is_peripheral = ~_find_echo_region(power, is_acquired)
    spikes = (power > CONSTANTS.spike_ratio * _compute_neighbour_level(power, is_acquired, radius=3)) & is_peripheral
    # The median over the image's columns ignores narrowband interference, which `column_noise` handles.
    line_level = compute_power(to_image(kspace * ~spikes, (-1,))).sort(-1).values[..., kspace.shape[-1] // 2, None]
    neighbour_level = _compute_neighbour_level(line_level, line_level > 0, radius=0)
    has_many_spikes = spikes.float().mean(-1, keepdim=True) > CONSTANTS.max_spike_fraction
    bursts = has_many_spikes | (line_level > CONSTANTS.burst_ratio * neighbour_level)
    return spikes, bursts & is_peripheral.all(-1, keepdim=True)


def _compute_neighbour_level(values: Tensor, is_acquired: Tensor, radius: int) -> Tensor:
    """Return the median of `values` (..., y, x) over the neighbouring lines, on the side where it is higher.

    Each line is first averaged over its acquired samples within `radius` along x.
    """
    total, count = (
        sum((array.roll(shift, -1) for shift in range(-radius, radius + 1)), torch.zeros_like(values))
        for array in (values, is_acquired.to(values.dtype))
    )
    mean = torch.where(count > 0, total / count, torch.nan)
    line_count = min(CONSTANTS.neighbour_line_count, values.shape[-2] // 2)
    sides = (torch.stack([mean.roll(side * (1 + step), -2) for step in range(line_count)]) for side in (-1, 1))
    return torch.fmax(*(_compute_nanmedian(lines) for lines in sides))


def _compute_nanmedian(values: Tensor) -> Tensor:
    """Return the median of `values` along axis 0, ignoring NaN. Unlike `nanmedian`, it is deterministic on a GPU."""
    return values.sort(0).values.gather(0, (~values.isnan()).sum(0, keepdim=True) // 2 % len(values))[0]


def _find_echo_region(power: Tensor, is_acquired: Tensor) -> Tensor:
    """Return a mask like `power` (slice, contrast, z, y, x) of the samples near the k-space peak or centre.

    The peak is that of the smoothed logarithm, where no single spike outweighs its neighbourhood.
    """
    floor = 1e-6 * power.mean(GRID, keepdim=True) + 1e-30
    peak = blur_image(torch.log1p(power / floor) * is_acquired, 1.5).flatten(2).argmax(2)[..., None, None, None]
    is_near_peak = torch.ones_like(is_acquired)
    for axis in reversed(GRID):
        size = power.shape[axis]
        index = orient_vector(axis, torch.arange(size, device=peak.device))
        is_near_peak = is_near_peak & ((index - peak % size).abs() <= CONSTANTS.echo_radius)
        peak = peak // size
    is_near_centre = [get_offsets(size, peak.device).abs() <= CONSTANTS.echo_radius for size in power.shape[-3:]]
    return is_near_peak | compute_outer_product(is_near_centre)


def _find_background(image: Tensor) -> Tensor:
    """Return 1 where `image` (slice, contrast, z, y, x) is at least two pixels from any tissue, and 0 elsewhere."""
    level = blur_image(blur_image(image, 1.0).abs(), 2.0)
    tissue = (level.pow(4).sum(GRID, keepdim=True) / level.pow(2).sum(GRID, keepdim=True).clamp_min(1e-30)).sqrt()
    decile = level.flatten(2).sort(2).values[:, :, level[0, 0].numel() // 10, None, None, None]
    threshold = torch.minimum(CONSTANTS.max_background_to_tissue * tissue, CONSTANTS.max_background_to_decile * decile)
    return (blur_image((level > threshold).float(), 1.5) < 0.1).float()
