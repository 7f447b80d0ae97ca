"""ISMRMRD HDF5 files."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import h5py
import ismrmrd
import numpy as np
from ismrmrd.hdf5 import acquisition_header_dtype, waveform_header_dtype

from gadget.mrd.decoding import HDF5_STREAM_ERROR
from gadget.mrd.header import parse_header
from gadget.mrd.protocol import Message, MessageId
from gadget.mrd.readouts import is_noise
from gadget.sources.acquisition_queue import count_bytes
from gadget.sources.hdf5_files import CORRUPTION_ERRORS, is_hdf5_file, open_hdf5
from gadget.sources.marge_hdf5 import convert_marge_export, is_marge_export
from gadget.sources.measurements import transfer_adjustments
from gadget.sources.source import InputFile, Source
from zsdugp.config.limits import check_memory
from zsdugp.errors import InputError

# Acquisitions per HDF5 read. Reading them individually is much slower.
_BLOCK_SIZE = 256
# A dynamic series is read on demand from the first repetition boundary after this many bytes.
_MAX_EAGER_BYTES = 2**24
_SIGNATURE_PREFIX = b"\x89H"


@dataclass(frozen=True)
class Scan:
    """The contents of an ISMRMRD HDF5 file."""

    header_xml: bytes
    acquisitions: list[ismrmrd.Acquisition]
    waveforms: list[Message]
    deferred: Iterable[ismrmrd.Acquisition] | None = None  # those after `acquisitions`, read on demand


def read_scan(path: Path, with_waveforms: bool = False, defers_series: bool = False) -> Scan:
    """Read the scan in an ISMRMRD HDF5 file, preceded by the noise of any adjustment measurements in it.

    Args:
        path: The file.
        with_waveforms: Whether to read physiological waveforms.
        defers_series: Whether to return the later part of a large dynamic series as `Scan.deferred`.
    """
    with open_hdf5(path) as file:
        group, adjustments = _select_scan_group(file)
        waveforms = list(_read_waveforms(group["waveforms"])) if with_waveforms and "waveforms" in group else []
        header_xml, remaining, deferred = _read_header(group), _read_acquisitions(group["data"]), None
        acquisitions = _read_series_start(remaining) if defers_series else list(remaining)
        if is_marge_export(header_xml, acquisitions):
            acquisitions += remaining
            header_xml = convert_marge_export(acquisitions, group)
        elif len(acquisitions) < len(group["data"]):
            # Trigger any hang of the library now, under the watchdog. The deferred read raises other errors again.
            with suppress(*CORRUPTION_ERRORS):
                deque(remaining, maxlen=0)
            deferred = _read_deferred_acquisitions(path, group["data"].name, len(acquisitions))
        earlier = [(_read_header(each), list(_read_acquisitions(each["data"]))) for each in adjustments]
        header_xml, acquisitions[:0] = transfer_adjustments(earlier, header_xml)
        return Scan(header_xml, acquisitions, waveforms, deferred)


def _detect_hdf5(file: InputFile) -> bool:
    return is_hdf5_file(file) or (not file.is_regular_file and file.peek_prefix().startswith(_SIGNATURE_PREFIX))


def _read_items(file: InputFile) -> Iterable[ismrmrd.Acquisition | Message]:
    if not file.is_regular_file:
        raise InputError(HDF5_STREAM_ERROR)
    with file.watchdog():
        scan = read_scan(file.path, file.with_waveforms, defers_series=True)
    items = [Message(MessageId.HEADER, scan.header_xml), *scan.waveforms, *scan.acquisitions]
    return items if scan.deferred is None else chain(items, scan.deferred)


def _read_series_start(acquisitions: Iterator[ismrmrd.Acquisition]) -> list[ismrmrd.Acquisition]:
    """Read acquisitions until they exceed `_MAX_EAGER_BYTES` and the repetition counter changes."""
    initial: list[ismrmrd.Acquisition] = []
    byte_count = 0
    for acquisition in acquisitions:
        initial.append(acquisition)
        if byte_count > _MAX_EAGER_BYTES and acquisition.idx.repetition != initial[-2].idx.repetition:
            break
        byte_count += count_bytes(acquisition)
    return initial


def _read_deferred_acquisitions(path: Path, table_name: str, first_index: int) -> Iterator[ismrmrd.Acquisition]:
    with open_hdf5(path) as file:
        yield from _read_acquisitions(file[table_name], first_index)


def _select_scan_group(file: h5py.File) -> tuple[h5py.Group, list[h5py.Group]]:
    """Return the group of the scan, and those of its adjustment measurements."""
    groups: list[h5py.Group] = []
    file.visititems(lambda _, item: groups.append(item) if isinstance(item, h5py.Group) else None)
    groups += [item for item in file.values() if isinstance(item, h5py.Group) and item not in groups]  # links
    measurements = [group for group in groups if "xml" in group and "data" in group]
    if not measurements and any("image_0" in group for group in groups):
        raise InputError("it holds images and no raw data; give the file that they were reconstructed from")
    if not measurements:
        raise InputError("it is not ISMRMRD raw data: no group in it has both a header (xml) and acquisitions (data)")
    scans = [group for group in measurements if len(measurements) > 1 and not _is_adjustment_group(group)]
    if len(scans) > 1:
        raise InputError(
            f"it holds {len(scans)} scans in separate groups; copy each to its own file: "
            "`h5ls FILE` lists them, and `h5copy -i FILE -o NEW.h5 -s GROUP -d dataset` copies one"
        )
    scan = (scans or measurements)[-1]
    return scan, [group for group in measurements if group != scan]


def _is_adjustment_group(group: h5py.Group) -> bool:
    with suppress(InputError):
        if parse_header(_read_header(group)).is_adjustment:
            return True
    return all(map(is_noise, _read_acquisitions(group["data"])))


def _read_header(group: h5py.Group) -> bytes:
    check_memory(group["xml"].shape, group["xml"].dtype.itemsize)
    return bytes(np.ravel(group["xml"][()])[0])


def _read_acquisitions(table: h5py.Dataset, first_index: int = 0) -> Iterator[ismrmrd.Acquisition]:
    check_memory(table.shape, table.dtype.itemsize)
    for start in range(first_index, len(table), _BLOCK_SIZE):
        block = table[start : start + _BLOCK_SIZE]
        heads = block["head"].astype(acquisition_header_dtype)
        head_bytes = heads.tobytes()
        for index, (values, trajectory) in enumerate(zip(block["data"], block["traj"], strict=True)):
            head = ismrmrd.AcquisitionHeader.from_buffer_copy(head_bytes, index * heads.itemsize)
            sample_count = head.number_of_samples
            samples = (
                values.astype(np.float32, copy=False).view(np.complex64).reshape(head.active_channels, sample_count)
            )
            if trajectory.size != sample_count * head.trajectory_dimensions:
                head.trajectory_dimensions, trajectory = 0, trajectory[:0]  # Cartesian samples need none
            trajectory = trajectory.astype(np.float32, copy=False).reshape(sample_count, head.trajectory_dimensions)
            yield ismrmrd.Acquisition(head, samples, trajectory)


def _read_waveforms(table: h5py.Dataset) -> Iterator[Message]:
    block = table[:]
    for head, values in zip(block["head"].astype(waveform_header_dtype), block["data"], strict=True):
        samples = values.astype(np.uint32).reshape(head["channels"], head["number_of_samples"])
        yield Message(MessageId.WAVEFORM, head.tobytes() + samples.tobytes())


SOURCE = Source("ISMRMRD HDF5", _detect_hdf5, _read_items)
