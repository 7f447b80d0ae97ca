"""Decoding of Gadgetron's ReconData into the acquisitions that BucketToBufferGadget received.

Every line keeps its header in the buffer, so these acquisitions are assembled like those of any other source.
"""

import math
from collections.abc import Iterator

import ismrmrd
import numpy as np
from ismrmrd import Acquisition
from ismrmrd.hdf5 import acquisition_header_dtype
from numpy.typing import DTypeLike

from gadget.mrd.byte_reader import ByteReader
from zsdugp.errors import InputError

_MAX_ENCODING_SPACE_COUNT = 256
_MAX_AXIS_COUNT = 8
_MAX_ARRAY_BYTES = 2**36
# After two fields of view: the encoded and recon matrices (x, y, z), and (min, centre, max) along each axis.
_SAMPLING_DTYPE = np.dtype(
    [("fov", "<f4", (2, 3)), ("matrix", "<u2", (2, 3)), ("limits", "<u2", (3, 3)), ("padding", "<u2")]
)
_DAMAGED_ERROR = "a ReconData message is damaged or modified; put zsdugp directly after BucketToBufferGadget"


def read_recon_data(reader: ByteReader) -> list[Acquisition]:
    """Return the acquisitions of the ReconData message body in `reader`, sorted by slice and scan counter."""
    if (space_count := reader.read_uint(8)) > _MAX_ENCODING_SPACE_COUNT:
        raise InputError(_DAMAGED_ERROR)
    readouts: list[Acquisition] = []
    for _ in range(space_count):
        lines = list(_read_buffer(reader, is_reference=False))
        if reader.read_uint(1):
            imaging_flag = ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING  # such lines are in the first buffer too
            references = _read_buffer(reader, is_reference=True)
            readouts += [line for line in references if not line.is_flag_set(imaging_flag)]
        readouts += lines
    return sorted(readouts, key=lambda readout: (readout.idx.slice, readout.scan_counter))


def _read_buffer(reader: ByteReader, is_reference: bool) -> Iterator[Acquisition]:
    samples = _read_array(reader, np.complex64, 7)  # (slice, S, N, coil, z, y, x)
    for _ in ("trajectory", "density"):
        if reader.read_uint(1):
            _read_array(reader, np.float32, _MAX_AXIS_COUNT)
    heads = _read_array(reader, acquisition_header_dtype, 5)  # (slice, S, N, z, y)
    sampling = np.frombuffer(reader.read_bytes(_SAMPLING_DTYPE.itemsize), _SAMPLING_DTYPE)[0]
    if samples.size == 0:  # an encoding space that holds only a reference
        return
    lines = np.moveaxis(samples, 3, -2)
    if lines.shape[:5] != heads.shape:
        raise InputError(_DAMAGED_ERROR)
    if not is_reference and heads.shape[-1] < min(sampling["matrix"][0, 1], int(sampling["limits"][1, 2]) + 1):
        raise InputError(
            "BucketToBufferGadget has dropped lines, as it does when the header has no <parallelImaging>; "
            "send acquisitions to zsdugp instead, as the shipped chains do"
        )
    for index in zip(*heads["number_of_samples"].nonzero(), strict=True):
        yield _restore_acquisition(ismrmrd.AcquisitionHeader.from_buffer_copy(heads[index].tobytes()), lines[index])


def _restore_acquisition(head: ismrmrd.AcquisitionHeader, line: np.ndarray) -> Acquisition:
    """Return the acquisition of `head` and the buffer's `line` (coil, x), which lacks the discarded samples."""
    length, centre, discarded_count = head.number_of_samples, head.center_sample, head.discard_pre
    kept_count = length - discarded_count - head.discard_post
    is_unshifted = length == line.shape[1] and (centre == length // 2 or centre >= length)
    start = discarded_count if is_unshifted else length // 2 - centre
    if kept_count < 1 or not 0 <= start <= line.shape[1] - kept_count or length > 4 * kept_count:
        raise InputError(_DAMAGED_ERROR)
    samples = np.zeros((len(line), length), np.complex64)
    samples[:, discarded_count : discarded_count + kept_count] = line[:, start : start + kept_count]
    head.active_channels, head.trajectory_dimensions = len(line), 0
    return Acquisition(head, samples)


def _read_array(reader: ByteReader, dtype: DTypeLike, axis_count: int) -> np.ndarray:
    """Read a column-major array as a row-major one with reversed axes. Omitted axes have size 1."""
    if (rank := reader.read_uint(8)) > axis_count:
        raise InputError(_DAMAGED_ERROR)
    sizes = [reader.read_uint(8) for _ in range(rank)] or [0]
    byte_count = math.prod(sizes) * np.dtype(dtype).itemsize
    if byte_count > _MAX_ARRAY_BYTES or max(sizes) >= 2**16:
        raise InputError(_DAMAGED_ERROR)
    shape = [1] * (axis_count - len(sizes)) + sizes[::-1]
    return np.frombuffer(reader.read_bytes(byte_count), dtype).reshape(shape if byte_count else [0] * axis_count)
