"""Quantitative maps as a figure with colour bars."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import zsdugp
from gadget.sinks.geometry import Plane, compute_planes, group_by_series
from gadget.sinks.quantities import QUANTITIES
from gadget.sinks.spool import AnyImage

_COLOURMAPS = {"T1map": "magma", "T2map": "viridis"}
_WINDOW_MINIMA = {"IEmap": 50}
_PANEL_INCHES = 3.6
_MAX_ROW_COUNT = 3


def draw_maps(
    path: Path, images: Sequence[AnyImage], title: str = "QALAS maps, not for diagnosis", fingerprint: str = ""
) -> None:
    """Write a PNG figure with one column per map and one row for each of a few evenly spaced planes.

    Args:
        path: The output file.
        images: One series per map.
        title: The figure's heading.
        fingerprint: Stored as the PNG comment.
    """
    from matplotlib.figure import Figure

    series = [compute_planes(members) for members in group_by_series(images)]
    row_count = min(_MAX_ROW_COUNT, len(series[0]))
    size_inches = 1.15 * _PANEL_INCHES * len(series), _PANEL_INCHES * row_count + 0.6
    figure = Figure(figsize=size_inches, layout="constrained")
    figure.suptitle(title)
    columns = figure.subplots(row_count, len(series), squeeze=False, subplot_kw={"xticks": [], "yticks": []}).T
    for planes, panels in zip(series, columns, strict=True):
        meta = planes[0].image.meta
        quantity = next(quantity for quantity in QUANTITIES if quantity.name == meta["zsdugp_quantity"])
        for row, panel in enumerate(panels):
            plane = planes[(row + 1) * len(planes) // (row_count + 1)]
            colourmap = _COLOURMAPS.get(quantity.name, "gray")
            window = _WINDOW_MINIMA.get(quantity.name, 0), float(meta["WindowWidth"])
            panel.set_facecolor("black")
            pixels = np.ma.masked_equal(plane.pixels, 0)
            artist = panel.imshow(pixels, colourmap, clim=window, aspect=_compute_aspect(plane))
        panels[0].set_title(quantity.title)
        figure.colorbar(artist, ax=list(panels), label=quantity.unit or "the images' units", shrink=0.9)
    metadata = {"Software": f"zsdugp {zsdugp.__version__}", "Comment": fingerprint}
    figure.savefig(path, format="png", dpi=110, metadata=metadata)


def _compute_aspect(plane: Plane) -> float:
    width, height, _ = np.linalg.norm(plane.steps, axis=1)
    return float(height / width)
