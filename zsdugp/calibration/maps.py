"""Coil maps and the background mask of a batch of slices: ESPIRiT, checked against the image data."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.calibration.espirit import compute_espirit_maps, stack_blocks
from zsdugp.calibration.extrapolation import extrapolate_maps
from zsdugp.calibration.phase_reference import compute_low_resolution_images, select_phase_coil
from zsdugp.calibration.pilot import Pilot, crop_kspace, estimate_tissue_power
from zsdugp.calibration.regions import extract_calibration_blocks
from zsdugp.calibration.registration import estimate_shift, shift_maps
from zsdugp.data.kspace import KSpace
from zsdugp.operators.coils import (
    compute_gram_matrix,
    compute_inner_product,
    find_principal_coil,
    mix_coils,
    normalise_maps,
)
from zsdugp.operators.filters import apply_ramp, compute_power, resample_image
from zsdugp.operators.fourier import PLANE, get_offsets, orient_vector
from zsdugp.operators.phase import compute_unit_phase
from zsdugp.operators.sampling import Sampling


@dataclass(frozen=True)
class CoilMapConstants:
    """Empirical."""

    grid_size: int = 64  # pixels: maps are smooth, so they are estimated on a grid of at most this size
    # Eigenvalue ranges from background to signal. The first set shows the object, the second where it wraps around.
    object_eigenvalues: tuple[float, float] = (0.8, 0.99)
    wrapped_eigenvalues: tuple[float, float] = (0.85, 0.97)
    # The eigenvalues also show ghosts and ringing. Below this range of magnitude, relative to bright tissue, only the
    # image data clear the background mask. A tight mask lowers the g-factor at high acceleration.
    tissue_levels: tuple[float, float] = (0.03, 0.08)
    # A second set doubles the unknowns. It is used if it explains signal of this fraction of the tissue magnitude.
    min_wrapped_signal: float = 0.04


CONSTANTS = CoilMapConstants()


def estimate_maps(batch: KSpace, sampling: Sampling, transform: Tensor) -> tuple[Tensor, Tensor]:
    """Return orthonormal maps (slice, set, coil, z, y, x) and each set's background mask (slice, set, z, y, x).

    There are two sets if the object wraps around. The mask rises from 0 to 1 where neither calibration nor image data
    show signal. The phase of the maps is smooth over the object, and is independent of `batch.phase_coil`.

    Args:
        batch: slices that share their masks.
        sampling: their mask, on the grid of the results.
        transform: prewhitening and compression (slice, new coil, coil). The maps are in the new coils.
    """
    shape = sampling.mask.shape[-3:]
    if transform.shape[1] == 1:
        if sampling.is_accelerated:
            # One coil cannot unfold. Without a fully sampled centre the image would be aliased, so this raises.
            extract_calibration_blocks(batch, transform)
        maps = transform.new_ones(1).expand(len(transform), 1, 1, *shape)
        return maps, torch.zeros_like(maps[:, 0].real)

    blocks = extract_calibration_blocks(batch, transform)
    grid = [min(size, CONSTANTS.grid_size) for size in shape[1:]]
    espirit = compute_espirit_maps(blocks, grid)
    phase_coil = select_phase_coil(stack_blocks(blocks))
    first, second = espirit.vectors.unbind(1)
    first = extrapolate_maps(_remove_phase(first, phase_coil), espirit)
    second = normalise_maps(second - compute_inner_product(first, second) * first)
    in_object = apply_ramp(espirit.eigenvalues[:, :1], *CONSTANTS.object_eigenvalues)
    background = 1 - in_object * _detect_tissue(blocks, grid)
    wrapped = apply_ramp(espirit.eigenvalues[:, 1:], *CONSTANTS.wrapped_eigenvalues)

    kspace, mask = crop_kspace(batch.samples, sampling.mask, transform, grid)
    if batch.caipi_shifts:
        pilot = Pilot.solve_multiband(kspace, mask, first, background, batch.caipi_shifts)
    else:
        pilot = Pilot.solve(kspace, mask, first, background)
        if batch.calibration is not None and (shift := estimate_shift(pilot, first)) is not None:
            first, second, background, wrapped = (
                shift_maps(each, shift) for each in (first, second, background, wrapped)
            )
            pilot = Pilot.solve(kspace, mask, first, background)
    # Without aliases to suppress, a background penalty could only attenuate signal.
    background = background * (1 - pilot.detect_signal()) * (sampling.has_gaps or bool(batch.caipi_shifts))
    wrapped_signal = (pilot.measure_residual(second) * wrapped.sqrt()).amax((1, 2, 3, 4), keepdim=True)
    is_wrapped = wrapped_signal > CONSTANTS.min_wrapped_signal

    first = _upsample_maps(first, shape)
    if not is_wrapped.any():
        return first[:, None], resample_image(background, shape[1:]).clamp(0, 1)
    second_phase_coil = find_principal_coil(compute_gram_matrix((second * wrapped)[:, None]))
    second = _upsample_maps(_remove_phase(second, second_phase_coil), shape)
    second = normalise_maps(second - compute_inner_product(first, second) * first) * is_wrapped
    background = torch.cat([background, 1 - wrapped * is_wrapped], 1)
    return torch.stack([first, second], 1), resample_image(background, shape[1:]).clamp(0, 1)


def _detect_tissue(blocks: Sequence[Tensor], grid: Sequence[int]) -> Tensor:
    """Return (slice, 1, 1, y, x) on `grid` (y, x), rising from 0 to 1 where `blocks` show more than ghosts."""
    local_power = compute_power(compute_low_resolution_images(stack_blocks(blocks), (1, *grid))).sum(1, keepdim=True)
    relative_magnitude = (local_power / estimate_tissue_power(local_power).clamp_min(1e-20)).sqrt()
    return apply_ramp(relative_magnitude, *CONSTANTS.tissue_levels)


def _upsample_maps(maps: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolate `maps` (slice, coil, 1, y, x) to `shape` (1, y, x), without mixing opposite edges of the FOV."""
    for axis in reversed(PLANE):  # the larger array is then copied in whole rows
        old_size, new_size = maps.shape[axis], shape[axis]
        position = get_offsets(new_size, maps.device) * (old_size / new_size) + old_size // 2
        index = position.floor().long().clamp(0, old_size - 2)
        before, after = maps.index_select(axis, index), maps.index_select(axis, index + 1)
        weight = orient_vector(axis - 1, position - index)
        maps = torch.view_as_complex(torch.view_as_real(before).lerp_(torch.view_as_real(after), weight))
    return normalise_maps(maps)


def _remove_phase(maps: Tensor, phase_coil: Tensor) -> Tensor:
    """Return `maps` (slice, coil, 1, y, x) with zero phase in the virtual coil `phase_coil` (slice, 1, coil)."""
    return maps * compute_unit_phase(mix_coils(phase_coil, maps)).conj()
