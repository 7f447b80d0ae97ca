"""PNG figures that compare reconstructions with a reference."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from zsdugp.evaluation.comparison import Comparison
from zsdugp.evaluation.tensors import fit_tensor_maps
from zsdugp.operators.fourier import PLANE, to_kspace

_ERROR_GAIN = 5
_PANEL_INCHES = 2.6
_KSPACE_DECADES = 4
_MAP_WINDOWS = {"ADC": 3e-3, "FA": 1}  # ADC is in mm^2/s


def draw_comparison(comparison: Comparison, path: Path) -> None:
    """Plot the first contrast of `comparison` to `path`: image, error and k-space of the reference and each method."""
    reference = comparison.reference[0]
    window_max = np.quantile(abs(reference), 0.995)
    column_count = 1 + len(comparison.trials)
    aspect = np.clip(reference.shape[0] / reference.shape[1], 0.5, 2)
    figure = Figure(figsize=(_PANEL_INCHES * column_count, 3 * (_PANEL_INCHES * aspect + 0.3)), layout="constrained")
    panels = figure.subplots(3, column_count, subplot_kw={"xticks": [], "yticks": []})

    def draw_panel(row: int, column: int, title: str, values: np.ndarray, vmax: float, cmap: str = "gray") -> None:
        panels[row, column].imshow(values, cmap=cmap, vmin=0, vmax=vmax)
        panels[row, column].set_title(title, fontsize=10)

    def compute_spectrum(image: np.ndarray) -> np.ndarray:
        return abs(to_kspace(torch.from_numpy(image), PLANE).numpy())

    def to_log_scale(values: np.ndarray, peak: float) -> np.ndarray:
        return np.log10(values / peak * 10**_KSPACE_DECADES + 1)

    measured = np.linalg.norm(comparison.measured[0].astype(complex), axis=0)
    peak = compute_spectrum(reference).max()
    draw_panel(0, 0, "reference", abs(reference), window_max)
    draw_panel(1, 0, "acquired k-space", to_log_scale(measured, measured.max()), _KSPACE_DECADES)
    draw_panel(2, 0, "reference k-space", to_log_scale(compute_spectrum(reference), peak), _KSPACE_DECADES)
    for column, trial in enumerate(comparison.trials, start=1):
        image = trial.image[0]
        error_title = f"error x{_ERROR_GAIN}, NRMSE {trial.metrics.magnitude_nrmse:.3f}"
        draw_panel(0, column, trial.method, abs(image), window_max)
        draw_panel(1, column, error_title, abs(abs(image) - abs(reference)), window_max / _ERROR_GAIN, "inferno")
        draw_panel(2, column, "k-space", to_log_scale(compute_spectrum(image), peak), _KSPACE_DECADES)
    figure.savefig(path, format="png", dpi=110)


def draw_contrasts(path: Path, masks: np.ndarray, truth: np.ndarray, reconstructed: np.ndarray, title: str) -> None:
    """Plot `masks` and the magnitudes `truth` and `reconstructed`, each (contrast, y, x), to `path` under `title`."""
    window_max = np.quantile(truth, 0.995)
    rows = {
        "acquired": (masks, 1, "gray"),
        "truth": (truth, window_max, "gray"),
        "reconstructed": (reconstructed, window_max, "gray"),
        f"error x{_ERROR_GAIN}": (abs(reconstructed - truth), window_max / _ERROR_GAIN, "inferno"),
    }
    figure = Figure(figsize=(0.9 * _PANEL_INCHES * len(truth), _PANEL_INCHES * len(rows)), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(rows), len(truth), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for index, panel in enumerate(grid[0]):
        panel.set_title(f"contrast {index}", fontsize=10)
    for panels, (name, (planes, max_value, colourmap)) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(name)
        for panel, plane in zip(panels, planes, strict=True):
            panel.imshow(plane, cmap=colourmap, vmin=0, vmax=max_value)
    figure.savefig(path, format="png", dpi=110)


def draw_diffusion(
    path: Path, volumes: dict[str, np.ndarray], table: tuple[np.ndarray, np.ndarray], mask: np.ndarray
) -> None:
    """Plot the first two of each set of `volumes` (volume, y, x) to `path`, and its ADC and FA inside `mask`.

    `table` holds the b-values and directions. The first set determines the windows.
    """
    image_windows = np.quantile(next(iter(volumes.values()))[:2], 0.995, axis=(1, 2))
    titles = [*(f"b = {b_value:g}" for b_value in table[0][:2]), *_MAP_WINDOWS]
    figure = Figure(figsize=(_PANEL_INCHES * len(titles), _PANEL_INCHES * len(volumes)), layout="constrained")
    grid = figure.subplots(len(volumes), len(titles), subplot_kw={"xticks": [], "yticks": []})
    for panel, title in zip(grid[0], titles, strict=True):
        panel.set_title(title, fontsize=10)
    for panels, (name, images) in zip(grid, volumes.items(), strict=True):
        panels[0].set_ylabel(name)
        planes = [*images[:2], *(values * mask for values in fit_tensor_maps(images, *table).values())]
        for panel, plane, max_value in zip(panels, planes, [*image_windows, *_MAP_WINDOWS.values()], strict=True):
            panel.imshow(plane, cmap="gray", vmin=0, vmax=max_value)
    figure.savefig(path, format="png", dpi=110)


def draw_steps(path: Path, images: dict[str, np.ndarray]) -> None:
    """Plot the magnitudes `images` (y, x), by title, to `path`: each step above its error against the last."""
    *_, truth = images.values()
    window_max = np.quantile(truth, 0.995)
    figure = Figure(figsize=(_PANEL_INCHES * len(images), 2.5 * _PANEL_INCHES), layout="constrained")
    grid = figure.subplots(2, len(images), subplot_kw={"xticks": [], "yticks": []})
    for (title, image), (image_panel, error_panel) in zip(images.items(), grid.T, strict=True):
        image_panel.imshow(image, cmap="gray", vmin=0, vmax=window_max)
        image_panel.set_title(title, fontsize=10)
        error_panel.imshow(abs(image - truth), cmap="inferno", vmin=0, vmax=window_max / 2)
        error_panel.set_title(
            f"error x2, NRMSE {np.linalg.norm(image - truth) / np.linalg.norm(truth):.3f}", fontsize=10
        )
    grid[1, -1].set_visible(False)
    figure.savefig(path, format="png", dpi=110)
