"""Phantoms and sampling for the calibration tests."""

import numpy as np

import zsdugp
from tests.helpers import (
    add_noise,
    fft,
)
from zsdugp.simulation.scanner import simulate_coil_maps

SENSE = zsdugp.Settings(method="sense", device="cpu")


def make_ellipse(size, radii, centre=(0, 0)):
    """Return a textured ellipse (y, x) of magnitude about 1. `radii` and `centre` are in half FOVs."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, size, endpoint=False)] * 2, indexing="ij")
    is_inside = np.hypot((y - centre[0]) / radii[0], (x - centre[1]) / radii[1]) < 1
    return is_inside * (1 + 0.1 * np.sin(17 * y + 5 * x) * np.cos(11 * x)) * np.exp(0.5j * y)


def simulate_kspace(image, coil_count=8, noise_std=0.005, seed=0):
    return add_noise(fft(image * simulate_coil_maps(image.shape, coil_count)), noise_std, seed)


def undersample(kspace, acceleration, acs_line_count=24):
    """Keep every `acceleration`-th line of `kspace` (..., y, x), and `acs_line_count` central lines."""
    offsets = np.arange(kspace.shape[-2]) - kspace.shape[-2] // 2
    return kspace * ((offsets % acceleration == 0) | (abs(offsets + 0.5) < acs_line_count / 2))[:, None]


def extract_reference(kspace):
    """Return the 24 central lines of `kspace` (..., y, x) as (..., 1, 24, x)."""
    centre = kspace.shape[-2] // 2
    return kspace[..., None, centre - 12 : centre + 12, :].copy()
