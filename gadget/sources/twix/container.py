"""The layout of a twix file: measurements, each a protocol followed by blocks that start with a header (MDH).

The structures are twixtools' own. Its `read_twix` is not used, since it keeps an object for each channel of each line,
prints to standard output, and accepts a truncated file.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import BinaryIO

import numpy as np
from twixtools import hdr_def, mdh_def

from gadget.sources.twix.protocol import Protocol, parse_protocol
from zsdugp.config.limits import MAX_COILS
from zsdugp.errors import InputError

_VB_MDH, _VD_MDH = np.dtype(mdh_def.VB17_header), np.dtype(mdh_def.Scan_header)
_CHANNEL_HEADER_BYTES = np.dtype(mdh_def.Channel_header).itemsize
_DMA_LENGTH_MASK = 2**25 - 1
# MDHs are converted in batches of this size, which bounds the memory.
_BATCH_SIZE = 1024
_REMEDY = "copy it again, or export the measurement from the scanner again"


def make_mdh_mask(*names: str) -> int:
    """Return the `EvalInfoMask` of the flags `names`, as twixtools calls them."""
    return sum(1 << mdh_def.mask_dict[name] for name in names)


def has_flag(mdhs: np.ndarray, *names: str) -> np.ndarray:
    """Return whether each of `mdhs` has any of the flags `names`."""
    return mdhs["EvalInfoMask"] & np.uint64(make_mdh_mask(*names)) != 0


_END, _SYNC_DATA = make_mdh_mask("ACQEND"), make_mdh_mask("SYNCDATA")


@dataclass(frozen=True)
class Measurement:
    """The bytes from `start` to `end` of `file`."""

    file: BinaryIO
    start: int
    end: int
    is_vb: bool
    is_length_stated: bool  # otherwise `end` is that of the file, and only an ACQEND block proves completeness

    @cached_property
    def _data_start(self) -> int:
        return self.start + int.from_bytes(self._read_bytes(self.start, 4), "little")

    @cached_property
    def protocol(self) -> Protocol:
        return parse_protocol(self._read_bytes(self.start, self._data_start - self.start))

    def iterate_batches(self) -> Iterator[tuple[np.ndarray, tuple[int, ...]]]:
        """Yield structured arrays of the MDHs of all readouts, with the file offset of each."""
        blocks = self._iterate_blocks()
        while batch := list(islice(blocks, _BATCH_SIZE)):
            mdhs, offsets = zip(*batch, strict=True)
            yield np.frombuffer(b"".join(mdhs), _VB_MDH if self.is_vb else _VD_MDH), offsets

    def read_samples(self, offset: int, coil_count: int, sample_count: int) -> np.ndarray:
        """Return the samples (coil, sample) of the readout whose MDH is at `offset`."""
        block = self._read_bytes(offset, self._get_block_length(coil_count, sample_count))
        channels = np.frombuffer(block, "<c8", offset=0 if self.is_vb else _VD_MDH.itemsize).reshape(coil_count, -1)
        return channels[:, channels.shape[1] - sample_count :].copy()

    def _iterate_blocks(self) -> Iterator[tuple[bytes, int]]:
        dtype, offset = _VB_MDH if self.is_vb else _VD_MDH, self._data_start
        mask_offset = dtype.fields["EvalInfoMask"][1]
        while not (self.is_length_stated and offset + dtype.itemsize > self.end):
            mdh = self._read_bytes(offset, dtype.itemsize)
            mask, sample_count, coil_count = struct.unpack_from("<QHH", mdh, mask_offset)
            if mask & _END:
                return
            if mask & _SYNC_DATA:  # physiological data, whose other fields are undefined
                length = int.from_bytes(mdh[:4], "little") & _DMA_LENGTH_MASK
            else:
                length = self._get_block_length(coil_count, sample_count) if 0 < coil_count <= MAX_COILS else 0
            if not length:
                raise InputError(f"it is damaged: the data block at byte {offset:,} has no valid size; {_REMEDY}")
            self._check_range(offset, length)
            if not mask & _SYNC_DATA:
                yield mdh, offset
            offset += length

    def _get_block_length(self, coil_count: int, sample_count: int) -> int:
        """VB repeats the MDH before each channel. The MDH's own length field is wrong for packed blocks."""
        if self.is_vb:
            return coil_count * (_VB_MDH.itemsize + 8 * sample_count)
        return _VD_MDH.itemsize + coil_count * (_CHANNEL_HEADER_BYTES + 8 * sample_count)

    def _read_bytes(self, offset: int, length: int) -> bytes:
        self._check_range(offset, length)
        self.file.seek(offset)
        return self.file.read(length)

    def _check_range(self, offset: int, length: int) -> None:
        if offset + length > self.end:
            raise _make_truncation_error(self.end, offset + length)


def list_measurements(file: BinaryIO, is_vb: bool) -> list[Measurement]:
    """Return the measurements of the twix `file` in their order, or raise `InputError` if it is truncated."""
    size = file.seek(0, os.SEEK_END)
    if is_vb:  # it has one measurement and no table
        return [Measurement(file, 0, size, is_vb=True, is_length_stated=False)]
    if size < hdr_def.MultiRaidFileHeader.itemsize:
        raise _make_truncation_error(size, hdr_def.MultiRaidFileHeader.itemsize)
    file.seek(0)
    table = np.frombuffer(file.read(hdr_def.MultiRaidFileHeader.itemsize), hdr_def.MultiRaidFileHeader)[0]
    measurements = []
    for start, length in table["entry"][["off_", "len_"]][: table["hdr"]["count_"]].tolist():
        if start + length > size:
            raise _make_truncation_error(size, start + length)
        end = start + length if length else size
        measurements.append(Measurement(file, start, end, is_vb=False, is_length_stated=length > 0))
    return measurements


def _make_truncation_error(end: int, expected_end: int) -> InputError:
    return InputError(f"it is truncated: its data end at byte {end:,}, but need at least {expected_end:,}; {_REMEDY}")
