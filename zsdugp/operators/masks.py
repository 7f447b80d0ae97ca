"""Derivation and checks of sampling masks. It imports no torch, because the file readers use it too."""

from dataclasses import dataclass

import numpy as np

from zsdugp.config.settings import Settings
from zsdugp.errors import InputError
from zsdugp.operators.extent import Extent


@dataclass(frozen=True)
class MaskConstants:
    """Empirical."""

    # Relative to the RMS magnitude: a Fourier transform and its inverse turn a zero into less than this.
    rounding_level: float = 3e-5
    # Samples below that level are rounding errors if they are at least this fraction of all samples,
    min_rounded_fraction: float = 0.02
    # and if the decade above it holds at most this multiple of their count. Noise has far more samples there.
    max_next_decade_ratio: float = 0.1
    # A partial Fourier fraction below this is not explained by a few missing edge lines.
    max_partial_fraction: float = 0.9


CONSTANTS = MaskConstants()


def check_axes(mask: np.ndarray, is_nonzero: np.ndarray) -> None:
    """Raise `InputError` if the boolean `mask` (..., x) matches the data only with y and x swapped.

    `is_nonzero` (y, x) is true where k-space is not 0.
    """
    plane = np.atleast_2d(mask).any(tuple(range(mask.ndim - 2)))

    def matches_mask(samples: np.ndarray) -> bool:
        broadcast_axes = tuple(axis for axis, size in enumerate(plane.shape) if size == 1)
        return np.array_equal(plane, samples.any(broadcast_axes, keepdims=True))

    if matches_mask(is_nonzero.T) and not matches_mask(is_nonzero) and not mask.all():
        raise InputError(
            f"mask of shape {mask.shape} matches the lines along y, but broadcasts along x; give it as mask[:, None]"
            if mask.ndim == 1
            else f"mask of shape {mask.shape} matches k-space only with y and x swapped; transpose it"
        )


def find_padding(is_nonzero: np.ndarray) -> np.ndarray:
    """Return a mask, which broadcasts to `is_nonzero` (..., z, y, x), of the all-zero lines and columns.

    An isolated zero is not padding: it may be a quantised sample.
    """
    lines = is_nonzero.any(-1, keepdims=True)
    if lines.any(-2).reshape(-1, is_nonzero.shape[-3]).any(0).sum() == 1:  # a simulated object that is uniform along z
        lines = lines.any(-3, keepdims=True)
    return ~(lines & is_nonzero.any((-3, -2), keepdims=True)) & is_nonzero.any()


def find_skipped(kspace: np.ndarray) -> np.ndarray:
    """Return a mask (z, y, x) of where `kspace` (coil, z, y, x) holds only the rounding errors of an FFT round trip."""
    first_coil = abs(kspace[0])
    level = _compute_rounding_level(first_coil)
    zero_count, low_count, near_count = (np.count_nonzero(first_coil <= limit) for limit in (0, level, 10 * level))
    rounded_count, next_decade_count = low_count - zero_count, near_count - low_count
    if (
        rounded_count < CONSTANTS.min_rounded_fraction * first_coil.size
        or next_decade_count > CONSTANTS.max_next_decade_ratio * rounded_count
    ):
        return np.zeros(first_coil.shape, bool)
    max_magnitude = abs(kspace).max(0)
    return max_magnitude <= _compute_rounding_level(max_magnitude)


def _compute_rounding_level(magnitudes: np.ndarray) -> float:
    return CONSTANTS.rounding_level * float(np.square(magnitudes, dtype=float).mean()) ** 0.5


def find_measured_lines(has_data: np.ndarray, settings: Settings) -> np.ndarray:
    """Return a mask (line,) of the lines that `settings.acquired_fraction` keeps.

    `has_data` (line,) is true for nonzero lines. Raises `InputError` if both sides of k-space would be missing.
    """
    is_kept = np.ones_like(has_data)
    is_kept[settings.get_filled_lines(len(has_data))] = False
    if (has_data & ~is_kept).any():
        extent = Extent.from_mask(has_data)
        if extent.skipped not in (None, settings.filled_side) and extent.fraction < CONSTANTS.max_partial_fraction:
            raise InputError(
                f"the scan lacks its {extent.skipped} lines, and acquired_fraction={settings.acquired_fraction:g} "
                f"would drop the {settings.filled_side} ones too; omit it unless a console has filled those lines"
            )
    return is_kept
