"""A Gaussian prior whose variances are estimated at each pixel from the current image."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.backend.device import prefers_few_launches
from zsdugp.methods.regularisers.patch_dct import PatchDCT
from zsdugp.operators.filters import blur_image, get_shifted_views


@dataclass(frozen=True)
class LocalPriorConstants:
    """All values are empirical, and dimensionless unless a unit is given."""

    magnitude_weight: float = 0.3
    imaginary_weight: float = 0.15
    detail_weight: float = 0.3
    # Of the inverse variance. Below 1, strong detail is still shrunk slightly, so aliases are not kept as edges.
    detail_exponent: float = 0.8
    # Minimum standard deviations: of any term relative to the noise, and of the imaginary part relative to the signal.
    noise_floor: float = 0.3
    phase_floor: float = 0.03
    # These fractions are added to a coefficient's variance: of the other complex part's, and of the mean coefficient's.
    real_imag_coupling: float = 0.3
    coefficient_coupling: float = 0.05


CONSTANTS = LocalPriorConstants()


class LocalPrior:
    """A quadratic penalty on an image whose smooth phase has been removed.

    It weights the imaginary part, the magnitude and the DCT coefficients of every patch by the inverse of their local
    power. So the phase constraint relaxes at fat, vessels and background, and smoothing preserves edges. The penalty
    is stored as a spatially varying stencil, which is cheap to apply repeatedly.

    Args:
        real_imag: the current image (slice, channel, 2, z, y, x), in units of the noise standard deviation.
        background_weight: (slice, channel, z, y, x), an additional Tikhonov weight.
        annealing_factor: 1 or more. It flattens the weights while the image still has aliases.
        prior_weight: (slice, channel, 1, 1, 1), which scales the penalties on magnitude and detail.
    """

    def __init__(
        self, real_imag: Tensor, background_weight: Tensor, annealing_factor: Tensor | float, prior_weight: Tensor
    ) -> None:
        dct, (noise_floor, _) = PatchDCT(real_imag), compute_variance_floors(annealing_factor)
        power = blur_image(dct.forward(real_imag).square_(), 1.0)  # (slice, channel, 2, coefficient, z, y, x)
        shared_variance = CONSTANTS.coefficient_coupling * power.mean((2, 3), keepdim=True) + noise_floor
        variance = power.flip(2).mul_(CONSTANTS.real_imag_coupling).add_(power).add_(shared_variance)
        weights = variance.log_().mul_(-CONSTANTS.detail_exponent).exp_()  # `pow` is slower
        overlap_count = math.prod(dct.patch_shape)  # of the patches that contain a pixel
        weights *= prior_weight[:, :, None, None] * (CONSTANTS.detail_weight / overlap_count)
        local_power = blur_image(real_imag.square().sum(2), 1.5)
        pixel_weights = compute_pixel_weights(real_imag, local_power, background_weight, annealing_factor, prior_weight)

        self._radius, self._taps = [side - 1 for side in dct.patch_shape], dct.compute_stencil(weights)
        self.diagonal = self._taps[len(self._taps) // 2].add_(pixel_weights)
        self._stacked_taps = torch.stack(self._taps) if prefers_few_launches(real_imag.device) else None

    def __call__(self, real_imag: Tensor) -> Tensor:
        """Return half the penalty's gradient at `real_imag` (slice, channel, 2, z, y, x)."""
        shifted = get_shifted_views(real_imag, self._radius, self._radius).movedim((3, 4, 5), (0, 1, 2))
        if self._stacked_taps is not None:
            return (self._stacked_taps.view(shifted.shape) * shifted).sum((0, 1, 2))
        gradient = torch.zeros_like(real_imag)
        for tap, image in zip(self._taps, (image for plane in shifted for row in plane for image in row), strict=True):
            gradient.addcmul_(tap, image)
        return gradient


def compute_variance_floors(annealing_factor: Tensor | float) -> tuple[Tensor | float, Tensor | float]:
    """Return the minimum variances at `annealing_factor`: relative to the noise power, and to the signal power."""
    return (CONSTANTS.noise_floor * annealing_factor) ** 2, (CONSTANTS.phase_floor * annealing_factor) ** 2


def compute_pixel_weights(
    real_imag: Tensor,
    local_power: Tensor,
    background_weight: Tensor,
    annealing_factor: Tensor | float,
    prior_weight: Tensor,
    phase_fraction: float = 1,
) -> Tensor:
    """Return the weights (slice, channel, 2, z, y, x) on the real and imaginary part of each pixel.

    `local_power` (slice, channel, z, y, x) is the blurred power of `real_imag`, and `phase_fraction` scales the phase
    constraint. The other arguments are those of `LocalPrior`.
    """
    noise_floor, phase_floor = compute_variance_floors(annealing_factor)
    real_weight = prior_weight * CONSTANTS.magnitude_weight / (local_power + noise_floor) + background_weight
    imaginary_variance = blur_image(real_imag[:, :, 1].square(), 1.0) + noise_floor + phase_floor * local_power
    return torch.stack([real_weight, real_weight + phase_fraction * CONSTANTS.imaginary_weight / imaginary_variance], 2)
