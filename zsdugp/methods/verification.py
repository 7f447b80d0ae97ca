"""Data consistency check of a solution. A slice that fails it is replaced by the SENSE image."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.errors import InputError
from zsdugp.methods.sense import unfold_image
from zsdugp.operators.filters import compute_power

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerificationConstants:
    """Empirical limits. A residual is the data residual's energy above `noise_allowance`, over the data's energy."""

    noise_allowance: float = 3  # multiples of the noise energy
    # A solution fails above both of these. The second is relative to SENSE, since motion and flow raise any residual.
    max_residual: float = 0.02
    max_residual_ratio: float = 2
    # Skipped samples have no residual, so the image's energy is limited too: to this multiple of the data's energy
    # divided by the sampled fraction.
    max_energy_ratio: float = 4
    # A larger SENSE residual is an error with given coil maps, and a warning with estimated ones.
    max_given_maps_residual: float = 0.12
    max_estimated_maps_residual: float = 0.04
    # The maps are checked only in slices with this multiple of the noise energy. Given maps must also cover this
    # fraction of the FOV: they are often masked to the body, and then omit faint signal in the planes beyond it.
    min_signal_energy: float = 10
    min_mapped_fraction: float = 0.1


CONSTANTS = VerificationConstants()


def verify_solution(solution: Solution, problem: Problem, settings: Settings, has_given_maps: bool) -> Solution:
    """Return `solution`, with the SENSE image and the tuning `fell_back` = 1 in slices that fail the check.

    Args:
        solution: the result of `settings.method` for `problem`.
        problem: the measured data and their encoding.
        settings: gives the method's capabilities and `smoothing`.
        has_given_maps: whether the caller supplied the coil maps.

    Raises:
        InputError: the supplied coil maps are inconsistent with the data.
    """
    method = settings.method_record
    if method.is_uncorrected:
        return solution
    energy = _sum_per_slice(compute_power(problem.kspace))
    # With `smoothing` below 1, the problem's unit is less than the true noise standard deviation.
    noise_energy = problem.kspace.shape[2] * int(problem.mask.sum()) * max(1, settings.smoothing**-2)

    def compute_residual(image: Tensor) -> Tensor:
        explained = _sum_per_slice((image.conj() * (2 * problem.zero_filled - problem.encoding.normal(image))).real)
        return (energy - explained - CONSTANTS.noise_allowance * noise_energy) / energy.clamp_min(1)

    residual = compute_residual(solution.image)
    is_inconsistent = residual > CONSTANTS.max_residual
    energy_ratio = _sum_per_slice(compute_power(solution.image)) * problem.mask.float().mean() / energy.clamp_min(1)
    has_diverged = ~(energy_ratio < CONSTANTS.max_energy_ratio if method.is_self_tuned else energy_ratio.isfinite())
    if not (has_diverged | is_inconsistent).any():
        return solution

    sense_image = unfold_image(replace(problem, compresses_coils=False))  # as from the method sense
    sense_residual = compute_residual(sense_image)
    mapped_fraction = (1 - problem.background_mask[:, 0]).flatten(1).mean(1)
    is_mapped = mapped_fraction > CONSTANTS.min_mapped_fraction * has_given_maps
    _check_maps(sense_residual[is_mapped & (energy > CONSTANTS.min_signal_energy * noise_energy)], has_given_maps)
    is_inconsistent &= residual > CONSTANTS.max_residual_ratio * sense_residual
    has_failed = has_diverged | (is_inconsistent & method.is_self_tuned & problem.is_final)
    if not has_failed.any():
        return solution
    logger.warning(
        "method %s diverged or contradicts the data; the output is the SENSE image instead, and is labelled as such",
        settings.method,
    )
    tuning = {name: torch.where(has_failed[:, None], 0, values) for name, values in solution.tuning.items()}
    tuning["fell_back"] = has_failed[:, None].expand(-1, len(problem.mask)).float()
    return Solution(torch.where(has_failed[:, None, None, None, None], sense_image, solution.image), tuning)


def _check_maps(sense_residuals: Tensor, has_given_maps: bool) -> None:
    """Raise for given maps, and warn for estimated ones, if one of `sense_residuals` (slice,) exceeds its limit."""
    limit = CONSTANTS.max_given_maps_residual if has_given_maps else CONSTANTS.max_estimated_maps_residual
    excessive = sense_residuals[sense_residuals > limit]
    if not len(excessive):
        return
    if has_given_maps:
        raise InputError(
            f"the coil maps contradict the data: the relative SENSE residual is {float(excessive.max()):.2f}, above "
            f"the limit of {limit}; check that they belong to this scan, have its coil order, and are not mirrored, "
            "transposed or conjugated, or omit them"
        )
    logger.warning(
        "the data contradict their calibration (relative SENSE residual above %s), so expect ghosts; check that they "
        "are k-space with the axes in order, that the object did not move, and that any reference scan matches",
        limit,
    )


def _sum_per_slice(array: Tensor) -> Tensor:
    return array.flatten(1).sum(1)
