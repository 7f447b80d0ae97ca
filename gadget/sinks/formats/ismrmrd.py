"""ISMRMRD HDF5 image files."""

from collections.abc import Sequence
from pathlib import Path

from gadget.sinks import hdf5
from gadget.sinks.fingerprint import ScanIdentity
from gadget.sinks.formats import stream
from gadget.sinks.spool import StoredImage
from gadget.sources.mrd2 import Mrd2Header

is_zsdugp_output = stream.is_zsdugp_output


def write_images(path: Path, images: Sequence[StoredImage], scan: ScanIdentity) -> None:
    """Write the header of `scan`, and each series of `images`, to the file `path`."""
    # The suffix `.mrd` means HDF5 in MRD version 1, and a stream in version 2.
    if path.suffix.lower() == ".mrd" and isinstance(scan.header, Mrd2Header):
        stream.write_images(path, images, scan)
    else:
        hdf5.write_images(path, scan.header.body, stream.load_with_fingerprint(images, scan.fingerprint))
