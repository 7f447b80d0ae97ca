"""Shifts along the phase-encoding axes that some converters leave in the samples.

The files do not say whether a shift was already removed. So the object's position in the first repetition decides.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import Header
from gadget.mrd.readouts import compute_energy, get_line_counters, is_calibration_only, trim_readout
from gadget.preprocessing.acquisitions import (
    buffer_repetition,
    copy_readout,
    drain_buffer,
    forward_until,
    is_encoded,
)

logger = logging.getLogger(__name__)

_AXIS_NAMES = ("partition", "phase")
# A profile is made from at least and at most this many adjacent lines around the k-space peak.
_MIN_LINE_COUNT, _MAX_LINE_COUNT = 4, 33
_PROFILE_SIZE = 128
_POSITIONS = np.fft.fftfreq(_PROFILE_SIZE)  # in FOVs from its centre
# The outer fifth of the FOV must have this many times the power of the central fifth, along z and along y.
# An excited slab always has less signal at its edges. A slice can have bright fat there, or wrap around.
_MIN_EDGE_RATIOS = (1.5, 8)
# Of the profile's peak power: the threshold of the object's support.
_SUPPORT_LEVEL = 0.03
# The data override the vendor's convention if that leaves the object this many times further from the FOV centre.
_MIN_OVERRIDE_RATIO = 3


def remove_sign_alternation(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Negate the odd partitions or lines of a scan whose object is split across the edge of the FOV."""
    if not header.conventions.may_alternate_sign:
        yield from acquisitions
        return
    if (first := (yield from forward_until(is_encoded, acquisitions))) is None:
        return
    buffered = buffer_repetition(first, acquisitions)
    axes = [axis for axis in (0, 1) if _is_wrapped(_compute_profile(buffered, axis), _MIN_EDGE_RATIOS[axis])]
    for axis in axes:
        logger.warning(
            "the samples alternate in sign along the %s axis, so the image is shifted back by half the FOV",
            _AXIS_NAMES[axis],
        )
    for readout in chain(drain_buffer(buffered), acquisitions):
        is_negated = axes and is_encoded(readout) and sum(get_line_counters(readout)[axis] for axis in axes) % 2
        yield copy_readout(readout, -readout.data) if is_negated else readout


def apply_phase_offset(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Move the FOV centre from the isocentre to each readout's `position`, along the phase and partition axes."""
    if not header.conventions.omits_phase_offset:
        yield from acquisitions
        return
    if (first := (yield from forward_until(partial(_has_offset, header), acquisitions))) is None:
        return
    buffered = buffer_repetition(first, acquisitions)
    signs = np.array([_select_offset_sign(header, buffered, axis) for axis in (0, 1)])
    for readout in chain(drain_buffer(buffered), acquisitions):
        if is_encoded(readout) and (shifts := signs * _compute_offsets(header, readout)).any():
            space = header.spaces[readout.encoding_space_ref]
            cycles = shifts @ np.subtract(get_line_counters(readout), (space.centre_partition, space.centre_line))
            readout = copy_readout(readout, readout.data * np.exp(2j * np.pi * cycles))
        yield readout


def _has_offset(header: Header, readout: Acquisition) -> bool:
    return is_encoded(readout) and bool(_compute_offsets(header, readout).any())


def _compute_offsets(header: Header, readout: Acquisition) -> np.ndarray:
    """Return the offset of `position` from the isocentre along (z, y), in encoded FOVs. It is 0 along z for a slice."""
    if readout.encoding_space_ref >= len(header.spaces):
        return np.zeros(2)
    space = header.spaces[readout.encoding_space_ref]
    fov_mm = np.array(space.encoded.fov_mm[:2]) * (space.plan.is_volume, 1)
    offsets_mm = np.array([readout.slice_dir[:], readout.phase_dir[:]]) @ readout.position[:]
    # Rounding of oblique directions leaves a small fraction of a voxel.
    is_offset = (fov_mm > 0) & np.isfinite(offsets_mm) & (abs(offsets_mm) * space.encoded.matrix[:2] > 0.01 * fov_mm)
    return np.divide(offsets_mm, fov_mm, out=np.zeros(2), where=is_offset)


def _select_offset_sign(header: Header, readouts: Sequence[Acquisition], axis: int) -> int:
    """Return 1 for the convention, 0 if the samples are already centred, and -1 if the offset has the other sign."""
    offsets = {id(line): _compute_offsets(header, line)[axis] for line in readouts if is_encoded(line)}
    readouts = [readout for readout in readouts if offsets.get(id(readout))]
    if not readouts:
        return 1
    sign, peak_readout = 1, max(readouts, key=compute_energy)
    offset = offsets[id(peak_readout)]
    if (profile := _compute_profile(readouts, axis)) is not None:
        is_object = profile - profile.min() > _SUPPORT_LEVEL * np.ptp(profile)
        centroid = np.exp(2j * np.pi * _POSITIONS) @ is_object
        distances = {factor: abs(np.angle(centroid * np.exp(-2j * np.pi * factor * offset))) for factor in (1, 0, -1)}
        nearest = min(distances, key=distances.__getitem__)
        sign = nearest if _MIN_OVERRIDE_RATIO * distances[nearest] < distances[1] else 1
    if sign:
        logger.warning(
            "this vendor's samples lack the FOV offset along the %s axis, so the image is shifted by %.1f mm",
            _AXIS_NAMES[axis],
            -sign * offset * header.spaces[peak_readout.encoding_space_ref].encoded.fov_mm[axis],
        )
    return sign


def _compute_profile(readouts: Sequence[Acquisition], axis: int) -> np.ndarray | None:
    """Return the power at `_POSITIONS` along z (0) or y (1), or None if too few adjacent lines were acquired."""
    columns: dict[tuple[int, ...], dict[int, Acquisition]] = {}  # the lines along `axis`, by all other counters
    for readout in filter(is_encoded, readouts):
        counters, line = readout.idx, get_line_counters(readout)
        frame = counters.repetition, counters.set, counters.phase, counters.slice, counters.contrast, counters.average
        key = readout.encoding_space_ref, *frame, *trim_readout(readout)[0].shape, line[1 - axis]
        columns.setdefault(key, {})[line[axis]] = readout
        if is_calibration_only(readout):  # a separate reference may have another contrast than the image lines
            columns.setdefault((*key, -1), {})[line[axis]] = readout
    best_score, best_run = 0.0, []
    for lines in columns.values():
        energies = {index: compute_energy(readout) for index, readout in lines.items()}
        first = last = peak = max(energies, key=energies.__getitem__)
        while energies.get(first - 1) and peak - first < _MAX_LINE_COUNT // 2:
            first -= 1
        while energies.get(last + 1) and last - peak < _MAX_LINE_COUNT // 2:
            last += 1
        run = [lines[index] for index in range(first, last + 1)]
        is_uniform = len({is_calibration_only(readout) for readout in run}) == 1
        # Of two runs with the same peak, prefer one of a single kind.
        if len(run) >= _MIN_LINE_COUNT and best_score < (score := energies[peak] * (1 + 9 * is_uniform)) < np.inf:
            best_score, best_run = score, run
    if not best_run:
        return None
    samples = np.stack([trim_readout(readout)[0] for readout in best_run]).astype(complex)
    return np.square(abs(np.fft.ifft(samples, _PROFILE_SIZE, axis=0))).sum((1, 2))


def _is_wrapped(profile: np.ndarray | None, min_edge_ratio: float) -> bool:
    if profile is None:
        return False
    return bool(profile[abs(_POSITIONS) > 0.4].mean() > min_edge_ratio * profile[abs(_POSITIONS) < 0.1].mean())
