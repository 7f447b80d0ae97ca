"""A twix file as one scan: its last measurement, after the noise and the coil prescan of the earlier ones."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import BinaryIO

import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.protocol import Message, MessageId
from gadget.sources.measurements import reorder_channels
from gadget.sources.twix.container import Measurement, has_flag, list_measurements
from gadget.sources.twix.header import get_multiband_parameters, make_header_xml
from gadget.sources.twix.readouts import is_adjustment, read_acquisitions
from gadget.sources.twix.summary import summarise_lines
from zsdugp.config.limits import check_memory

# A larger dynamic series is read on demand.
_MAX_EAGER_BYTES = 2**24
_PRESCAN_SPACE_INDEX = 1


def read_scan(file: BinaryIO, is_vb: bool) -> Iterable[Acquisition | Message]:
    """Return the header and the acquisitions of the twix `file`: a list, or an iterator for a large series."""
    *earlier, scan = list_measurements(file, is_vb)
    lines, noise = summarise_lines(scan), _read_earlier_noise(earlier, scan)
    prescan = next(filter(is_adjustment, reversed(earlier)), None)
    prescan_lines = _read_prescan(prescan, scan) if prescan else []
    header_xml = make_header_xml(
        scan.protocol, lines, (prescan.protocol, summarise_lines(prescan)) if prescan and prescan_lines else None
    )
    # The scan's own noise scan is one readout, which can hold signal.
    select = _is_not_noise if any(readout.active_channels == lines.coil_count for readout in noise) else None
    is_multiband = get_multiband_parameters(scan.protocol)[0] > 1
    items: Iterable[Acquisition | Message] = chain(
        [Message(MessageId.HEADER, header_xml)], noise, prescan_lines, read_acquisitions(scan, select, is_multiband)
    )
    first_repetition, last_repetition = lines.limits.get("repetition", (0, 0))
    if first_repetition < last_repetition and scan.end - scan.start > _MAX_EAGER_BYTES:
        return items
    check_memory((scan.end - scan.start,), 1)
    return list(items)


def _is_not_noise(mdhs: np.ndarray) -> np.ndarray:
    return ~has_flag(mdhs, "NOISEADJSCAN")


def _read_earlier_noise(earlier: Sequence[Measurement], scan: Measurement) -> list[Acquisition]:
    """Return the noise of the latest measurement that has all coils of `scan`, in the channel order of `scan`."""
    for measurement in reversed(earlier):
        readouts = read_acquisitions(measurement, lambda mdhs: ~_is_not_noise(mdhs) & (mdhs["CoilSelect"] == 0))
        if noise := reorder_channels(readouts, measurement.protocol.coil_names, scan.protocol.coil_names):
            return noise
    return []


def _read_prescan(prescan: Measurement, scan: Measurement) -> list[Acquisition]:
    """Return the lines of the array, in the channel order of `scan`, and then those of the body coil."""

    def read_lines(is_array: bool) -> Iterable[Acquisition]:
        def select(mdhs: np.ndarray) -> np.ndarray:
            has_array = (mdhs["CoilSelect"] == 0) & (mdhs["UsedChannels"] == len(prescan.protocol.coil_names))
            return _is_not_noise(mdhs) & (has_array == is_array)

        return read_acquisitions(prescan, select)

    array_lines = reorder_channels(read_lines(True), prescan.protocol.coil_names, scan.protocol.coil_names)
    readouts = [*array_lines, *read_lines(False)] if array_lines else []
    for readout in readouts:
        readout.encoding_space_ref = _PRESCAN_SPACE_INDEX
    return readouts
