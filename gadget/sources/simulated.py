"""Simulated k-space as an MRD header and acquisitions."""

import ismrmrd
import numpy as np

from gadget.mrd.builders import make_header, make_noise_readout, make_readout
from zsdugp.config.qalas_protocol import PUBLISHED_PROTOCOL
from zsdugp.simulation.patterns import Pattern

_DWELL_TIME_US = 5.0
_SLICE_THICKNESS_MM = 5.0


def simulate_header(shape: tuple[int, int], pattern: Pattern) -> bytes:
    """Return the XML header of a matrix `shape` (y, x) of 1 mm pixels, sampled by `pattern` with embedded ACS."""
    lines = np.flatnonzero(pattern.embedded_lines(shape[0])).tolist()
    return make_header((1, *shape), (_SLICE_THICKNESS_MM, *shape), 63.5e6, (lines[0], lines[-1]), pattern.acceleration)


def simulate_acquisitions(kspace: np.ndarray, noise: np.ndarray, pattern: Pattern) -> list[ismrmrd.Acquisition]:
    """Return a readout of `noise` (coil, sample), then the lines of `pattern` from `kspace` (slice, coil, y, x)."""
    line_count = kspace.shape[2]
    is_regular, is_central = pattern.get_regular_lines(line_count), pattern.get_central_lines(line_count)
    readouts = [make_noise_readout(noise, sample_time_us=_DWELL_TIME_US)]
    for index, slice_kspace in enumerate(kspace):
        position_mm = 0, 0, _SLICE_THICKNESS_MM * index
        for line in np.flatnonzero(pattern.embedded_lines(line_count)):
            readout = make_readout(slice_kspace[:, line], sample_time_us=_DWELL_TIME_US, position=position_mm)
            readout.idx.kspace_encode_step_1, readout.idx.slice = int(line), index
            if is_central[line]:
                imaging_flag = ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING
                readout.set_flag(imaging_flag if is_regular[line] else ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
            readouts.append(readout)
        readouts[-1].set_flag(ismrmrd.ACQ_LAST_IN_SLICE)
    return readouts


def simulate_qalas_header(grid: tuple[int, int, int], voxel_mm: float) -> bytes:
    """Return the XML header of `grid` (z, y, x) with isotropic `voxel_mm`, and the published QALAS timing."""
    timing = {f"qalas_{name}": value for name, value in vars(PUBLISHED_PROTOCOL).items()}
    return make_header(grid, [voxel_mm * size for size in grid], 123.2e6, parameters=timing)


def simulate_qalas_acquisitions(lines: np.ndarray, masks: np.ndarray, noise: np.ndarray) -> list[ismrmrd.Acquisition]:
    """Return a readout of `noise` (coil, sample), then `lines` (line, coil, x) at `masks` (contrast, z, y)."""
    readouts = [make_noise_readout(noise, sample_time_us=_DWELL_TIME_US)]
    for samples, indices in zip(lines, np.argwhere(masks).tolist(), strict=True):
        readouts.append(make_readout(samples, sample_time_us=_DWELL_TIME_US))
        counters = readouts[-1].idx
        counters.contrast, counters.kspace_encode_step_2, counters.kspace_encode_step_1 = indices
    return readouts
