"""One small input for each numerical path. `python -m tests.regression.cases` stores their current images.

Store them only for a change that is meant to alter images, after the benchmarks have confirmed it.
"""

from functools import partial
from pathlib import Path

import numpy as np

import zsdugp
from tests import helpers, scans
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.qalas import paper_masks
from zsdugp.simulation.scanner import simulate_low_field_scan

IMAGES_PATH = Path(__file__).with_name("images.npz")
SHAPE = (48, 40)


def reconstruct_arrays(kspace, arguments=None, **settings):
    return zsdugp.reconstruct(kspace, **(arguments or {}), settings=zsdugp.Settings(device="cpu", **settings)).image


def make_slice(coil_count=6, acceleration=2, seed=0):
    """Return k-space (1, coil, 1, y, x) at 5/8."""
    lines = Pattern(acceleration, 5 / 8, n_calibration_lines=14).embedded_lines(SHAPE[0])[:, None]
    return (helpers.simulate_head_scan(SHAPE, coil_count, seed=seed).kspace * lines)[None, :, None]


def reconstruct_slice(coil_count=6, acceleration=2, **settings):
    return reconstruct_arrays(make_slice(coil_count, acceleration), **settings)


def reconstruct_stack():
    return reconstruct_arrays(np.stack([make_slice(seed=seed) for seed in range(3)]))


def reconstruct_contrasts(coil_count):
    """The first two contrasts show one object, and the third another."""
    first, other = (make_slice(coil_count, min(coil_count, 2), seed) for seed in (0, 1))
    return reconstruct_arrays(np.concatenate([first, 0.6j * first, other]), preset="fast")


def reconstruct_with_reference():
    scan, lines = helpers.simulate_head_scan(SHAPE, 6), Pattern(2, 6 / 8).get_regular_lines(SHAPE[0])[:, None]
    arguments = {"mask": lines, "calibration": scan.kspace[:, None, 16:32], "noise": scan.noise}
    return reconstruct_arrays(scan.kspace[None, :, None], arguments, preset="fast", matrix="48x56", max_coils=4)


def reconstruct_averages():
    kspace = simulate_low_field_scan(SHAPE).kspace[None, :, None]
    repeats = np.stack([helpers.add_noise(kspace, 0.05 * abs(kspace).std(), seed) for seed in range(3)])
    return reconstruct_arrays(repeats.mean(0), {"repeats": repeats, "mask": (np.arange(SHAPE[0]) < 33)[:, None]})


def reconstruct_single_coil_volume():
    kspace = helpers.add_noise(helpers.simulate_volume_kspace((8, 24, 20)), 0.1) * (np.arange(8) < 6)[:, None, None]
    return reconstruct_arrays(kspace[None, None], preset="fast")


def reconstruct_volume(is_partial_on_all_axes=False):
    kspace = helpers.simulate_coil_volume(plane_count=10 if is_partial_on_all_axes else 4)
    if is_partial_on_all_axes:
        kspace = kspace * (np.arange(10) < 8)[:, None, None] * (np.arange(36) > 7)
    return reconstruct_arrays(kspace, preset="fast")


def reconstruct_qalas():
    kspace = helpers.simulate_qalas_scan().kspace * paper_masks(SHAPE, 3)[:, None]
    return reconstruct_arrays(kspace[:, :, None], qalas="published", preset="fast")


def reconstruct_acquisitions():
    acquisitions = [
        each for index in range(2) for each in scans.make_partial_fourier_scan(scans.KSPACE * (1 + index), slice=index)
    ]
    return scans.reconstruct_images(scans.make_scan_header(recon=(64, 48)), acquisitions, zsdugp.Settings(device="cpu"))


CASES = {
    **{
        method: partial(reconstruct_slice, method=method, paper_rounds=2, paper_steps=5)
        for method in ("zsdugp", "paper", "adaptive", "vcc-sense", "sense", "pocs", "homodyne", "zero-fill")
    },
    "preset-best": partial(reconstruct_slice, preset="best", smoothing=2),
    "single-coil": partial(reconstruct_slice, 1, 1),
    "single-coil-adaptive": partial(reconstruct_slice, 1, 1, method="adaptive"),
    "stack": reconstruct_stack,
    "contrasts": partial(reconstruct_contrasts, 6),
    "single-coil-contrasts": partial(reconstruct_contrasts, 1),
    "reference": reconstruct_with_reference,
    "averages": reconstruct_averages,
    "single-coil-volume": reconstruct_single_coil_volume,
    "volume": reconstruct_volume,
    "volume-partial-on-all-axes": partial(reconstruct_volume, is_partial_on_all_axes=True),
    "qalas": reconstruct_qalas,
    "acquisitions": reconstruct_acquisitions,
}

if __name__ == "__main__":
    np.savez(IMAGES_PATH, **{name: reconstruct_case() for name, reconstruct_case in CASES.items()})
