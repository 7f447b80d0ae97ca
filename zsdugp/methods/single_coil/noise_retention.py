"""The fraction of the data residual that is added back to the denoised image: the tuning value `noise_kept`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.data.problem import Problem
from zsdugp.methods.estimate import estimate_snr
from zsdugp.operators.filters import apply_ramp, blur_image, compute_power
from zsdugp.operators.solver import to_real_imag


@dataclass(frozen=True)
class RetentionConstants:
    """All values are empirical, and dimensionless unless a unit is given."""

    # The retained fractions at two SNRs. The residual holds faint texture, and its noise masks less at a high SNR.
    fractions: tuple[float, float] = (0.02, 0.8)
    snrs: tuple[float, float] = (6, 20)
    # Below these SNRs of the blurred image there is no object. All noise is retained, or its remainder would
    # resemble tissue.
    empty_snrs: tuple[float, float] = (0.32, 0.6)
    object_sigma: float = 1.5  # pixels
    # A series of this many contrasts is acquired for a parameter fit, which assumes independent noise. Its retained
    # fraction rises to 1 between these root-sum-of-squares SNRs.
    min_series_length: int = 3
    series_snrs: tuple[float, float] = (10, 17)


CONSTANTS = RetentionConstants()


def compute_noise_kept(image: Tensor, problem: Problem, smoothing: float) -> Tensor:
    """Return the fraction (slice, contrast, 1, 1, 1), from 0 to 1.

    Args:
        image: the denoised solution (slice, contrast, z, y, x), in units of the noise standard deviation.
        problem: the whitened scan.
        smoothing: the user's setting, which divides the fraction.
    """
    low, high = CONSTANTS.fractions
    fraction = low + (high - low) * apply_ramp(estimate_snr(to_real_imag(image)), *CONSTANTS.snrs)
    blurred_snr = estimate_snr(to_real_imag(blur_image(image, CONSTANTS.object_sigma)))
    empty_fraction = 1 - apply_ramp(blurred_snr * smoothing, *CONSTANTS.empty_snrs)
    fraction = torch.maximum((fraction / smoothing).clamp_max(1), empty_fraction)
    return torch.lerp(fraction, torch.ones_like(fraction), _compute_series_weight(problem))


def _compute_series_weight(problem: Problem) -> Tensor:
    """Return (slice, 1, 1, 1, 1), from 0 to 1. At 1, the measured samples are left unchanged."""
    contrast_snrs = estimate_snr(to_real_imag(problem.zero_filled / compute_power(problem.maps[:, :, 0])))
    series_snr = torch.linalg.vector_norm(contrast_snrs, dim=1, keepdim=True)
    return apply_ramp(series_snr, *CONSTANTS.series_snrs) * (len(problem.mask) >= CONSTANTS.min_series_length)
