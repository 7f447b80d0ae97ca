"""Construction of a validated `KSpace`, from dense arrays or from acquired lines."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from zsdugp.config.limits import check_size
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.lines import BLOCK_LINE_COUNT, Lines
from zsdugp.data.tensors import Array, broadcast_argument, to_complex_tensor, to_tensor
from zsdugp.errors import InputError
from zsdugp.operators.masks import check_axes, find_measured_lines, find_padding, find_skipped


def build_dense_kspace(kspace: Array, mask: Array | None, settings: Settings) -> KSpace:
    """Return `kspace` (..., contrast, coil, z, y, x) with its leading axes flattened, and its mask derived."""
    shape = tuple(np.shape(kspace)) if hasattr(kspace, "shape") else ()
    if len(shape) < 5 or 0 in shape:
        raise InputError(
            f"kspace has shape {shape}, but needs a complex array (y, x), (coil, y, x), (contrast, coil, y, x) "
            "or (..., contrast, coil, z, y, x)"
        )
    check_size(shape[-5], shape[-4], shape[-3:])
    settings.check_contrasts(shape[-5])
    samples = to_complex_tensor("kspace", kspace, allows_real=False).reshape(-1, *shape[-5:])
    return KSpace(samples, _derive_mask(samples, mask, shape[:-5], settings))


def build_line_kspace(lines: Lines, grid: Sequence[int], settings: Settings, max_dense_sample_count: int) -> KSpace:
    """Return one multi-coil volume on `grid` (z, y, x). Its reconstruction overwrites the samples of `lines`."""
    # The mask depends only on the magnitudes of the first and the strongest coil.
    blocks = (block.abs() for block in lines.samples.split(BLOCK_LINE_COUNT))
    magnitudes = torch.cat([torch.stack([block[:, 0], block.amax(1)], 1) for block in blocks])
    dense, mask = replace(lines, samples=magnitudes).to_dense(grid)
    shape = (1, lines.contrast_count, lines.samples.shape[1], *grid)
    samples, mask = torch.empty(shape, device="meta"), _derive_mask(dense[None], mask, (), settings)
    return KSpace(samples, mask, lines=lines, max_dense_sample_count=max_dense_sample_count)


def attach_calibration(
    kspace: KSpace,
    leading_shape: tuple[int, ...],
    calibration: Array | None,
    maps: Array | None,
    noise: Array | None,
    phase_coil: Array | None,
) -> KSpace:
    """Return `kspace` with these arguments of `zsdugp.reconstruct`, whose leading axes have `leading_shape`."""
    slice_count, _, coil_count, *grid = kspace.shape
    if calibration is not None and maps is not None:
        raise InputError("both calibration and maps were given; pass one of them")
    if calibration is not None:
        values = to_complex_tensor("calibration", calibration)
        # It has a contrast axis if it has as many axes as k-space.
        contrast_shape = values.shape[-5:-4] if values.ndim == len(leading_shape) + 5 else ()
        values = _check_coil_array("calibration", values, leading_shape, coil_count, None, contrast_shape)
        kspace = replace(kspace, calibration=values if contrast_shape else values[:, None])
    if maps is not None:
        values = to_complex_tensor("maps", maps)
        kspace = replace(kspace, maps=_check_coil_array("maps", values, leading_shape, coil_count, grid))
    if noise is not None:
        values = to_complex_tensor("noise", noise)
        if values.ndim != 2 or values.shape[0] != coil_count or values.shape[1] == 0:
            raise InputError(f"noise has shape {tuple(values.shape)}, but needs (coil, sample) with {coil_count} coils")
        if values.any():  # simulators write noise scans of zeros
            kspace = replace(kspace, noise=values.expand(slice_count, -1, -1))
    if phase_coil is not None:
        values = to_complex_tensor("phase_coil", phase_coil)
        values = broadcast_argument("phase_coil", values, (*leading_shape, coil_count), "..., coil")
        if not values.any(-1).all():
            raise InputError("phase_coil is all zero for a slice; give some coil a weight")
        kspace = replace(kspace, phase_coil=values.reshape(-1, 1, coil_count))
    return kspace


def attach_caipi_shifts(kspace: KSpace, caipi_shifts: Sequence[float] | None, settings: Settings) -> KSpace:
    """Return `kspace` as a multiband scan with `caipi_shifts`, if its calibration and `settings` can separate it."""
    if caipi_shifts is None:
        return kspace
    values = to_tensor("caipi_shifts", caipi_shifts)
    if values.ndim != 1 or len(values) < 2 or values.is_complex() or not values.isfinite().all():
        raise InputError(f"caipi_shifts is {caipi_shifts}, but needs one shift in FOVs for each of two or more slices")
    band_count, coil_count = len(values), min(kspace.shape[2], settings.max_coils)
    if kspace.shape[-3] > 1:
        raise InputError(f"multiband k-space has {kspace.shape[-3]} partitions; only 2D slices are supported")
    if kspace.calibration is None or kspace.calibration.shape[1] != band_count:
        raise InputError(
            f"caipi_shifts has {band_count} slices, so calibration needs their single-band references, "
            f"as (..., {band_count}, coil, 1, y, x)"
        )
    if coil_count < band_count:
        raise InputError(
            f"{band_count} simultaneous slices cannot be separated with {coil_count} coils; "
            "keep all receive channels, and set max_coils above the multiband factor"
        )
    return replace(kspace, caipi_shifts=tuple(values.tolist()))


def check_repeats(repeats: Array, shape: Sequence[int]) -> Tensor:
    """Return `repeats` (repeat, *shape) as (repeat, slice, contrast, coil, z, y, x)."""
    values = to_complex_tensor("repeats", repeats)
    if values.shape[1:] != tuple(shape):
        raise InputError(f"repeats has shape {tuple(values.shape)}, but needs (repeat, {str(tuple(shape))[1:]}")
    return values.reshape(len(values), math.prod(shape[:-5]), *shape[-5:])


def _derive_mask(samples: Tensor, mask: Array | None, leading_shape: Sequence[int], settings: Settings) -> Tensor:
    """Return the acquired samples (slice, contrast, z, y, x) of `samples` (slice, contrast, coil, z, y, x)."""
    is_acquired = is_nonzero = samples.any(2)
    for index in np.ndindex(*samples.shape[:2]):
        is_nonzero.numpy()[index] &= ~find_skipped(samples.numpy()[index])
    if mask is not None:
        values = to_tensor("mask", mask)
        if not ((values == 0) | (values == 1)).all():
            raise InputError("mask holds values other than 0 and 1; pass a boolean array")
        check_axes(values.numpy() != 0, is_nonzero.flatten(0, -3).any(0).numpy())
        shape = (*leading_shape, *is_nonzero.shape[1:])
        is_acquired = broadcast_argument("mask", values != 0, shape, "..., contrast, z, y, x")
        is_acquired = is_acquired.reshape(is_nonzero.shape) & ~torch.from_numpy(find_padding(is_nonzero.numpy()))
    if settings.acquired_fraction < 1:
        lines = is_acquired.movedim(-3 if is_acquired.shape[-3] > 1 else -2, 0)
        lines[~find_measured_lines(lines.flatten(1).any(1).numpy(), settings)] = False
    if not is_acquired.any():
        raise InputError("kspace has no acquired samples; check it, and the mask")
    return is_acquired


def _check_coil_array(
    name: str,
    values: Tensor,
    leading_shape: tuple[int, ...],
    coil_count: int,
    grid: Sequence[int] | None,
    contrast_shape: Sequence[int] = (),
) -> Tensor:
    """Return `values` as (slice, *contrast_shape, coil, z, y, x). Without `grid`, it may have any."""
    expected = (coil_count, *(grid or values.shape[-3:]))
    if values.ndim < 4 or values.shape[-4:] != expected:
        sizes = f"ending in {expected}" if grid else f"with {coil_count} coils"
        raise InputError(f"{name} has shape {tuple(values.shape)}, but needs (..., coil, z, y, x) {sizes}")
    expected = (*contrast_shape, *expected)
    values = broadcast_argument(name, values, leading_shape + expected, "..., coil, z, y, x")
    values = values.reshape(math.prod(leading_shape), *expected)
    if not values.flatten(1).any(1).all():
        raise InputError(f"{name} is all zero for a slice; pass nonzero values or omit the argument")
    return values
