"""MRD version 2 streams, through mrd-python, as the header and readouts of version 1."""

import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from io import BufferedReader, RawIOBase
from types import ModuleType
from typing import Any, BinaryIO

from ismrmrd import Acquisition

from gadget.mrd.protocol import PADDING, Message, MessageId
from gadget.sources.marge_mrd2 import MargeConventions
from gadget.sources.measurements import SECOND_SCAN_ERROR
from gadget.sources.mrd2_conversion import convert_acquisition, convert_header
from gadget.sources.source import Source
from zsdugp.errors import InputError

# The version that MaRGE writes. Each release of mrd-python reads only its own schema.
_MRD_PYTHON_VERSION = "2.2.0"
_MAGIC = b"yardl\x01\0\0\0"  # with the version of the binary format


class Mrd2Header(Message):
    """The header as XML, and what a reply in version 2 needs."""

    original: Any  # the `mrd.Header`
    scanner_axes: list[int] | None  # MaRGE's `axesOrientation`, if its reader expects images along those


def load_mrd() -> ModuleType:
    """Import mrd-python, or raise `InputError` with the installation command."""
    try:
        if tuple(map(int, metadata.version("mrd-python").split(".")[:2])) >= (2, 2):
            return import_module("mrd")
    except ImportError:
        pass
    python_hint = "" if sys.version_info >= (3, 12) else "install zsdugp under Python 3.12 or later, and there "
    raise InputError(
        f"MRD v2 streams need mrd-python 2.2; {python_hint}run `pip install mrd-python=={_MRD_PYTHON_VERSION}`"
    )


def read_items(file: BinaryIO) -> Iterator[Any]:
    """Yield the `mrd.Header` of the stream `file`, then the value of each item."""
    mrd = load_mrd()
    try:
        reader = mrd.BinaryMrdReader(file)
        yield reader.read_header()
        yield from (item.value for item in reader.read_data())
    except Exception as error:  # the library's error depends on the location of the damage
        if str(error) != "Invalid schema":
            raise InputError("this MRD v2 stream is truncated or damaged; write or copy it again") from None
        raise InputError(
            f"this MRD v2 stream does not have the schema of mrd-python {metadata.version('mrd-python')}, "
            "and each release reads only its own; export it again with that release, or give MaRGE's .mat file"
        ) from None


def read_mrd2(file: BinaryIO) -> Iterator[Message | Acquisition]:
    """Yield an `Mrd2Header`, then the measured acquisitions of the stream `file`."""
    counter = _StreamCounter(file)
    items = read_items(BufferedReader(counter))
    header = next(items)
    if header is None or not header.encoding:
        raise InputError("this MRD v2 stream has no header with an encoding, so the matrix is unknown; add one")
    marge = MargeConventions.from_header(header)
    message = Mrd2Header(MessageId.HEADER, convert_header(header, marge))
    message.original, message.scanner_axes = header, marge.scanner_axes if marge else None
    yield message
    acquisition_type = load_mrd().Acquisition
    for item in items:
        if isinstance(item, acquisition_type):
            readout = convert_acquisition(item, marge)
            if marge is None or readout.idx.kspace_encode_step_2 < marge.measured_partition_count:
                yield readout
    if counter.stream_count > 1 or (file.seekable() and file.read(len(_MAGIC)).strip(PADDING)):
        raise InputError(SECOND_SCAN_ERROR)


class _StreamCounter(RawIOBase):
    """Counts the streams that start in the bytes read. mrd-python reads ahead, and ignores all but the first."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._tail, self.stream_count = file, b"", 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self.stream_count += (self._tail + data).count(_MAGIC)
        self._tail = (self._tail + data)[1 - len(_MAGIC) :]
        return len(data)


SOURCE = Source.from_prefixes("MRD v2 stream", (_MAGIC[:1],), read_mrd2)
