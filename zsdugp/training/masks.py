"""Random Cartesian sampling patterns, as centred arrays (example, contrast, y, x or 1) of 0 and 1."""

from typing import NamedTuple

import torch
from torch import Tensor

from zsdugp.operators.fourier import get_offsets
from zsdugp.training.sampler import Sampler


class Masks(NamedTuple):
    """The sampling of a batch."""

    measured: Tensor  # 1 where acquired
    skipped: Tensor  # 1 outside the partial Fourier window


def draw_line_masks(sampler: Sampler, contrast_count: int, coil_count: Tensor) -> Masks:
    """Draw `contrast_count` uniform or random ky patterns. `coil_count` (example, 1, 1, 1) limits the acceleration."""
    uniform, line = sampler.draw_uniform, get_offsets(sampler.shape[0], sampler.device)[:, None]
    window = _draw_window(sampler, line / sampler.shape[0], contrast_count, 0.92)
    acceleration = (uniform(1.85, 4.9) + sampler.draw_flag(0.08) * uniform(0, 2)).minimum(0.6 * coil_count)
    acceleration = acceleration.floor().clamp_min(1)
    shift = (uniform(0, 1, contrast_count) * acceleration).floor() * sampler.draw_flag(0.3)
    regular = (line + shift) % acceleration == 0
    probability = (1.5 - 2 * line.abs() / sampler.shape[0]) / acceleration
    random = (torch.rand_like(window) < probability) | (acceleration == 1)
    is_random = sampler.draw_flag(0.08)
    calibration = (line + 0.5).abs() < sampler.draw_flag(0.55).maximum(is_random) * uniform(4, 14)
    return Masks(window * (torch.where(is_random > 0, random, regular) | calibration), 1 - window)


def draw_single_coil_masks(sampler: Sampler, contrast_count: int) -> Masks:
    """Draw `contrast_count` patterns with partial Fourier along y, and in some examples along x too."""
    y, x = (get_offsets(size, sampler.device) / size for size in sampler.shape)
    window = _draw_window(sampler, y[:, None], contrast_count, 0.94) * _draw_window(sampler, x, contrast_count, 0.1)
    is_kept = torch.rand_like(window[..., :1]) > 0.02 * sampler.draw_flag(0.1) * (y.abs() > 0.03)[:, None]
    return Masks(window * is_kept, 1 - window)


def draw_plane_masks(sampler: Sampler, contrast_count: int, coil_count: Tensor) -> Masks:
    """Draw `contrast_count` 2D patterns: CAIPI lattices, variable density, or lines with an asymmetric echo.

    `coil_count` (example, 1, 1, 1) limits the acceleration.
    """
    uniform, (row_count, column_count) = sampler.draw_uniform, sampler.shape
    row, column = get_offsets(row_count, sampler.device)[:, None], get_offsets(column_count, sampler.device)
    y, x = row / row_count, column / column_count
    window = _draw_window(sampler, y, contrast_count, 0.85) * _draw_window(sampler, x, contrast_count, 0.45)
    row_step = uniform(2, 4.3).minimum(0.6 * coil_count).floor()
    column_step = uniform(1, 3.5).minimum(0.8 * coil_count / row_step).floor().clamp_min(1)
    shift = (uniform(0, 1, contrast_count) * column_step).floor() * sampler.draw_flag(0.5)
    sheared = column + shift + (uniform() * column_step).floor() * (row / row_step).floor()
    lattice = (row % row_step == 0) & (sheared % column_step == 0)

    radius = 2 * torch.hypot(y, x)
    density = (radius + 0.15) ** -uniform(0.3, 1.6)
    acceleration = sampler.draw_log_uniform(2.5, 7 if contrast_count == 1 else 14).minimum(1.2 * coil_count)
    random = torch.rand_like(window) < density / density.mean((2, 3), keepdim=True) / acceleration
    is_random = sampler.draw_flag(0.3 if contrast_count == 1 else 0.6)
    half_width = sampler.draw_flag(0.6).maximum(is_random) * uniform(3, 12)
    calibration = (row.abs() < half_width) & ((column.abs() < half_width) | ((column_step == 1) & (is_random == 0)))
    shutter = radius < 2 - sampler.draw_flag(0.2).maximum(is_random * sampler.draw_flag(0.7))
    return Masks(window * shutter * (torch.where(is_random > 0, random, lattice) | calibration), 1 - window)


def _draw_window(sampler: Sampler, frequency: Tensor, contrast_count: int, probability: float) -> Tensor:
    """Return a window along `frequency` (cycles per pixel), which is partial with `probability`."""
    fraction = sampler.draw_uniform(0.59, 0.78) + sampler.draw_flag(0.2) * sampler.draw_uniform(-0.05, 0.17)
    flip_count = sampler.draw_flag(0.5) + sampler.draw_flag(0.6) * sampler.draw_flag(0.5, contrast_count)
    side = 1 - 2 * (flip_count % 2)
    return (side * frequency >= 0.5 - fraction - (1 - sampler.draw_flag(probability))).float()
