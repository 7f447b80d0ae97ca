"""Translation of coil maps onto the image data, for coils that moved with the body after a separate reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.calibration.pilot import Pilot


@dataclass(frozen=True)
class RegistrationConstants:
    """Empirical."""

    min_unexplained_fraction: float = 0.002  # of the signal energy; below it there is no search
    max_residual_ratio: float = 0.5  # of the unexplained energy after a shift to that before, to accept the shift
    step_sizes: tuple[int, ...] = (2, 4, 4, 2, 1, 1)  # of the compass search, in pixels of the pilot's grid
    # The search ends after its first step size unless that lowers the residual by this factor. Ghosts do not.
    max_first_ratio: float = 0.95


CONSTANTS = RegistrationConstants()


def estimate_shift(pilot: Pilot, maps: Tensor) -> Tensor | None:
    """Return the shift (slice, 2) along y and x that aligns `maps` (slice, coil, 1, y, x) with the data of `pilot`.

    It is zero where no shift explains the residual. The result is None if it is zero for all slices.
    """
    indices = (pilot.unexplained_fraction > CONSTANTS.min_unexplained_fraction).nonzero()[:, 0]
    if not len(indices):
        return None
    kspace, maps = pilot.kspace[indices], maps[indices]
    background = torch.zeros_like(maps[:, :1].real)  # the reference does not show where the object is now
    cost = initial_cost = Pilot.solve(kspace, pilot.mask, maps, background).unexplained_fraction
    shift = indices.new_zeros(len(indices), 2)
    directions = shift.new_tensor([[1, 0], [-1, 0], [0, 1], [0, -1]])
    for sweep, step_size in enumerate(CONSTANTS.step_sizes):
        for step in step_size * directions:
            trial = Pilot.solve(kspace, pilot.mask, shift_maps(maps, shift + step), background).unexplained_fraction
            shift, cost = torch.where((trial < cost)[:, None], shift + step, shift), cost.minimum(trial)
        if sweep == 0:
            is_descending = cost < CONSTANTS.max_first_ratio * initial_cost
            if not is_descending.any():
                return None
    shift = shift * (is_descending & (cost < CONSTANTS.max_residual_ratio * initial_cost))[:, None]
    return shift.new_zeros(len(pilot.kspace), 2).index_copy(0, indices, shift) if shift.any() else None


def shift_maps(maps: Tensor, shift: Tensor) -> Tensor:
    """Return `maps` (slice, coil, 1, y, x) translated by `shift` (slice, 2) pixels, with their edges replicated."""
    rows, columns = (
        (torch.arange(size, device=maps.device) - offset[:, None]).clamp(0, size - 1)
        for size, offset in zip(maps.shape[-2:], shift.T, strict=True)
    )
    return maps.take_along_dim(rows[:, None, None, :, None], -2).take_along_dim(columns[:, None, None, None], -1)
