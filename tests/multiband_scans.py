"""A simulated stack of slices in a two-row coil array, and its acquisition as a multiband scan."""

from functools import cache

import numpy as np

from tests.helpers import add_noise, fft, make_acquisitions
from tests.scans import CALIBRATION_ONLY, make_scan_header
from zsdugp.simulation.head import simulate_head
from zsdugp.simulation.scanner import simulate_coil_maps

SHAPE, SPACING_MM, NOISE_STD = (48, 32), 10, 0.005
LINE_OFFSETS = np.arange(SHAPE[0]) - SHAPE[0] // 2
REFERENCE_LINES = range(12, 36)


@cache
def simulate_stack(slice_count, contrast_exponent=1):
    """Return k-space (slice, coil, y, x) of slices that differ in anatomy, intensity and coil sensitivities."""
    ring, slices = simulate_coil_maps(SHAPE, 4), []
    for index in range(slice_count):
        head = simulate_head((SHAPE[0] - 8, SHAPE[1]), np.random.default_rng(index))
        image = np.pad(head, [(4, 4), (0, 0)]) * (1 - 0.05 * index)
        angle = np.pi * (index + 0.5) / slice_count
        maps = np.concatenate([np.cos(angle) * ring, np.sin(angle) * np.roll(ring, 1, 0).conj()])
        slices.append(fft(maps * abs(image) ** contrast_exponent * np.exp(1j * np.angle(image))))
    return np.array(slices, np.complex64)


def shift_slices(kspace, shifts):
    """Shift each slice of `kspace` (slice, coil, y, x) toward higher y by its entry of `shifts`, in FOVs."""
    return kspace * np.exp(-2j * np.pi * np.outer(shifts, LINE_OFFSETS))[:, None, :, None]


def make_multiband_header(factor, slice_count, calibration_encoding=0, xml=None):
    multiband = f"<multiband_factor>{factor}</multiband_factor>"
    multiband += f"<calibration_encoding>{calibration_encoding}</calibration_encoding>"
    limits = f"<slice><maximum>{slice_count - 1}</maximum></slice>"
    xml = xml or make_scan_header(SHAPE, replace=("</encodingLimits>", f"{limits}</encodingLimits>"))
    return xml.replace(b"</parallelImaging>", f"<multiband>{multiband}</multiband></parallelImaging>".encode())


def make_references(stack, lines=REFERENCE_LINES, counters=None, is_marked=True, **fields):
    """Return the lines of each slice of `stack`: marked with `idx.user[0]`, or else flagged as ACS lines."""
    fields = ({"user": (1, *[0] * 7)} if is_marked else {"flags": CALIBRATION_ONLY}) | fields
    return [
        line
        for index, (counter, kspace) in enumerate(zip(counters or range(len(stack)), stack, strict=True))
        for line in make_acquisitions(
            add_noise(kspace, NOISE_STD, index), lines, slice=counter, position=(0, 0, SPACING_MM * index), **fields
        )
    ]


def collapse_stack(stack, shifts):
    """Return the k-space (group, coil, y, x) of the groups of `stack`, whose bands have `shifts`."""
    shifted = shift_slices(stack, np.repeat(shifts, len(stack) // len(shifts)))
    return shifted.reshape(len(shifts), -1, *stack.shape[1:]).sum(0)


def make_collapsed_lines(groups, lines=None, counters=None, offset_mm=0, **fields):
    """Return the `lines` of `groups` (group, coil, y, x), at the position of their first band plus `offset_mm`."""
    return [
        line
        for index, (counter, kspace) in enumerate(zip(counters or range(len(groups)), groups, strict=True))
        for line in make_acquisitions(
            add_noise(kspace, NOISE_STD, 100 + index),
            lines,
            slice=counter,
            position=(0, 0, SPACING_MM * index + offset_mm),
            **fields,
        )
    ]
