"""Smooth continuation of coil maps beyond the region that the calibration data cover.

ESPIRiT's eigenvectors are arbitrary there. Tissue can still lie there: it may have moved after a separate reference,
have no signal in the reference's contrast, or be too small to exceed the singular value threshold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.calibration.espirit import EspiritMaps
from zsdugp.operators.coils import normalise_maps
from zsdugp.operators.filters import apply_ramp
from zsdugp.operators.fourier import GRID


@dataclass(frozen=True)
class MapExtrapolationConstants:
    """Empirical."""

    # Cosines along each axis. Unlike a Fourier basis, they do not couple opposite edges of the FOV.
    basis_size: int = 8
    # The prior standard deviation of a coefficient falls with the fourth power of its order above this one.
    corner_order: int = 2
    pixel_weight: float = 1000  # the inverse variance of a calibrated sensitivity about the smooth model
    # Eigenvalue ranges, relative to the slice's maximum, over which a vector enters the fit and replaces the fit.
    fitted_eigenvalues: tuple[float, float] = (0.98, 0.997)
    retained_eigenvalues: tuple[float, float] = (0.9, 0.99)
    # The transition to the border, in half FOVs from the centre. The border spans the blur of the calibration image.
    border_positions: tuple[float, float] = (0.75, 0.88)


CONSTANTS = MapExtrapolationConstants()


def extrapolate_maps(maps: Tensor, espirit: EspiritMaps) -> Tensor:
    """Return `maps` (slice, coil, 1, y, x) with a smooth fit where they are not calibrated.

    `maps` is the first set of `espirit`, with a phase that is smooth over the object.
    """
    eigenvalues = espirit.eigenvalues[:, :1] + 1e-6
    eigenvalues = eigenvalues / eigenvalues.amax(GRID, keepdim=True)
    # Where tissue crosses the edge of the FOV, the periodic eigenvectors mix the sensitivities of opposite edges.
    mixing = espirit.overlap * _make_border(maps.shape[-2:], maps.device)
    weights = apply_ramp(eigenvalues, *CONSTANTS.fitted_eigenvalues) * (1 - 2 * mixing).clamp_min(0)
    fitted = _fit_smooth_maps(maps, weights)
    if mixing.any():
        maps = maps + mixing * (espirit.project(fitted) - maps)
    return normalise_maps(fitted + apply_ramp(eigenvalues, *CONSTANTS.retained_eigenvalues) * (maps - fitted))


def _fit_smooth_maps(maps: Tensor, weights: Tensor) -> Tensor:
    """Return the smooth fit to `maps` (slice, coil, 1, y, x), with pixel `weights` (slice, 1, 1, y, x) from 0 to 1."""
    basis = _make_basis(maps.shape[-2:], maps.device).double()  # the normal matrix has a condition number of 1e6
    weighted_basis = basis * CONSTANTS.pixel_weight * weights.flatten(1)[..., None]
    normal_matrix = basis.T @ weighted_basis + torch.eye(basis.shape[1], device=maps.device)
    real_imag = torch.cat([maps.real, maps.imag], 1).flatten(2).double()
    coefficients = torch.linalg.solve_ex(normal_matrix, (real_imag @ weighted_basis).mT).result
    return torch.complex(*(coefficients.mT @ basis.T).float().chunk(2, 1)).reshape(maps.shape)


def _make_border(grid: Sequence[int], device: torch.device) -> Tensor:
    """Return weights (y, x) that rise from 0 in the interior to 1 along the edges of the FOV."""
    along_y, along_x = (
        apply_ramp(torch.linspace(-1, 1, size, device=device).abs(), *CONSTANTS.border_positions) for size in grid
    )
    return torch.maximum(along_y[:, None], along_x)


def _make_basis(grid: Sequence[int], device: torch.device) -> Tensor:
    """Return 2D cosines (pixel, coefficient), each scaled by the prior standard deviation of its coefficient."""
    orders = torch.arange(CONSTANTS.basis_size, device=device)
    along_y, along_x = (
        torch.cos(math.pi / size * orders * (torch.arange(size, device=device)[:, None] + 0.5)) for size in grid
    )
    prior_std = (1 + (orders[:, None] ** 2 + orders**2) / CONSTANTS.corner_order**2) ** -2
    return torch.kron(along_y, along_x) * prior_std.flatten()
