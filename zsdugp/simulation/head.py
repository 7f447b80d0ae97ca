"""An axial head phantom with folded cortex, texture, and phase that varies rapidly near air and in fat."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy import ndimage


class Tissue(IntEnum):
    """The labels of `HeadPhantom.tissue`."""

    AIR = 0
    SCALP = 1
    FAT = 2
    BONE = 3
    MARROW = 4
    WHITE = 5
    NUCLEI = 6
    CORTEX = 7
    FLUID = 8
    LARGE_LESION = 9
    SMALL_LESION = 10


T1_WEIGHTED_MAGNITUDES = np.array([0, 0.4, 1.05, 0.07, 0.3, 0.75, 0.6, 0.5, 0.16, 1.0, 0.45])  # by `Tissue`


@dataclass(frozen=True)
class HeadPhantom:
    """Maps (y, x) of a head. It is asymmetric, so that a flipped image is detectable."""

    tissue: np.ndarray  # `Tissue` labels
    texture: np.ndarray  # a factor near 1
    phase: np.ndarray  # in radians


def make_coordinates(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the y and x coordinates of a grid of `shape` (y, x), each from -1 to 1 over the FOV."""
    y, x = ((np.arange(size) - size // 2) / (size / 2) for size in shape)
    return np.broadcast_to(y[:, None], shape), np.broadcast_to(x, shape)


def make_random_field(shape: tuple[int, int], cycle_count: float, rng: np.random.Generator) -> np.ndarray:
    """Return a real random field of `shape` (y, x), with variance 1 and about `cycle_count` cycles per FOV."""
    frequency = np.hypot(np.fft.fftfreq(shape[0], 1 / shape[0])[:, None], np.fft.fftfreq(shape[1], 1 / shape[1]))
    values = np.fft.ifft2(np.fft.fft2(rng.normal(size=shape)) * np.exp(-((2.5 * (frequency / cycle_count - 1)) ** 2)))
    return values.real / (values.real.std() + 1e-12)


def simulate_head(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Return a complex T1-weighted image of `shape` (y, x), with white matter at about 0.75. `rng` sets the anatomy."""
    head = make_head_phantom(shape, rng)
    return T1_WEIGHTED_MAGNITUDES[head.tissue] * head.texture * np.exp(1j * head.phase)


def make_head_phantom(shape: tuple[int, int], rng: np.random.Generator, scale: float = 1) -> HeadPhantom:
    """Return a phantom of `shape` (y, x), with its anatomy from `rng`. At a `scale` of 1 it nearly fills the FOV."""
    y, x = (coordinate / scale for coordinate in make_coordinates(shape))

    def compute_radius(centre: tuple[float, float], radii: tuple[float, float], slant: float = 0) -> np.ndarray:
        """Return the normalised radius (y, x) of an ellipse, which is below 1 inside it."""
        return np.hypot((y - centre[0]) / radii[0], (x - centre[1] - slant * (y - centre[0])) / radii[1])

    def make_field(cycle_count: float) -> np.ndarray:
        return make_random_field(shape, cycle_count, rng)

    radius = compute_radius((0, 0), (0.9, 0.8)) * (1 - 0.05 * np.clip(y * x**2, -1, 1) + 0.008 * make_field(3))
    brain = radius < 0.83
    sulci = (abs(make_field(9)) < 0.13) & (radius > 0.6 + 0.08 * make_field(5))
    fissure = (abs(x + 0.008 * make_field(6)) < 0.009) & (abs(y) > 0.3)
    fluid = brain & (sulci | fissure | (radius > 0.81))
    cortex = brain & (ndimage.distance_transform_edt(~fluid, sampling=[2 / size for size in shape]) < 0.026)
    fat = (radius > 0.925) & (radius < 0.975)
    nuclei = compute_radius((0.02, -0.22), (0.16, 0.07), 0.2) < 1
    nuclei |= compute_radius((0.03, 0.23), (0.15, 0.07), -0.2) < 1
    ventricles = compute_radius((0, -0.07), (0.24, 0.045), -0.1) < 1
    ventricles |= compute_radius((0.02, 0.08), (0.2, 0.04), 0.15) < 1

    tissue = np.zeros(shape, int)
    for region, label in (
        (radius < 1, Tissue.SCALP),
        (fat, Tissue.FAT),
        (radius < 0.91, Tissue.BONE),
        ((radius > 0.865) & (radius < 0.885), Tissue.MARROW),
        (brain, Tissue.WHITE),
        (nuclei, Tissue.NUCLEI),
        (cortex, Tissue.CORTEX),
        (fluid | ventricles, Tissue.FLUID),
        (compute_radius((0.33, 0.2), (0.035, 0.04)) < 1, Tissue.LARGE_LESION),
        (compute_radius((-0.3, -0.2), (0.016, 0.018)) < 1, Tissue.SMALL_LESION),
        (compute_radius((-0.79, 0.06), (0.035, 0.11)) < 1, Tissue.AIR),
    ):
        tissue[region] = label
    texture = 1 + (tissue == Tissue.MARROW) * make_field(14) / 3
    texture *= 1 + 0.03 * make_field(6) + 0.025 * make_field(20) + 0.025 * make_field(50)

    phase = 0.9 * x - 0.6 * y + 1.1 * (x * y + y**2) + 0.5 * fat + 0.03 * make_field(16)
    for air_y, air_x in ((-0.79, 0.06), (0.1, -0.78), (0.1, 0.78)):
        # An air cavity has a dipole susceptibility field.
        squared_distance = (y - air_y) ** 2 + (x - air_x) ** 2 + 0.006
        phase += 0.035 * ((y - air_y) ** 2 - (x - air_x) ** 2 + 0.002) / squared_distance**2
    return HeadPhantom(tissue, texture, phase)
