"""The virtual coil that defines the image phase.

A null of its sensitivity is a phase singularity in the image, which every phase constraint turns into a focal
artefact. The strongest coil combination of a ring array often has one at the centre. So the weights are fitted for
uniform sensitivity over the object, by magnitude least squares, like the mode of a body coil.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from zsdugp.operators.coils import compute_inner_product, mix_coils, normalise_global_phase
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import GRID, compute_outer_product, crop_or_pad, get_spatial_axes, to_image


@dataclass(frozen=True)
class PhaseReferenceConstants:
    """Empirical."""

    # Samples along each axis of the central k-space window, for a slice and for a volume.
    slice_window_size: int = 24
    volume_window_size: int = 16
    full_weight_level: float = 0.1  # pixels above this fraction of the peak magnitude have full weight in the fit
    # Relative to the total pixel weight. It excludes weak coil modes, whose sensitivities are poorly calibrated.
    ridge_weight: float = 0.003
    start_count: int = 8  # initial guesses of the fit
    iteration_count: int = 12
    # The central start is kept unless another lowers the cost by this factor, so similar slices get similar weights.
    central_start_preference: float = 1.5


CONSTANTS = PhaseReferenceConstants()


def get_window_shape(grid: Sequence[int]) -> list[int]:
    """Return the shape (z, y, x) of the central k-space that `select_phase_coil` reads from `grid` (z, y, x)."""
    max_size = CONSTANTS.slice_window_size if grid[0] == 1 else CONSTANTS.volume_window_size
    return [min(size, max_size) for size in grid]


def select_phase_coil(kspace: Tensor) -> Tensor:
    """Return coil weights (slice, 1, coil) of norm 1, from centred k-space (slice, contrast, coil, z, y, x)."""
    if kspace.shape[2] == 1:
        return kspace.new_ones(len(kspace), 1, 1)
    images = compute_low_resolution_images(kspace, get_window_shape(kspace.shape[-3:]))
    magnitude = compute_power(images).sum(1, keepdim=True).sqrt()
    pixel_weights = (magnitude / magnitude.flatten(1).amax(1).clamp_min(1e-20).reshape(-1, 1, 1, 1, 1))[:, 0]
    pixel_weights = (pixel_weights / CONSTANTS.full_weight_level).clamp_max(1).square()
    sensitivities = images / magnitude.clamp_min(1e-20)
    starts = sensitivities.flatten(2).take_along_dim(_select_start_pixels(pixel_weights)[:, None], 2).mH
    weights, cost = _fit_uniform_sensitivity(sensitivities.flatten(2), pixel_weights.flatten(1)[:, None], starts)
    cost = cost + _count_nulls(weights, sensitivities, pixel_weights)
    cost[:, 0] /= CONSTANTS.central_start_preference
    weights = normalise_global_phase(weights.take_along_dim(cost.argmin(1)[:, None, None], 1))
    norm = compute_power(weights).sum(-1, keepdim=True).sqrt()
    return torch.where(norm > 1e-12, weights / norm, weights.shape[-1] ** -0.5)


def compute_low_resolution_images(kspace: Tensor, grid: Sequence[int]) -> Tensor:
    """Return apodised coil images (slice, coil, *`grid`), with each pixel from its strongest contrast.

    `kspace` is (slice, contrast, coil, z, y, x), and `grid` is (z, y, x). The images have an arbitrary scale.
    """
    shape = get_window_shape(kspace.shape[-3:])
    centre = crop_or_pad(kspace, shape)
    peak = torch.view_as_real(centre).flatten(1).abs().amax(1).clamp_min(1e-30)
    window = compute_outer_product(
        [torch.hann_window(size + 2, periodic=False, device=kspace.device)[1:-1] for size in shape]
    )
    images = to_image(crop_or_pad(centre / peak.reshape(-1, 1, 1, 1, 1, 1) * window, grid))
    return images.take_along_dim(compute_power(images).sum(2, keepdim=True).argmax(1, keepdim=True), 1)[:, 0]


def _select_start_pixels(pixel_weights: Tensor) -> Tensor:
    """Return flat indices (slice, start) into (slice, z, y, x): the object's centre, then points spread over it."""
    axes = (torch.linspace(0, 1, size, device=pixel_weights.device) for size in pixel_weights.shape[1:])
    positions, weights = torch.cartesian_prod(*axes), pixel_weights.flatten(1)
    weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-20)
    distance = (positions - (weights @ positions)[:, None]).square().sum(-1)
    centre = (weights / (distance + 0.02)).argmax(1, keepdim=True)
    start_count = CONSTANTS.start_count
    quantiles = torch.arange(1, start_count, device=weights.device).expand(len(weights), -1) / start_count
    others = torch.searchsorted(weights.cumsum(1), quantiles).clamp_max(weights.shape[1] - 1)
    return torch.cat([centre, others], 1)


def _fit_uniform_sensitivity(sensitivities: Tensor, pixel_weights: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return weights (slice, start, coil) that combine `sensitivities` (slice, coil, pixel) to a magnitude near 1.

    The second result is their cost (slice, start), below 1. `pixel_weights` is (slice, 1, pixel). The fit cannot
    remove a null that it starts with, so it runs from each of `starts` (slice, start, coil).
    """
    pixel_weights = pixel_weights / pixel_weights.sum(-1, keepdim=True).clamp_min(1e-20)
    weighted = sensitivities * pixel_weights
    ridge = CONSTANTS.ridge_weight * torch.eye(sensitivities.shape[1], device=sensitivities.device)
    pseudo_inverse = weighted.mH @ torch.linalg.inv_ex(weighted @ sensitivities.mH + ridge).inverse
    weights = starts
    for _ in range(CONSTANTS.iteration_count):
        weights = (weights @ sensitivities).sgn() @ pseudo_inverse
    return weights, (pixel_weights * (1 - (weights @ sensitivities).abs()).square().square()).sum(-1)


def _count_nulls(weights: Tensor, sensitivities: Tensor, pixel_weights: Tensor) -> Tensor:
    """Return the weighted count (slice, start) of phase singularities of each combination `weights`.

    `weights` is (slice, start, coil), `sensitivities` (slice, coil, z, y, x) and `pixel_weights` (slice, z, y, x).
    Phase differences are taken relative to those of the coil vector, which cancels the phase of the object.
    """
    combined = mix_coils(weights, sensitivities)
    axes = get_spatial_axes(sensitivities.shape)
    coil_products = {axis: compute_inner_product(sensitivities, sensitivities.roll(-1, axis)) for axis in axes}
    steps = {axis: (combined.conj() * combined.roll(-1, axis) * coil_products[axis].conj()).angle() for axis in axes}
    null_count = torch.zeros_like(weights[..., 0].real)
    for first, second in combinations(axes, 2):
        circulation = steps[first] + steps[second].roll(-1, first) - steps[first].roll(-1, second) - steps[second]
        loop_weights = pixel_weights * pixel_weights.roll((-1, -1), (first, second))
        null_count += ((circulation.abs() > torch.pi) * loop_weights[:, None]).sum(GRID)
    return null_count
