"""The confidence in conjugate symmetry. Where it is low, zero filling has less error than extrapolation."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.backend.device import upload_tensor
from zsdugp.config.presets import SCHEDULES
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem
from zsdugp.methods.single_coil.holdout import build_holdout_mask, predict_holdout
from zsdugp.methods.single_coil.model import SignalModel
from zsdugp.operators.filters import blur_by_matrices, compute_power
from zsdugp.operators.fourier import GRID


@dataclass(frozen=True)
class SymmetryConstants:
    """All values are empirical. A ridge is the predicted power, in noise variances, that halves a regression slope."""

    global_ridge: float = 0.3
    # Confidence is (scale * slope) ** exponent, since symmetry errors grow from the withheld to the skipped lines.
    confidence_scale: float = 0.86
    confidence_exponent: float = 1.45
    min_confidence: float = 0.01
    # Local amplitude errors depend on the tissue, and phase errors on the magnet. Each regression has a Gaussian
    # window in pixels, a ridge, and the fraction of its result that applies to the skipped lines.
    amplitude_sigma: float = 7.5
    amplitude_ridge: float = 0.03
    amplitude_fraction: float = 0.48
    phase_sigma: float = 13.0
    phase_ridge: float = 0.012
    phase_fraction: float = 0.8
    log_debias: float = 0.06  # compensates the prior's shrinkage of the extrapolated k-space
    half_weight_radius: float = 5.5  # lines; a symmetric band this narrow halves the local correction
    overlap_reduction: float = 0.4  # fraction of all corrections, if another contrast measured the skipped lines


CONSTANTS = SymmetryConstants()


class SymmetryConfidence(NamedTuple):
    """Corrections to the extrapolated k-space."""

    global_factor: Tensor  # (slice, contrast, 1, 1, 1), from 0 to 1: the tuning value `symmetry_trust`
    local_log_factor: Tensor  # complex (slice, contrast, z, y, x): the logarithm of a factor for each image pixel


def estimate_symmetry_confidence(model: SignalModel, settings: Settings, context: SolveContext) -> SymmetryConfidence:
    """Regress withheld lines of `model` on their prediction at the preset of `settings`. `context` tracks it."""
    round_count = SCHEDULES[settings.preset].reweighting_count * 2 // 3
    holdout_mask = build_holdout_mask(model.problem)
    if not holdout_mask.any():
        return SymmetryConfidence(torch.ones_like(model.decay_slopes[-2]), torch.zeros_like(model.kspace))
    measured, predicted = predict_holdout(model, holdout_mask, round_count, context)
    cross_power, power = measured * predicted.conj(), compute_power(predicted)

    slope = cross_power.real.mean(GRID, keepdim=True) / (power.mean(GRID, keepdim=True) + CONSTANTS.global_ridge)
    confidence = (CONSTANTS.confidence_scale * slope).clamp(0, 1) ** CONSTANTS.confidence_exponent
    weight = 1 - CONSTANTS.overlap_reduction * _compute_contrast_overlap(model.problem)
    local_log_factor = _regress_locally(cross_power, power, slope) * weight * _compute_radius_weight(model.problem)
    confidence = confidence.clamp_min(CONSTANTS.min_confidence) ** weight
    if model.problem.pooled is not None:
        confidence = model.problem.pooled.blend_estimate("confidence", confidence, model.signal_power)
    return SymmetryConfidence(confidence, local_log_factor)


def _regress_locally(cross_power: Tensor, power: Tensor, global_slope: Tensor) -> Tensor:
    """Return the complex log factor around each pixel. Where `power` is low, the amplitude tends to `global_slope`."""
    sigma, ridge = CONSTANTS.amplitude_sigma, CONSTANTS.amplitude_ridge
    ratio = blur_by_matrices(cross_power.real, sigma).add_(ridge * global_slope)
    ratio /= blur_by_matrices(power, sigma) + ridge
    ratio /= global_slope.clamp_min(1)  # with few lines left, the validation underestimates more than the final solve
    log_amplitude = CONSTANTS.amplitude_fraction * ratio.clamp(0.05, 2).log() + CONSTANTS.log_debias

    sigma, ridge = CONSTANTS.phase_sigma, CONSTANTS.phase_ridge
    angle = blur_by_matrices(cross_power.imag, sigma) / (blur_by_matrices(power, sigma) + ridge)
    return torch.complex(log_amplitude, CONSTANTS.phase_fraction * angle)


def _compute_radius_weight(problem: Problem) -> Tensor:
    """Return (contrast, 1, 1, 1), from 0 to 1. Lines near the centre are poor predictors of errors in outer k-space."""
    radii = [
        min((extent.symmetric_radius for extent in extents if extent.skipped), default=0)
        for extents in problem.sampling.extents
    ]
    weights = torch.tensor([radius**3 / (radius**3 + CONSTANTS.half_weight_radius**3) for radius in radii])
    return upload_tensor(weights, problem.kspace.device)[:, None, None, None]


def _compute_contrast_overlap(problem: Problem) -> Tensor:
    """Return (contrast, 1, 1, 1): the largest fraction of each contrast's skipped samples that another measured."""
    skipped_mask = (~problem.sampling.covered).flatten(1).float()
    overlap = skipped_mask @ (1 - skipped_mask).T / skipped_mask.sum(1, keepdim=True).clamp_min(1)
    return upload_tensor(overlap.amax(1), problem.kspace.device)[:, None, None, None]
