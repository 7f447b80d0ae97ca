"""Checks of a whole scan's counters against its header and its reference. They change no readout."""

import logging
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import Header
from gadget.mrd.readouts import compute_energy, get_line_counters, is_calibration_only
from gadget.preprocessing.acquisitions import is_encoded, is_image_line
from zsdugp.errors import InputError

logger = logging.getLogger(__name__)

# An image line within this relative distance of the same reference line holds no signal of another slice.
_MAX_SINGLE_BAND_ERROR = 0.2


def warn_of_missing_counters(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Warn at the end of a scan that has fewer repetitions or contrasts than its header states."""
    repetitions, contrasts = defaultdict(set), defaultdict(set)  # by encoding space
    for readout in acquisitions:
        if is_image_line(readout):
            counters, space_index = readout.idx, readout.encoding_space_ref
            repetitions[space_index].add(counters.repetition)
            contrasts[space_index].add(counters.contrast)
        yield readout
    for space_index, space in enumerate(header.spaces):
        for name, found_count, stated_count in (
            ("repetitions", len(repetitions[space_index]), space.plan.repetition_count),
            ("contrasts", len(contrasts[space_index]), space.plan.contrast_count),
        ):
            if 0 < found_count < stated_count:
                message = "the scan has %d of its header's %d %s, so it may be truncated"
                logger.warning(message, found_count, stated_count, name)


def detect_multiband(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Reject a scan whose reference has a multiple of its image slices. siemens_to_ismrmrd writes no <multiband>.

    Raises:
        InputError: at the end of the scan, or of a Siemens scan's first repetition, unless the image lines equal
            those of their single-band reference.
    """
    peak_references: dict[int, tuple[float, Acquisition]] = {}  # the strongest reference line, by slice
    is_single_band: dict[int, bool] = {}  # by slice with image data
    repetition = None
    for readout in acquisitions:
        if is_encoded(readout):
            slice_index = readout.idx.slice
            peak_energy, reference = peak_references.get(slice_index, (0, None))
            if is_calibration_only(readout):
                if (readout_energy := compute_energy(readout)) > peak_energy:
                    peak_references[slice_index] = readout_energy, readout
            else:
                if repetition != readout.idx.repetition and header.conventions.omits_multiband:
                    _check_single_band(len(peak_references), is_single_band)
                repetition = readout.idx.repetition
                if not is_single_band.get(slice_index):
                    is_single_band[slice_index] = reference is not None and _repeats_line(readout, reference)
        yield readout
    _check_single_band(len(peak_references), is_single_band)


def _check_single_band(reference_count: int, is_single_band: dict[int, bool]) -> None:
    image_count = len(is_single_band)
    if 0 < image_count < reference_count and reference_count % image_count == 0 and not all(is_single_band.values()):
        raise InputError(
            f"the reference has {reference_count} slices and the image data have {image_count}, as in a multiband "
            "(simultaneous multi-slice) scan, but the header declares none; give the .dat file, or add "
            "parallelImaging/multiband/multiband_factor; if the scan is truncated instead, remove the reference lines "
            "of the missing slices"
        )


def _repeats_line(readout: Acquisition, reference: Acquisition) -> bool:
    if get_line_counters(readout) != get_line_counters(reference) or readout.data.shape != reference.data.shape:
        return False
    return bool(np.linalg.norm(readout.data - reference.data) < _MAX_SINGLE_BAND_ERROR * np.linalg.norm(reference.data))
