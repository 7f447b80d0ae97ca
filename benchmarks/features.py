"""The features that the fidelity benchmark inserts, and its measurements of edges and spots."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, optimize, special

LESION_DIAMETERS = (3, 4, 5, 6)
_BLOCK_SIDE = 12
_LINE_LENGTH = 14
_PHASE_DIAMETER = 10
_SPACING = 17
_ANATOMICAL_EDGE_COUNT = 400
_OVERSAMPLING = 4
_PLANE_AXES = (-2, -1)


def fft(image: np.ndarray) -> np.ndarray:
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image, _PLANE_AXES), norm="ortho"), _PLANE_AXES)


def ifft(kspace: np.ndarray) -> np.ndarray:
    return np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace, _PLANE_AXES), norm="ortho"), _PLANE_AXES)


@dataclass(frozen=True)
class Feature:
    kind: str
    centre: tuple[int, int]
    offset: float  # of the true centre from `centre`, along y, and for a block along x too
    sign: int
    shape: np.ndarray  # (y, x), 1 inside

    def sample_edges(self, image: np.ndarray, along_readout: bool = False) -> np.ndarray:
        """Return (2, sample): the depth inside two opposite edges of a block, and the value of `image` (y, x)."""
        image, (row, column) = (image.T, self.centre[::-1]) if along_readout else (image, self.centre)
        span = np.arange(-_BLOCK_SIDE // 2 - 3, _BLOCK_SIDE // 2 + 4)
        profile = image[row + span, column - 3 : column + 4].mean(1)
        return np.stack([_BLOCK_SIDE / 2 - abs(span - self.offset), profile])


def generate_features(tissue: np.ndarray, rng: np.random.Generator) -> list[Feature]:
    """Return non-overlapping bright and dark features at random positions in the mask `tissue` (y, x)."""
    kinds = [*(f"lesion {size}" for size in LESION_DIAMETERS), "line", "block"] * 3 + ["phase"]
    is_available, features = ndimage.binary_erosion(tissue, iterations=3), []
    rows, columns = np.indices(tissue.shape)
    for kind in reversed(kinds):
        if not is_available.any():
            break
        row, column = rng.choice(np.argwhere(is_available))
        is_available &= np.maximum(abs(rows - row), abs(columns - column)) > _SPACING * (0.6 if "lesion" in kind else 1)
        offset = 0 if kind == "line" else (rng.integers(_OVERSAMPLING) - 1) / _OVERSAMPLING
        shape = _rasterise_feature(kind, row + offset, column + offset * (kind == "block"), tissue.shape)
        features.append(Feature(kind, (row, column), offset, rng.choice([-1, 1]), shape))
    return features


def _rasterise_feature(kind: str, row: float, column: float, grid: tuple[int, ...]) -> np.ndarray:
    """Return the feature (y, x), rasterised on an oversampled grid and then band-limited to `grid`."""
    y = np.arange(grid[0] * _OVERSAMPLING)[:, None] / _OVERSAMPLING - row
    x = np.arange(grid[1] * _OVERSAMPLING) / _OVERSAMPLING - column
    if kind == "line":
        depth = np.minimum(0.5 - abs(y), _LINE_LENGTH / 2 - abs(x))
    elif kind == "block":
        depth = _BLOCK_SIDE / 2 - np.maximum(abs(y), abs(x))
    else:
        depth = (_PHASE_DIAMETER if kind == "phase" else int(kind.split()[1])) / 2 - np.hypot(y, x)
    fine_kspace = np.fft.fft2(np.clip(depth * _OVERSAMPLING + 0.5, 0, 1))
    band_indices = np.ix_(*(np.fft.fftfreq(size, 1 / size).round().astype(int) for size in grid))
    return np.fft.ifft2(fine_kspace[band_indices]).real / _OVERSAMPLING**2


def sample_anatomical_edges(image: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return (2, sample): the depth and mean profile in `image` of the strongest edges that cross y in `truth`."""
    steps = np.diff(ndimage.gaussian_filter(truth, (0.7, 1.0)), axis=0)
    is_peak = abs(steps) == ndimage.maximum_filter(abs(steps), (7, 1))
    is_peak[:3] = is_peak[-3:] = False
    strongest = np.argsort(-abs(steps) * is_peak, axis=None)[:_ANATOMICAL_EDGE_COUNT]
    rows, columns = np.unravel_index(strongest, steps.shape)
    span = np.arange(-2, 4)
    profile = (image[rows[:, None] + span, columns[:, None]] * np.sign(steps[rows, columns])[:, None]).mean(0)
    return np.stack([span - 0.5, (profile - profile[0]) / (profile[-1] - profile[0])])


def fit_edge_width(samples: list[np.ndarray]) -> float:
    """Return the 10% to 90% rise distance, in pixels, of one error function fitted to all `samples`."""
    depth, value = np.concatenate(samples, axis=1)
    (_, _, sigma), _ = optimize.curve_fit(
        lambda depth, low, step, sigma: low + step * special.ndtr(depth / sigma), depth, value, p0=(0, 1, 0.5)
    )
    return float(2.563 * sigma)


def compute_spot_contrast(image: np.ndarray) -> np.ndarray:
    """Return the difference between the 3x3 mean and the 9x9 median of `image` (y, x)."""
    return ndimage.uniform_filter(image, 3) - ndimage.median_filter(image, 9)


def find_spots(contrast: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    """Return the mask (y, x) of the local extrema of `contrast` whose magnitude exceeds `threshold`."""
    return (abs(contrast) == ndimage.maximum_filter(abs(contrast), 5)) & (abs(contrast) > threshold)
