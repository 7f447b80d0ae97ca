"""MaRGE's ISMRMRD HDF5 export, which has an empty header and nonstandard counters."""

from collections.abc import Sequence

import h5py
import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.builders import DIRECTION_FIELDS, make_header
from gadget.mrd.readouts import trim_readout


def is_marge_export(header_xml: bytes, readouts: Sequence[Acquisition]) -> bool:
    """Return whether `header_xml` has no encoding, and the counters of `readouts` all start at 1."""
    counters = ("kspace_encode_step_1", "slice", "contrast", "repetition", "average")
    return (
        b"encodedSpace" not in header_xml
        and bool(readouts)
        and all(min(getattr(readout.idx, name) for readout in readouts) == 1 for name in counters)
    )


def convert_marge_export(readouts: Sequence[Acquisition], group: h5py.Group) -> bytes:
    """Renumber `readouts` in place, and return an XML header for them, with the FOV of the image in `group`.

    MaRGE stores the partition in `slice`, the echo of the train in `contrast`, and the shot in `repetition`.
    """
    # Its direction vectors are those of the inverse of `axesOrientation`.
    vectors = np.array([getattr(readouts[0], name)[:] for name in DIRECTION_FIELDS]).T
    for readout in readouts:
        counters = readout.idx
        counters.kspace_encode_step_1 -= 1
        counters.kspace_encode_step_2 = counters.slice - 1
        counters.average, counters.slice, counters.contrast, counters.repetition = counters.average - 1, 0, 0, 0
        readout.flags, readout.position[:] = 0, (0, 0, 0)  # raw readouts are not yet shifted by `dfov`
        readout.read_dir[:], readout.phase_dir[:], readout.slice_dir[:] = vectors

    # The full partition count is not stored, but the k-space peak lies in the central partition.
    # Magnitudes are summed without squaring, so that a spike does not dominate.
    partitions = [readout.idx.kspace_encode_step_2 for readout in readouts]
    magnitudes = [abs(trim_readout(readout)[0]).sum(dtype=float) for readout in readouts]
    partition_count = max(2 * int(np.bincount(partitions, magnitudes).argmax()), max(partitions) + 1)
    line_count = max(readout.idx.kspace_encode_step_1 for readout in readouts) + 1
    # Its images state the FOV as (read, phase, slice), in units of 100 mm.
    fov_mm = 100 * group["image_raw/header"][0]["field_of_view"][::-1] if "image_raw" in group else (0, 0, 0)
    return make_header((partition_count, line_count, trim_readout(readouts[0])[0].shape[1]), fov_mm)
