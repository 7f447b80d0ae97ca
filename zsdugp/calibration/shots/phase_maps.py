"""The smooth phase of each shot, such as motion leaves under diffusion gradients.

It is refined from a constant to a linear ramp to successively finer maps, and a penalised residual selects one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import GRID, crop_or_pad, get_offsets, orient_vector, to_kspace
from zsdugp.operators.phase import compute_unit_phase

# From phase maps (shot, 1, z, y, x) to the shots' images (shot, channel, z, y, x) with those phases removed, and the
# energy of the data that one common image then leaves unexplained.
ShotModel = Callable[[Tensor], tuple[Tensor, float]]


@dataclass(frozen=True)
class PhaseMapConstants:
    """Empirical, except where a comment derives the value."""

    # Standard deviations of the Gaussian filters, as fractions of the FOV. 0 stands for a linear ramp.
    filter_widths: tuple[float, ...] = (0, 1 / 8, 1 / 16, 1 / 32)
    iterations_per_width: int = 4
    # Each real parameter must lower the residual energy by this many noise variances. Pure noise gives 0.5.
    parameter_penalty: float = 2.0
    # Without signal, p parameters align n noise samples by up to 2.5 sqrt(p n) noise variances. This replaces the 2.5.
    noise_alignment_margin: float = 4.0
    min_energy_gain: float = 1e-4  # of the images' energy; smaller differences are not corrected
    ramp_search_oversampling: int = 2  # of k-space, in the search for the slope of a ramp


CONSTANTS = PhaseMapConstants()


def estimate_phase_maps(
    model: ShotModel, shape: tuple[int, ...], reference_shot: int, residual_count: float
) -> Tensor | None:
    """Return unit phase maps relative to one shot, or None if constant phases suffice.

    Args:
        model: the data of the shots.
        shape: (shot, 1, z, y, x) of the result.
        reference_shot: the index of the shot that keeps its phase.
        residual_count: the number of complex noise samples in the model's residual. Model errors count as noise.
    """
    phases = torch.ones(shape, dtype=torch.complex64)
    images, initial_residual = model(phases)
    min_gain = CONSTANTS.min_energy_gain * float(compute_power(images).sum())
    if initial_residual <= min_gain:
        return None
    axis_count = sum(size > 1 for size in shape[-3:])
    residual, candidates = initial_residual, []
    for width in CONSTANTS.filter_widths:
        for iteration in range(CONSTANTS.iterations_per_width):
            # The mean has less noise than one shot, but cancels until the shots are approximately aligned.
            is_unaligned = iteration == 0 and width in CONSTANTS.filter_widths[:2]
            reference = images[reference_shot] if is_unaligned else images.mean(0)
            product = (images * reference.conj()).sum(1, keepdim=True)
            phases = phases * (_filter_phase(product, width) if width else _fit_ramp(product, is_unaligned))
            phases = phases * phases[reference_shot].conj()
            images, residual = model(phases)
        cell_count = (width * math.sqrt(2 * math.pi)) ** -axis_count if width else 0
        candidates.append((residual, (shape[0] - 1) * (axis_count + 2 * cell_count), phases))
    noise_variance = min(residual for residual, _, _ in candidates) / residual_count
    best_cost, best_phases = math.inf, None
    for residual, parameter_count, phases in candidates:
        cost = residual + CONSTANTS.parameter_penalty * noise_variance * parameter_count
        noise_gain = CONSTANTS.noise_alignment_margin * noise_variance * math.sqrt(parameter_count * residual_count)
        if initial_residual - residual > max(min_gain, noise_gain) and cost < best_cost:
            best_cost, best_phases = cost, phases
    return best_phases


def make_direct_model(images: Tensor) -> ShotModel:
    """Return the model of unaliased coil `images` (shot, coil, z, y, x)."""

    def evaluate_model(phases: Tensor) -> tuple[Tensor, float]:
        aligned = images * phases.conj()
        return aligned, float(compute_power(aligned - aligned.mean(0)).sum())

    return evaluate_model


def _filter_phase(product: Tensor, width: float) -> Tensor:
    """Return the phase of `product` (shot, 1, z, y, x) after a Gaussian filter with `width` FOVs."""
    for axis in GRID:
        if (size := product.shape[axis]) > 1:
            positions = get_offsets(size) / size
            kernel = torch.exp(-0.5 * ((positions[:, None] - positions) / width) ** 2).to(product.dtype)
            product = (product.movedim(axis, -1) @ kernel).movedim(-1, axis)
    return compute_unit_phase(product)


def _fit_ramp(product: Tensor, is_unaligned: bool) -> Tensor:
    """Fit a linear phase to `product` (shot, 1, z, y, x): by a search if `is_unaligned`, else by a Newton step."""
    grid = product.shape[-3:]
    axis_positions = (orient_vector(axis, get_offsets(grid[axis]) / grid[axis]) for axis in GRID)
    positions = torch.stack(torch.broadcast_tensors(*axis_positions))
    if is_unaligned:
        oversampling = CONSTANTS.ramp_search_oversampling
        padded_grid = [size * oversampling if size > 1 else 1 for size in grid]
        peaks = compute_power(to_kspace(crop_or_pad(product, padded_grid))).flatten(1).argmax(1)
        indices = torch.from_numpy(np.stack(np.unravel_index(peaks.numpy(), padded_grid), 1))
        slopes = 2 * math.pi / oversampling * (indices - torch.tensor(padded_grid) // 2)
    else:
        basis = torch.cat([positions, torch.ones(1, *grid)]).flatten(1)
        values = product.flatten(1)
        hessian = (basis * values.abs()[:, None]) @ basis.T
        slopes = (torch.linalg.pinv(hessian, hermitian=True) @ (values.imag @ basis.T)[..., None])[:, :3, 0]
    ramps = torch.exp(1j * torch.tensordot(slopes, positions, 1))[:, None]
    return ramps * compute_unit_phase((product * ramps.conj()).sum(GRID, keepdim=True))
