"""Diffusion tensor fit, for the comparison of maps."""

from typing import NamedTuple

import numpy as np

from zsdugp.simulation.head import Tissue
from zsdugp.simulation.series import SimulatedSeries


class MapError(NamedTuple):
    median_error: float  # relative, in white matter
    nrmse: float  # in the brain


def compare_tensor_maps(
    images: np.ndarray, series: SimulatedSeries, b_values: np.ndarray, directions: np.ndarray
) -> dict[str, MapError]:
    """Return the errors of the `fit_tensor_maps` of `images` (volume, y, x), against those of the truth of `series`."""
    maps, true_maps = (fit_tensor_maps(volumes, b_values, directions) for volumes in (images, series.truth))
    is_white, is_brain = series.tissue == Tissue.WHITE, series.brain_mask
    return {
        name: MapError(
            float(np.median(maps[name][is_white]) / np.median(truth[is_white]) - 1),
            float(np.linalg.norm((maps[name] - truth)[is_brain]) / np.linalg.norm(truth[is_brain])),
        )
        for name, truth in true_maps.items()
    }


def fit_tensor_maps(images: np.ndarray, b_values: np.ndarray, directions: np.ndarray) -> dict[str, np.ndarray]:
    """Return "ADC" in mm^2/s and "FA", each (...), by weighted linear least squares.

    Args:
        images: magnitudes (volume, ...).
        b_values: (volume,), in s/mm^2.
        directions: unit vectors (volume, 3).
    """
    rows, columns = np.triu_indices(3)
    b_matrix = b_values[:, None] * directions[:, rows] * directions[:, columns] * np.where(rows == columns, 1, 2)
    design = np.c_[-b_matrix / 1000, np.ones(len(b_values))]
    signals = np.moveaxis(images, 0, -1).astype(float)
    log_signals = np.log(signals.clip(1e-3 * signals.max()))
    # The weights are the squared signals of an unweighted fit, since measured ones would bias the result.
    weights = np.exp(2 * log_signals @ (design @ np.linalg.pinv(design)))
    weighted = design.T * weights[..., None, :]
    elements = np.linalg.solve(weighted @ design, weighted @ log_signals[..., None])[..., :6, 0] / 1000
    tensors = np.zeros((*elements.shape[:-1], 3, 3))
    tensors[..., rows, columns] = elements
    eigenvalues = np.linalg.eigvalsh(tensors, "U").clip(1e-9)
    return {"ADC": eigenvalues.mean(-1), "FA": np.sqrt(1.5 * eigenvalues.var(-1) / (eigenvalues**2).mean(-1))}
