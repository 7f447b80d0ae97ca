"""Sampling patterns of partial Fourier scans."""

from dataclasses import dataclass
from itertools import cycle
from typing import Literal

import numpy as np
from scipy import ndimage

from zsdugp.errors import SettingsError
from zsdugp.simulation.head import make_coordinates

# Of the variable-density masks: the side of their ACS region in samples, and their partial Fourier fraction.
_ACS_SIZE, _PARTIAL_FOURIER_FRACTION = 16, 5 / 8


@dataclass(frozen=True)
class Pattern:
    """Regular undersampling with partial Fourier along y.

    Args:
        acceleration: the spacing of the acquired lines.
        fraction: the partial Fourier fraction, above 1/2 and at most 1.
        skipped: the omitted side: "early" for low ky, "late" for high ky.
        n_calibration_lines: the number of ACS lines.
    """

    acceleration: int = 1
    fraction: float = 5 / 8
    skipped: Literal["early", "late"] = "early"
    n_calibration_lines: int = 24

    def __post_init__(self) -> None:
        if not 0.5 < self.fraction <= 1:
            raise SettingsError(f"fraction is {self.fraction:g}, but must be above 1/2 and at most 1, such as 5/8")
        if self.acceleration < 1:
            raise SettingsError(f"acceleration is {self.acceleration}, but must be at least 1")

    def get_regular_lines(self, line_count: int) -> np.ndarray:
        """Return the mask (`line_count`,) of the evenly spaced imaging lines, which include the centre line."""
        return self._get_window(line_count) & ((np.arange(line_count) - line_count // 2) % self.acceleration == 0)

    def get_central_lines(self, line_count: int) -> np.ndarray:
        """Return the mask (`line_count`,) of the ACS lines of a separate reference scan."""
        return abs(np.arange(line_count) - line_count // 2 + 0.25) < self.n_calibration_lines / 2

    def embedded_lines(self, line_count: int) -> np.ndarray:
        """Return the mask (`line_count`,) of the imaging lines and the ACS lines inside the partial Fourier window."""
        is_acs = self.get_central_lines(line_count) & self._get_window(line_count)
        return self.get_regular_lines(line_count) | is_acs

    def _get_window(self, line_count: int) -> np.ndarray:
        window = np.arange(line_count) >= round(line_count * (1 - self.fraction))
        return window if self.skipped == "early" else window[::-1]


def make_variable_density_masks(
    shape: tuple[int, int], contrast_count: int, acceleration: float, seed: int = 0
) -> np.ndarray:
    """Return boolean masks (`contrast_count`, y, x) over the two phase-encoded axes `shape` of a volume.

    Each is elliptical, with a fully sampled centre and a density that falls outward, and each omits a different side
    of k-space, as in the paper. Each keeps 1 / `acceleration` of the grid, at positions that depend on `seed`.
    """
    rng, (y, x) = np.random.default_rng(seed), make_coordinates(shape)
    radius = np.hypot(y, x)
    is_central = (abs(y * shape[0] + 1) <= _ACS_SIZE) & (abs(x * shape[1] + 1) <= _ACS_SIZE)
    edge = 2 * _PARTIAL_FOURIER_FRACTION - 1
    windows = [y >= -edge, y <= edge, x >= -edge, x <= edge, (x + y) / np.sqrt(2) >= -edge]
    masks = np.zeros((contrast_count, *shape), bool)
    for mask, window in zip(masks, cycle(windows)):
        # Thresholding high-pass (blue) noise approximates Poisson-disc sampling.
        noise = rng.random(shape)
        for _ in range(8):
            noise -= ndimage.gaussian_filter(noise, 1.5, mode="wrap")
            noise = noise.argsort(None).argsort().reshape(shape) / noise.size
        rank = np.where(is_central, -1, np.where(window & (radius <= 1), noise * (radius + 0.15) ** 1.5, np.inf))
        mask.flat[rank.argsort(None)[: round(mask.size / acceleration)]] = True
    return masks
