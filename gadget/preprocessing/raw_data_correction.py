"""Siemens image readouts that carry the raw data correction bit.

`siemens_to_ismrmrd` writes that bit as ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA, which otherwise marks a prescan
(https://github.com/ismrmrd/ismrmrd/issues/246).
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import median

from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import Header
from gadget.mrd.readouts import (
    MERGED_PRESCAN_FLAGS,
    compute_energy,
    get_line_counters,
    is_calibration_only,
    trim_readout,
)
from gadget.mrd.vendors import RAW_DATA_CORRECTED_PARAMETER
from gadget.preprocessing.acquisitions import (
    AUXILIARY,
    SURFACE_COIL,
    buffer_repetition,
    copy_readout,
    drain_buffer,
    has_samples,
    is_image_line,
)
from zsdugp.errors import InputError

# Flagged lines lie nearer to the k-space centre than their unflagged neighbours, so they are at least as strong.
# Below this energy ratio they were received at a lower gain. The typical correction factor of about 8.7 gives 0.013.
_MIN_ENERGY_RATIO = 0.125
_LENGTH_TOLERANCE = 0.1


def unflag_raw_data_correction(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Clear the flag on readouts that have the size of image lines and repeat no unflagged one.

    Raises:
        InputError: their gain differs from that of the other lines, and the file lacks the correction factors.
    """
    is_corrected = RAW_DATA_CORRECTED_PARAMETER in dict(header.user_parameters)
    if not header.conventions.mislabels_raw_data_correction or header.is_adjustment or is_corrected:
        yield from acquisitions
        return
    earlier_lines: list[Acquisition] = []  # the image lines of the current repetition
    for readout in acquisitions:
        if _is_flagged(readout):
            break
        if is_image_line(readout):
            if earlier_lines and earlier_lines[-1].idx.repetition != readout.idx.repetition:
                earlier_lines.clear()
            earlier_lines.append(readout)
        yield readout
    else:
        return
    buffered = buffer_repetition(readout, acquisitions)
    image_shapes = _find_image_shapes(header, [*earlier_lines, *buffered])
    earlier_lines.clear()
    for readout in chain(drain_buffer(buffered), acquisitions):
        if readout.flags & MERGED_PRESCAN_FLAGS == SURFACE_COIL and readout.data.shape in image_shapes:
            readout = copy_readout(readout)
            readout.flags &= ~SURFACE_COIL
        yield readout


def _is_flagged(readout: Acquisition) -> bool:
    return readout.flags & (AUXILIARY | MERGED_PRESCAN_FLAGS) == SURFACE_COIL and has_samples(readout)


def _make_key(readout: Acquisition, line_offset: int = 0) -> tuple[int, ...]:
    counters, (partition, line) = readout.idx, get_line_counters(readout)
    frame = counters.repetition, counters.set, counters.phase, counters.slice, counters.contrast, counters.average
    return readout.encoding_space_ref, *frame, is_calibration_only(readout), partition, line + line_offset


def _find_image_shapes(header: Header, readouts: Sequence[Acquisition]) -> set[tuple[int, ...]]:
    """Return the shapes (coil, sample) of the flagged readouts that are image lines."""
    unflagged = {_make_key(readout): readout for readout in readouts if is_image_line(readout)}
    flagged = list(filter(_is_flagged, readouts))
    if unflagged:
        shapes = {readout.data.shape for readout in unflagged.values()}
        shapes -= {readout.data.shape for readout in flagged if _make_key(readout) in unflagged}
    else:
        shapes = {readout.data.shape for readout in flagged if _has_encoded_length(header, readout)}
        # A prescan of the same size adds body coil lines, which have fewer channels.
        shapes = {shape for shape in shapes if shape[0] == max(shapes)[0]}
    _check_gain([readout for readout in flagged if readout.data.shape in shapes], unflagged)
    return shapes


def _has_encoded_length(header: Header, readout: Acquisition) -> bool:
    """The header's matrix may lack the twofold readout oversampling."""
    samples, centre = trim_readout(readout)
    length = 2 * max(centre, samples.shape[1] - centre)
    sizes = (factor * space.encoded.matrix[2] for space in header.spaces for factor in (1, 2))
    return any(abs(length - size) <= _LENGTH_TOLERANCE * size for size in sizes)


def _check_gain(flagged: Sequence[Acquisition], unflagged: dict[tuple[int, ...], Acquisition]) -> None:
    ratios = []
    for readout in flagged:
        neighbours = (unflagged.get(_make_key(readout, offset)) for offset in (-1, 1, -2, 2, -3, 3, -4, 4))
        if neighbour_energy := next((compute_energy(other) for other in neighbours if other is not None), 0):
            ratios.append(compute_energy(readout) / neighbour_energy)
    if ratios and (ratio := median(ratios)) < _MIN_ENERGY_RATIO:
        raise InputError(
            f"the lines flagged for raw data correction have {ratio:.2g} times the energy of their neighbours, and "
            "the file lacks their gain factors; give the .dat file, which has them"
        )
