"""NumPy files."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gadget.sinks.fingerprint import ScanIdentity
from gadget.sinks.geometry import get_array_shape, group_into_stacks
from gadget.sinks.spool import AnyImage

# NumPy ignores bytes after the array. This trailer identifies a file that zsdugp may overwrite.
_TRAILER = b"\nwritten by zsdugp\n"


def write_images(path: Path, images: Sequence[AnyImage], scan: ScanIdentity) -> None:
    """Write `images` to the file `path` as one array (stack, z, y, x), with the slices along z."""
    stacks, dtype = group_into_stacks(images), images[0].data.dtype
    with path.open("wb") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": get_array_shape(stacks)}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(image.data[0].astype(dtype, copy=False).tobytes() for stack in stacks for image in stack)
        file.write(f"\n{scan.fingerprint}".encode())
        file.write(_TRAILER)


def check_layout(images: Sequence[AnyImage]) -> None:
    """Raise `OutputError` unless `images` form one array."""
    group_into_stacks(images)


def is_zsdugp_output(path: Path) -> bool:
    """Return whether `path` ends in zsdugp's trailer."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(-len(_TRAILER), os.SEEK_END)
        return file.read() == _TRAILER
    return False
