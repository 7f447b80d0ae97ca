"""The reports of `demo` and `evaluate`: a printed table, the same metrics as JSON, and figures."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

import zsdugp
from gadget.sinks.atomic import write_atomically
from zsdugp.config.methods import METHODS
from zsdugp.errors import OutputError

if TYPE_CHECKING:
    import numpy as np
    from ismrmrd import Image

    from zsdugp.evaluation.comparison import Comparison
    from zsdugp.simulation.patterns import Pattern
    from zsdugp.simulation.qalas import QalasPlane
    from zsdugp.simulation.series import SimulatedSeries

# `paper` can take an hour on a CPU, so it runs only on request.
FAST_METHODS = [name for name, method in reversed(METHODS.items()) if not method.is_slow]
# The files of each report. The first holds its metrics.
COMPARISON_FILE_NAMES = "metrics.json", "comparison.png"
QALAS_FILE_NAMES = "qalas_metrics.json", "qalas_maps.png", "qalas_contrasts.png"
DIFFUSION_FILE_NAMES = "diffusion_metrics.json", "diffusion_maps.png"
# Above this ratio of noise to signal in the reference, the metrics favour the methods that retain noise.
_MAX_REFERENCE_NOISE = 0.08


def check_report_directory(directory: Path, names: Sequence[str]) -> None:
    """Raise `OutputError` if a file of `names` exists in `directory` without the metrics file of an earlier report."""
    with suppress(OSError, ValueError, TypeError):
        keys = set(json.loads((directory / names[0]).read_bytes()))
        if "version" in keys and (keys >= {"pattern", "methods"} or keys & {"median_ms", "map_errors"}):
            return
    for name in names:
        if os.path.lexists(directory / name):
            raise OutputError(f"{directory / name} exists and is not part of an earlier report; change --output")


def report_comparison(
    comparison: Comparison, pattern: Pattern, settings: zsdugp.Settings, directory: Path, quiet: bool
) -> None:
    """Write `comparison`, its `pattern` and `settings` to `directory`, and print its metrics unless `quiet`."""
    from gadget.sinks.figures import draw_comparison

    document = {
        "version": zsdugp.__version__,
        "pattern": asdict(pattern),
        "settings": settings.model_dump(exclude={"method"}),
        "methods": {
            trial.method: asdict(trial.metrics) | {"skipped_nrmse": trial.skipped_nrmse, "seconds": trial.seconds}
            for trial in comparison.trials
        },
    }
    with (
        write_atomically(directory / COMPARISON_FILE_NAMES[0]) as metrics_path,
        write_atomically(directory / COMPARISON_FILE_NAMES[1]) as figure_path,
    ):
        metrics_path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        draw_comparison(comparison, figure_path)
    if quiet:
        return
    headings = ("complex NRMSE", "magnitude NRMSE", "on skipped lines", "PSNR (dB)", "SSIM", "time (s)")
    table = Table("method", *(Column(heading, justify="right") for heading in headings), box=None)
    for trial in comparison.trials:
        metrics = trial.metrics
        errors = f"{metrics.complex_nrmse:.4f}", f"{metrics.magnitude_nrmse:.4f}", f"{trial.skipped_nrmse:.3f}"
        table.add_row(trial.method, *errors, f"{metrics.psnr_db:.1f}", f"{metrics.ssim:.3f}", f"{trial.seconds:.2f}")
    Console().print(table)
    if comparison.reference_noise > _MAX_REFERENCE_NOISE:
        Console().print(
            f"\nThe reference's own noise is {comparison.reference_noise:.2f} of its signal, and removing that counts "
            "as error. Compare the methods on the skipped lines."
        )


def report_qalas(plane: QalasPlane, masks: np.ndarray, images: Sequence[Image], directory: Path, quiet: bool) -> None:
    """Write the metrics and figures of a simulated QALAS reconstruction, and print the median relaxation times.

    Args:
        plane: The simulated ground truth.
        masks: The sampling masks (contrast, y, x).
        images: The reconstructed contrasts, followed by the maps.
        directory: Receives `QALAS_FILE_NAMES`.
        quiet: Print nothing.
    """
    import numpy as np

    from gadget.sinks.figures import draw_contrasts
    from gadget.sinks.maps import draw_maps

    maps = {image.meta["zsdugp_quantity"]: image for image in images if "zsdugp_quantity" in image.meta}
    contrasts = np.array([image.data[0, 0] for image in images[: len(masks)]])
    medians = plane.compute_medians(maps["T1map"].data[0, 0], maps["T2map"].data[0, 0])
    nrmse = plane.compute_nrmse(contrasts)
    document = {"version": zsdugp.__version__, "simulated": True, "nrmse": nrmse, "median_ms": medians}
    with (
        write_atomically(directory / QALAS_FILE_NAMES[0]) as metrics_path,
        write_atomically(directory / QALAS_FILE_NAMES[1]) as maps_path,
        write_atomically(directory / QALAS_FILE_NAMES[2]) as contrasts_path,
    ):
        metrics_path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        draw_maps(maps_path, list(maps.values()), "QALAS maps of a simulated head")
        draw_contrasts(contrasts_path, masks, plane.truth, contrasts, "A simulated QALAS plane")
    if quiet:
        return
    headings = Column("estimated (ms)", justify="right"), Column("true (ms)", justify="right")
    table = Table("simulated median", *headings, box=None, caption=f"magnitude NRMSE {nrmse:.4f}")
    for name, values in medians.items():
        table.add_row(name, f"{values['found']:.1f}", f"{values['true']:.1f}")
    Console().print(table)


def report_diffusion(
    series: SimulatedSeries,
    table: tuple[np.ndarray, np.ndarray],
    volumes: dict[str, np.ndarray],
    directory: Path,
    quiet: bool,
) -> None:
    """Write the metrics and the figure of a simulated diffusion scan, and print the errors of its maps.

    Args:
        series: The simulated ground truth.
        table: Its b-values and directions.
        volumes: The magnitudes (volume, y, x), by method.
        directory: Receives `DIFFUSION_FILE_NAMES`.
        quiet: Print nothing.
    """
    from gadget.sinks.figures import draw_diffusion
    from zsdugp.evaluation.tensors import compare_tensor_maps

    errors = {method: compare_tensor_maps(images, series, *table) for method, images in volumes.items()}
    map_errors = {method: {name: error._asdict() for name, error in maps.items()} for method, maps in errors.items()}
    document = {"version": zsdugp.__version__, "simulated": True, "map_errors": map_errors}
    with (
        write_atomically(directory / DIFFUSION_FILE_NAMES[0]) as metrics_path,
        write_atomically(directory / DIFFUSION_FILE_NAMES[1]) as figure_path,
    ):
        metrics_path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        draw_diffusion(figure_path, {"truth": series.truth, **volumes}, table, series.brain_mask)
    if quiet:
        return
    headings = (Column(heading, justify="right") for heading in ("median error in white matter", "NRMSE in the brain"))
    printed = Table("method", "simulated map", *headings, box=None)
    for method, maps in errors.items():
        for name, error in maps.items():
            printed.add_row(method, name, f"{error.median_error:+.1%}", f"{error.nrmse:.4f}")
    Console().print(printed)
