"""Phase alignment, outlier rejection and noise estimation across the repeats of one scan."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zsdugp.calibration.shots.alignment import align_repeats
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.operators.filters import compute_peak_component, compute_power
from zsdugp.operators.fourier import crop_or_pad, orient_vector
from zsdugp.operators.phase import compute_unit_phase

_VOLUME_AXES = (-4, -3, -2, -1)  # (coil, z, y, x)


@dataclass(frozen=True)
class RepeatConstants:
    """Empirical. The difference power is the median power of the differences between consecutive repeats."""

    # A sample or a readout is an outlier if its power is this multiple of that of every other repeat,
    outlier_ratio: float = 4
    # and this multiple of the difference power.
    min_sample_power: float = 16
    min_readout_power: float = 3
    # Outliers are rejected only with this many repeats, and with a k-space peak of this multiple of the difference
    # power in at least two of them.
    min_average_count: int = 3
    min_peak_power: float = 30
    # Repeats that differ by less than this fraction of the signal norm are copies, and give no noise estimate.
    min_relative_difference: float = 1e-5


CONSTANTS = RepeatConstants()


def apply_repeats(kspace: KSpace, repeats: Tensor, settings: Settings, has_noise_scan: bool) -> KSpace:
    """Return `kspace` with its mean corrected, and with the noise that the differences of its repeats show.

    Args:
        kspace: the uncorrected mean of `repeats`.
        repeats: (repeat, *kspace.shape).
        settings: a method without corrections keeps the uncorrected mean.
        has_noise_scan: if false, the noise realisation becomes `KSpace.noise`.
    """
    if len(repeats) < 2:
        return kspace
    repeats = repeats * kspace.mask[:, :, None]
    correction, noise_realisation = compare_repeats(align_repeats(repeats, kspace.calibration), repeats.mean(0))
    if not has_noise_scan and noise_realisation is not None:
        kspace = replace(kspace, noise=_get_acquired_samples(noise_realisation, kspace.mask))
    samples = kspace.samples if settings.method_record.is_uncorrected else kspace.samples + correction
    return replace(kspace, samples=samples, noise_realisation=noise_realisation)


def _get_acquired_samples(kspace: Tensor, mask: Tensor) -> Tensor:
    """Return the samples (slice, coil, sample) of `kspace` in `mask`, with the same count in each slice."""
    samples = [volume.transpose(0, 1)[:, is_acquired] for volume, is_acquired in zip(kspace, mask, strict=True)]
    sample_count = min(volume.shape[1] for volume in samples if volume.numel())
    return torch.stack([crop_or_pad(volume, (sample_count,)) for volume in samples])


def compare_repeats(repeats: Tensor, uncorrected_mean: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the correction to `uncorrected_mean`, and a realisation of the corrected mean's noise.

    The phase of a permanent magnet drifts between repeats, and a spike affects only one of them.

    Args:
        repeats: (repeat, volume, contrast, coil, z, y, x), with their phase maps removed.
        uncorrected_mean: their mean before that removal. Both results have its shape and units.
    """
    scale = compute_peak_component(repeats)
    repeats, uncorrected_mean = repeats / scale, uncorrected_mean / scale
    aligned = repeats
    # The first pass starts from a single repeat, since opposite phases cancel in the mean.
    reference = repeats[compute_power(repeats).flatten(1).sum(1).argmax()]
    for _ in range(2):
        aligned = aligned * compute_unit_phase((aligned * reference.conj()).sum(_VOLUME_AXES, keepdim=True)).conj()
        reference = aligned.mean(0)
    aligned = aligned * compute_unit_phase((uncorrected_mean * reference.conj()).sum(_VOLUME_AXES, keepdim=True))

    is_kept = repeats.any(-4, keepdim=True)  # zeros were not acquired
    if len(repeats) >= CONSTANTS.min_average_count:
        is_outlier = _find_outlier_repeats(aligned, (-4,), CONSTANTS.min_sample_power)
        is_outlier = is_outlier | _find_outlier_repeats(aligned, (-4, -1), CONSTANTS.min_readout_power)
        is_kept = is_kept & ~(is_outlier & (is_kept.sum(0) >= CONSTANTS.min_average_count))
    average_count = is_kept.sum(0).clamp_min(1)
    mean = (aligned * is_kept).sum(0) / average_count
    # Weights with a sum of zero cancel the signal. They are scaled to the norm of the mean's weights.
    signs = orient_vector(-repeats.ndim, (-1.0) ** torch.arange(len(repeats))) * is_kept
    weights = (signs - signs.sum(0) / average_count) * is_kept
    noise_realisation = (weights * aligned).sum(0) * (weights.square().sum(0) * average_count).clamp_min(1).rsqrt()
    has_noise = noise_realisation.norm() > CONSTANTS.min_relative_difference * mean.norm()
    return (mean - uncorrected_mean) * scale, noise_realisation * scale if has_noise else None


def _find_outlier_repeats(repeats: Tensor, pooled_axes: tuple[int, ...], min_power: float) -> Tensor:
    """Return a mask like `repeats`, with `pooled_axes` of size 1. Only the strongest repeat can be an outlier.

    `min_power` is in units of the difference power.
    """
    power = compute_power(repeats).mean(pooled_axes, keepdim=True)
    second_power = power.topk(2, dim=0).values[1]
    differences = compute_power(repeats.diff(dim=0)).mean(pooled_axes, keepdim=True).movedim(0, -1).flatten(2)
    differences = torch.where(differences > 0, differences, torch.nan)
    difference_power = differences.nanmedian(2).values[..., None, None, None, None]
    peak = compute_power(repeats).mean(-4, keepdim=True).topk(2, dim=0).values[1].amax(_VOLUME_AXES, keepdim=True)
    has_signal = peak > CONSTANTS.min_peak_power * difference_power
    return (power > CONSTANTS.outlier_ratio * second_power) & (power > min_power * difference_power) & has_signal
