"""Sharing of detail between the contrasts, frames and adjacent planes of one scan."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.networks.cascade import gather_planes


@dataclass(frozen=True)
class NeighbourConstants:
    """Empirical values, with which the shipped weights were trained."""

    shifts: tuple[int, ...] = (1, -1, 2, -2)  # index offsets of the neighbours, in order of priority
    block_size: int = 4  # pixels that share one set of regression coefficients, along each axis
    ridge_power: float = 0.05  # per pixel, in units of the squared expected error
    ridge_fraction: float = 0.02  # of the diagonal


CONSTANTS = NeighbourConstants()


def find_neighbours(shape: torch.Size, device: torch.device) -> Tensor:
    """Return the flat indices (plane, neighbour) on `device` of each plane's neighbours.

    `shape` is (slice, contrast, set, z). The neighbours are the cyclically nearest contrasts and, in a volume, the
    adjacent planes: at most four in all.
    """
    contrast_count, depth, shifts = shape[1], shape[3], CONSTANTS.shifts
    indices = torch.arange(shape.numel(), device=device).view(shape)
    plane_shifts = shifts[: min(depth - 1, len(shifts) if contrast_count == 1 else 2)]
    contrast_shifts = shifts[: min(contrast_count - 1, len(shifts) - len(plane_shifts))]
    columns = [indices.roll(shift, 1) for shift in contrast_shifts] + [indices.roll(shift, 3) for shift in plane_shifts]
    return torch.stack([indices, *columns], -1).flatten(0, 3)[:, 1:]


def predict_detail(detail: Tensor, neighbours: Tensor) -> Tensor:
    """Predict the complex `detail` (plane, y, x) of each plane from its `neighbours`, by local linear regression.

    Detail that the neighbours lack is not predicted, and detail that only they have gets a coefficient near zero.
    """
    size = CONSTANTS.block_size
    blocks = detail.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3).flatten(3)
    regressors = gather_planes(blocks, neighbours).movedim(1, -2)  # plane, block y, block x, neighbour, pixel
    with torch.no_grad():
        system = regressors.conj() @ torch.cat([regressors, blocks[..., None, :]], -2).mT / size**2
        for axis in (1, 2):
            system = (2 * system + system.roll(1, axis) + system.roll(-1, axis)) / 4
        system.diagonal(dim1=-2, dim2=-1).mul_(1 + CONSTANTS.ridge_fraction).add_(CONSTANTS.ridge_power)
        coefficients = _solve_augmented(system)
    predicted = (coefficients * regressors).sum(-2).unflatten(3, (size, size))
    return predicted.transpose(2, 3).reshape(detail.shape)


def _solve_augmented(system: Tensor) -> Tensor:
    """Solve positive definite systems (..., n, n + 1) to (..., n, 1). A CUDA graph cannot record `linalg.solve`."""
    for index in range(system.shape[-2]):
        pivot_row = system[..., index, None, :] / system[..., index, None, index, None].real
        system = system - system[..., index, None] * pivot_row
        system[..., index, None, :] = pivot_row
    return system[..., -1:]
