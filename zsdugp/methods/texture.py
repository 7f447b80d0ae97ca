"""Restoration of edge slope and measured noise in the network's denoised estimate."""

import math
from dataclasses import dataclass

from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.data.problem import Problem
from zsdugp.methods.estimate import Estimate, estimate_snr
from zsdugp.methods.multiband import unfold_residual
from zsdugp.operators.encoding import to_coil_images
from zsdugp.operators.filters import apply_ramp, blur_by_matrices
from zsdugp.operators.fourier import to_image, to_kspace


@dataclass(frozen=True)
class TextureConstants:
    """Tuned for texture, edge width and error on cuts of real scans that differ from the error benchmark's."""

    snrs: tuple[float, float] = (10, 28)
    # Landweber steps at those SNRs. The second count holds from 3.5x; lower accelerations converge in fewer.
    step_counts: tuple[float, float] = (0.45, 2.5)
    # These two fractions apply at the higher SNR, and fall to 0 at the lower.
    extrapolation_debias: float = 0.15  # added at 5/8 to the extrapolated lines, which least squares shrinks
    mirrored_fraction: float = 0.8  # of the restored detail, which conjugate symmetry carries into those lines
    # The coil residual's weight rises from 0 to 1 where the image, blurred over this many pixels, is between these
    # multiples of the noise standard deviation.
    object_sigma: float = 3
    object_levels: tuple[float, float] = (1.5, 4)
    multiband_weight: float = 0.3  # of the SENSE step that returns restored detail to its own slice


CONSTANTS = TextureConstants()


def restore_texture(problem: Problem, estimate: Estimate, smoothing: float) -> tuple[Tensor, Tensor | None]:
    """Return the image (slice, channel, z, y, x) of a multi-coil scan, and `Solution.coil_residual`.

    Landweber steps toward the data restore the noise and the faint detail, without SENSE's g-factor amplification.

    Args:
        problem: the whitened scan.
        estimate: its denoised image.
        smoothing: the user's setting, which divides the step count.
    """
    image, covered, (low, high) = estimate.image, problem.sampling.covered, CONSTANTS.step_counts
    acceleration = float(covered.float().mean() / problem.mask.float().mean())
    high = min(high, 1 + (high - 1) * (acceleration - 1) / 2.5)
    snr_fraction = apply_ramp(estimate_snr(estimate.real_imag).amax(1, keepdim=True), *CONSTANTS.snrs)
    step_count = (low + (high - low) * snr_fraction) / smoothing
    for index in range(math.ceil(high / smoothing)):
        image += (step_count - index).clamp(0, 1) * (problem.zero_filled - problem.encoding.normal(image))
    if problem.band_count > 1:
        image += snr_fraction * unfold_residual(problem, image, CONSTANTS.multiband_weight * smoothing**2)

    # A smaller skipped fraction is extrapolated with little shrinkage, and would overshoot.
    debias = CONSTANTS.extrapolation_debias * min(float(1 - covered.float().mean()) / (3 / 8), 1) ** 3
    mirrored = (image - estimate.image).conj() * estimate.phase.square()
    extrapolated = snr_fraction * (debias * image + CONSTANTS.mirrored_fraction * mirrored)
    image += to_image(to_kspace(extrapolated) * upload_tensor(~covered, image.device))

    # Contrasts are acquired for a quantitative fit, which a noise floor would bias. A multiband residual has no slice.
    if len(problem.mask) > 1 or problem.band_count > 1:
        return image, None
    intensity = blur_by_matrices(estimate.image[:, :1].abs(), CONSTANTS.object_sigma)
    weight = apply_ramp(intensity, *CONSTANTS.object_levels) * (step_count / high).clamp_max(1)
    return image, _compute_coil_residual(problem, image) * weight[:, :, None]


def _compute_coil_residual(problem: Problem, image: Tensor) -> Tensor:
    """Return the coil images of the measured signal and noise that lie outside the span of the coil maps.

    As in GRAPPA, the root sum of squares then retains signal that flow or intravoxel dephasing moved there.
    """
    residual = to_image(problem.kspace - problem.encoding.forward(image))
    return residual - to_coil_images((residual * problem.maps.conj()).sum(2), problem.maps)
