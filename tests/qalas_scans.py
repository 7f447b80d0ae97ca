"""A small simulated QALAS scan, and its maps."""

from functools import cache

import numpy as np

import zsdugp
from gadget.mrd.builders import make_header
from gadget.sources.simulated import simulate_qalas_acquisitions, simulate_qalas_header
from tests.helpers import simulate_qalas_scan
from tests.scans import run_pipeline

SHAPE = (48, 40)
HEADER, HEADER_WITHOUT_TIMING = simulate_qalas_header((1, *SHAPE), 4), make_header((1, *SHAPE), (4, 192, 160))
FAST_OPTIONS = ("--method", "adaptive", "--preset", "fast", "-q")
SETTINGS = zsdugp.Settings(method="adaptive", preset="fast")
MAP_NAMES = ("T1map", "T2map", "PDmap", "IEmap")


def make_qalas_acquisitions():
    masks = np.ones((5, 1, SHAPE[0]), bool)
    masks[::2, :, :12] = masks[1::2, :, -12:] = False
    scan = simulate_qalas_scan()
    return simulate_qalas_acquisitions(scan.kspace.swapaxes(1, 2)[masks[:, 0]], masks, scan.noise)


@cache
def reconstruct_maps():
    """Return the T1, T2, proton density and inversion efficiency maps as (map, y, x)."""
    return np.array([image.data[0, 0] for image in run_pipeline(HEADER, make_qalas_acquisitions(), SETTINGS)][5:])
