"""The acquisition stages for multiband scans. After them, a slice group is one slice with a reference for each band."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import Header
from gadget.mrd.multiband import BandReference, make_reference_error
from gadget.mrd.readouts import get_slice_position_mm, is_calibration_only, orient_readouts
from gadget.preprocessing.acquisitions import (
    buffer_repetition,
    copy_readout,
    drain_buffer,
    has_samples,
    is_encoded,
)
from gadget.preprocessing.epi.cartesian import resize_centred
from gadget.preprocessing.multiband.caipi import CONSTANTS, find_reference_shifts, match_references
from zsdugp.config.limits import MIN_ACS_LINE_COUNT
from zsdugp.errors import InputError

# The shifts are fitted to at most this many central lines and samples, of this many virtual coils.
_MAX_LINE_COUNT, _SAMPLE_COUNT, _COIL_COUNT = 32, 32, 8
_MIN_MATCHED_LINE_COUNT = 4  # of the image lines


class _SliceGroup(NamedTuple):
    references: list[list[Acquisition]]  # of each band, in spatial order
    reference_shifts: np.ndarray  # (band,), in FOVs
    image_shifts: np.ndarray
    blip_phases: np.ndarray  # (period,): the phase factor that all bands share, on consecutive acquired lines
    first_line: int  # the counter of a line with `blip_phases[0]`
    acceleration: int


def flag_single_band_references(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Flag the single-band reference of a multiband scan and its navigators as calibration data."""
    if (space_index := _find_multiband_space(header)) is None:
        yield from acquisitions
        return
    reference_spaces = {header.spaces[space_index].multiband_reference_space} - {space_index}
    for readout in acquisitions:
        if has_samples(readout) and (readout.idx.user[0] == 1 or readout.encoding_space_ref in reference_spaces):
            readout = copy_readout(readout)
            readout.set_flag(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
            readout.clear_flag(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING)
        yield readout


def group_multiband_slices(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Replace the reference of a multiband scan by `BandReference` lines, and label each group as its first band.

    Raises:
        InputError: at the end of the first repetition, if the reference is missing or does not match the image lines.
    """
    if (space_index := _find_multiband_space(header)) is None:
        yield from acquisitions
        return

    def is_collapsed(readout: Acquisition) -> bool:
        return is_encoded(readout) and not is_calibration_only(readout) and readout.encoding_space_ref == space_index

    def is_reference(readout: Acquisition) -> bool:
        spaces = space_index, header.spaces[space_index].multiband_reference_space
        return is_encoded(readout) and is_calibration_only(readout) and readout.encoding_space_ref in spaces

    references = []
    for first in acquisitions:
        if is_collapsed(first):
            break
        if is_reference(first):
            references.append(first)
        else:
            yield first
    else:
        yield from references  # the sorter reports the lack of image data
        return
    buffered = buffer_repetition(first, acquisitions)
    references += filter(is_reference, buffered)
    groups = _find_groups(header, space_index, references, list(filter(is_collapsed, buffered)))
    for group in groups.values():
        yield from _make_band_references(group, space_index)
    del references
    for readout in chain(drain_buffer(buffered), acquisitions):
        if is_collapsed(readout):
            if readout.idx.slice not in groups:
                raise make_reference_error(f"slice {readout.idx.slice} is missing from the first repetition")
            yield _label_collapsed_line(readout, groups[readout.idx.slice])
        elif not is_reference(readout):
            yield readout


def _find_multiband_space(header: Header) -> int | None:
    return next((index for index, space in enumerate(header.spaces) if space.multiband_factor > 1), None)


def _find_groups(
    header: Header, space_index: int, reference_lines: list[Acquisition], image_lines: list[Acquisition]
) -> dict[int, _SliceGroup]:
    """Return the group of each slice counter of `image_lines`."""
    factor, collapsed = header.spaces[space_index].multiband_factor, _split_slices(image_lines)
    references = _select_references(header, space_index, reference_lines, image_lines[0].active_channels)
    if len(references) % factor or len(references) < factor * len(collapsed):
        raise make_reference_error(
            f"it has {len(references)} reference slices with at least {MIN_ACS_LINE_COUNT} ACS lines, and needs "
            f"{factor} for each of its {len(collapsed)} slice groups"
        )
    references.sort(key=lambda lines: (get_slice_position_mm(lines[0]), lines[0].idx.slice))
    members = [references[start :: len(references) // factor] for start in range(len(references) // factor)]

    image_counters, images = _stack_central_lines(collapsed, _MAX_LINE_COUNT + 1)
    counters, blocks = _stack_central_lines(references, _MAX_LINE_COUNT, needs_adjacent_lines=True)
    compression = _compute_compression(blocks)
    images, blocks = (np.einsum("vc,scyx->svyx", compression, array) for array in (images, blocks))
    blocks = blocks.reshape(factor, len(members), *blocks.shape[1:]).swapaxes(0, 1)
    # A reference may count its lines from zero. The kernels of the match absorb a small remaining offset.
    acceleration = int(np.gcd.reduce(np.diff(image_counters))) or 1
    offset = _find_peak_line(image_counters, images) - _find_peak_line(counters, blocks)
    rows = image_counters - counters[0] - offset * (abs(offset) > acceleration + CONSTANTS.kernel_radius)
    is_used = (rows >= CONSTANTS.kernel_radius) & (rows < len(counters) - CONSTANTS.kernel_radius)
    if is_used.sum() < _MIN_MATCHED_LINE_COUNT:
        raise make_reference_error(f"its reference covers only {is_used.sum()} of the image lines")

    line_indices = (image_counters[is_used] - image_counters[0]) // acceleration
    matches = {
        indices: match_references(images[:, :, is_used], blocks[list(indices)], rows[is_used], line_indices)
        for indices in _list_assignments(collapsed, members)
    }
    indices = min(matches, key=lambda each: matches[each].residual, default=None)
    if indices is None or not (match := matches[indices]).is_consistent:
        raise InputError(
            "the lines of this multiband scan do not match the sum of its single-band references, with any CAIPI shift "
            f"from FOV/2 to FOV/{CONSTANTS.max_period} or with none; check multiband_factor and the slice positions, "
            "that the first repetition is complete, and that the reference has the same coils and geometry"
        )
    reference_shifts = np.zeros(factor) if match.step else find_reference_shifts(blocks, acceleration)
    image_shifts = reference_shifts + np.arange(factor) * float(match.step) / acceleration
    return {
        lines[0].idx.slice: _SliceGroup(
            members[index], reference_shifts, image_shifts, blip_phases, int(image_counters[0]), acceleration
        )
        for lines, index, blip_phases in zip(collapsed, indices, match.blip_phases, strict=True)
    }


def _split_slices(readouts: Sequence[Acquisition]) -> list[list[Acquisition]]:
    """Return the lines of each slice's first frame and contrast."""
    frames: dict[int, dict[tuple[int, ...], list[Acquisition]]] = defaultdict(lambda: defaultdict(list))
    for readout in readouts:
        counters = readout.idx
        frames[counters.slice][counters.repetition, counters.set, counters.phase, counters.contrast].append(readout)
    return [lines[min(lines)] for lines in frames.values()]


def _select_references(
    header: Header, space_index: int, readouts: Sequence[Acquisition], coil_count: int
) -> list[list[Acquisition]]:
    """Return the lines of each slice: of the single-band images, or of the ACS if those are accelerated too."""
    fov_mm = header.spaces[space_index].encoded.fov_mm[1:]
    usable = [
        readout
        for readout in readouts
        if readout.active_channels == coil_count
        and np.allclose(header.spaces[readout.encoding_space_ref].encoded.fov_mm[1:], fov_mm, rtol=0.01)
    ]
    kinds = (_split_slices([line for line in usable if (line.idx.user[0] == 1) == is_marked]) for is_marked in (1, 0))
    return max((slices if slices and _has_acs(slices) else [] for slices in kinds), key=len)


def _has_acs(slices: Sequence[Sequence[Acquisition]]) -> bool:
    return len(_stack_central_lines(slices, _MAX_LINE_COUNT, needs_adjacent_lines=True)[0]) >= MIN_ACS_LINE_COUNT


def _stack_central_lines(
    slices: Sequence[Sequence[Acquisition]], line_count: int, needs_adjacent_lines: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the counters (line,) and samples (slice, coil, line, x) of the lines of all `slices` near the peak."""
    stacks = []
    for readouts in slices:
        lines = zip(readouts[::-1], orient_readouts(readouts[::-1], None), strict=True)  # the first average is kept
        stacks.append(
            {
                each.idx.kspace_encode_step_1: resize_centred(line, _SAMPLE_COUNT, centre)
                for each, (line, centre) in lines
            }
        )
    counters = np.array(sorted(set.intersection(*map(set, stacks))), int)
    if not len(counters):
        raise make_reference_error("its slices have no line in common")
    samples = np.array([[stack[counter] for counter in counters] for stack in stacks], complex).swapaxes(1, 2)
    if not np.isfinite(samples).all():
        raise InputError("this multiband scan holds NaN or infinite samples; convert the scan again")
    peak = _find_peak_line(counters, samples)
    is_kept = abs(counters - peak + 0.25) < line_count / 2
    if needs_adjacent_lines:
        runs = counters - np.arange(len(counters))
        is_kept &= runs == runs[counters == peak]
    return counters[is_kept], samples[:, :, is_kept] / (abs(samples).max() or 1)


def _find_peak_line(counters: np.ndarray, samples: np.ndarray) -> int:
    return int(counters[np.square(abs(samples)).swapaxes(0, -2).reshape(len(counters), -1).sum(1).argmax()])


def _compute_compression(samples: np.ndarray) -> np.ndarray:
    """Return the strongest virtual coils (new coil, coil) of `samples` (slice, coil, line, x)."""
    rows = samples.swapaxes(0, 1).reshape(samples.shape[1], -1)
    return np.linalg.eigh(rows @ rows.conj().T)[1][:, -_COIL_COUNT:].conj().T


def _list_assignments(
    collapsed: Sequence[Sequence[Acquisition]], members: Sequence[Sequence[Sequence[Acquisition]]]
) -> list[tuple[int, ...]]:
    """Return the plausible indices into `members` (group, band, line) of the `collapsed` slices.

    A group may have the counter of one of its bands, the position of one, or the position of their middle.
    """
    counters = np.array([[lines[0].idx.slice for lines in group] for group in members])
    positions_mm = np.array([[get_slice_position_mm(lines[0]) for lines in group] for group in members])
    assignments = [
        tuple(int(abs(candidates - get_value(lines[0])).min(1).argmin()) for lines in collapsed)
        for candidates, get_value in (
            (counters, lambda readout: readout.idx.slice),
            (positions_mm, get_slice_position_mm),
            (positions_mm.mean(1, keepdims=True), get_slice_position_mm),
        )
    ]
    return [indices for indices in dict.fromkeys(assignments) if len(set(indices)) == len(indices)]


def _make_band_references(group: _SliceGroup, space_index: int) -> Iterator[BandReference]:
    for band, lines in enumerate(group.references):
        for readout in lines:
            phase = np.exp(2j * np.pi * group.reference_shifts[band] * readout.idx.kspace_encode_step_1)
            unshifted = copy_readout(readout, readout.data * phase)
            line = BandReference(unshifted.getHead(), unshifted.data, unshifted.traj)
            line.slice_index, line.caipi_shift = readout.idx.slice, float(group.image_shifts[band])
            line.encoding_space_ref, line.idx.slice, line.idx.contrast = (
                space_index,
                group.references[0][0].idx.slice,
                band,
            )
            line.idx.repetition = line.idx.set = line.idx.phase = 0
            yield line


def _label_collapsed_line(readout: Acquisition, group: _SliceGroup) -> Acquisition:
    line_index = (readout.idx.kspace_encode_step_1 - group.first_line) // group.acceleration
    line = copy_readout(readout, readout.data * group.blip_phases[line_index % len(group.blip_phases)].conj())
    first_band = group.references[0][0]
    line.idx.slice, line.position = first_band.idx.slice, first_band.position
    line.clear_flag(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
    line.clear_flag(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING)
    return line
