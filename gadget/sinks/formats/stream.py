"""MRD streams, in the MRD version of the input."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import ismrmrd

from gadget.mrd.encoding import encode_stream
from gadget.mrd.protocol import Message, MessageId
from gadget.sinks import hdf5, mrd2
from gadget.sinks.fingerprint import ScanIdentity
from gadget.sinks.spool import StoredImage
from gadget.sources.mrd1 import read_stream
from gadget.sources.mrd2 import Mrd2Header
from zsdugp.errors import InputError


def write_images(path: Path, images: Sequence[StoredImage], scan: ScanIdentity) -> None:
    """Write the header of `scan`, and then `images`, to the file `path`."""
    with path.open("wb") as file:
        write_stream(file, scan.header, load_with_fingerprint(images, scan.fingerprint))


def write_stream(file: BinaryIO, header: Message, images: Iterable[ismrmrd.Image]) -> None:
    """Write `header` and `images` to `file`, without seeking."""
    if isinstance(header, Mrd2Header):
        mrd2.write_mrd2(file, header, images)
        return
    for message in encode_stream(header.body, images):
        file.write(message)
        file.flush()


def load_with_fingerprint(images: Sequence[StoredImage], fingerprint: str) -> Iterator[ismrmrd.Image]:
    """Load `images` one at a time, and add `fingerprint` to their meta attributes."""
    for image in map(StoredImage.load, images):
        image.meta["zsdugp_fingerprint"] = fingerprint
        yield image


def is_zsdugp_output(path: Path) -> bool:
    """Return whether `path` holds only zsdugp's images, in any MRD container."""
    return hdf5.has_only_zsdugp_images(path) or mrd2.has_only_zsdugp_images(path) or _has_only_zsdugp_images(path)


def _has_only_zsdugp_images(path: Path) -> bool:
    has_image = False
    with suppress(InputError, OSError), path.open("rb") as file:
        for message in read_stream(file):
            if not isinstance(message, Message):
                return False
            if message.id != MessageId.HEADER and b"zsdugp_version" not in message.body:
                return False
            has_image |= message.id == MessageId.IMAGE
        return has_image
    return False
