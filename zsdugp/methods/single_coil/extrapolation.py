"""Weighting of the extrapolated k-space by the symmetry confidence, the decay and the local SNR."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.data.problem import Problem
from zsdugp.methods.single_coil.model import SignalModel
from zsdugp.methods.single_coil.symmetry import SymmetryConfidence
from zsdugp.operators.filters import blur_image, compute_power
from zsdugp.operators.fourier import GRID, mirror_grid, orient_vector, to_image, to_kspace
from zsdugp.operators.sampling import get_offsets_toward_skipped


@dataclass(frozen=True)
class ExtrapolationConstants:
    """All values are empirical, and dimensionless unless a unit is given."""

    # The weight is 1 next to the measured lines, and equals the global confidence at this fraction of k_max beyond.
    nominal_distance: float = 1 / 3
    # Extrapolated signal of this local power, in noise variances, is halved, since it is mostly mirrored noise.
    half_weight_power: float = 0.025
    power_sigma: float = 1.9  # pixels
    # Short-T2 tissues dominate the detail of the stronger side, so a weaker skipped side gets envelope ** this too.
    envelope_exponent: float = 0.26
    # Bright tissues decay more slowly in an echo train. The log correction is this coefficient times the relative
    # intensity above the nominal one, and is halved at this decay slope.
    intensity_coefficient: float = 0.29
    nominal_intensity: float = 0.7
    half_weight_slope: float = 0.15
    # No sample is extrapolated where the mirrored outlier candidates, blurred by this many samples, exceed the limit.
    outlier_sigma: float = 2.0
    max_outlier_density: float = 1e-3


CONSTANTS = ExtrapolationConstants()


def weight_extrapolation(predicted: Tensor, model: SignalModel, confidence: SymmetryConfidence) -> Tensor:
    """Return `predicted` with its skipped samples corrected by `confidence` and by the decay of `model`.

    `predicted` is the k-space (slice, contrast, z, y, x) of the denoised image, centred on the echo and with decay.
    """

    def centre_on_echo(array: Tensor) -> Tensor:
        return model.echo.centre_kspace(upload_tensor(array, predicted.device).expand(predicted.shape))

    is_skipped = centre_on_echo(~model.problem.sampling.covered)
    # The conjugate of a spike would be a ghost, which the image phase spreads over a few samples.
    outlier_density = blur_image(1 - mirror_grid(model.inlier_mask), CONSTANTS.outlier_sigma)
    is_extrapolated = is_skipped & (outlier_density < CONSTANTS.max_outlier_density)
    image = to_image(predicted * is_extrapolated * model.envelope.clamp_max(1) ** CONSTANTS.envelope_exponent)
    power = blur_image(compute_power(image), CONSTANTS.power_sigma) / model.noise_variance
    ridge = CONSTANTS.half_weight_power * is_skipped.float().mean(GRID, keepdim=True).clamp_min(1e-6)
    log_factor = confidence.local_log_factor + _estimate_tissue_decay(predicted, model)
    image = image * log_factor.exp() * power / (power + ridge)
    distance = centre_on_echo(_compute_extrapolation_distance(model.problem))
    taper = confidence.global_factor ** (distance / CONSTANTS.nominal_distance)
    return torch.where(is_skipped, to_kspace(image) * is_extrapolated * taper, predicted)


def _estimate_tissue_decay(predicted: Tensor, model: SignalModel) -> Tensor:
    """Return (slice, contrast, z, y, x): the log amplitude of the skipped side, relative to a uniform decay."""
    intensity = blur_image(to_image(predicted / model.envelope).abs(), 1.5)
    energy = intensity.square().sum(GRID, keepdim=True).clamp_min(1e-12)
    bright_intensity = intensity.pow(3).sum(GRID, keepdim=True) / energy
    outward_slope = torch.zeros_like(bright_intensity)  # positive if the signal rises toward the skipped side
    sign_by_side = {"late": 1.0, "early": -1.0, None: 0.0}
    for axis, slope in model.decay_slopes.items():
        signs = torch.tensor([sign_by_side[extents[axis].skipped] for extents in model.problem.sampling.extents])
        outward_slope += slope * upload_tensor(signs, slope.device)[:, None, None, None]
    excess = (intensity / bright_intensity.clamp_min(1e-6)).clamp_max(2) - CONSTANTS.nominal_intensity
    saturation = outward_slope.abs() + CONSTANTS.half_weight_slope
    return -CONSTANTS.intensity_coefficient * excess * outward_slope / saturation


def _compute_extrapolation_distance(problem: Problem) -> Tensor:
    """Return (contrast, z, y, x): the distance beyond the last acquired line, as a fraction of k_max."""
    distances = torch.zeros(problem.mask.shape)
    for distance, extents in zip(distances, problem.sampling.extents, strict=True):
        for axis, extent in zip(GRID, extents, strict=True):
            if extent.skipped is not None:
                offsets = get_offsets_toward_skipped(extent) - extent.symmetric_radius
                distance.clamp_(min=orient_vector(axis, offsets / (extent.size / 2)))
    return distances
