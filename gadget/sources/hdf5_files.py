"""Read-only access to HDF5 files, shared by the formats that are stored in them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from gadget.sources.source import InputFile
from zsdugp.errors import InputError

# The type of h5py's exception depends on the location of the damage.
CORRUPTION_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, IndexError)


def is_hdf5_file(file: InputFile) -> bool:
    """Return whether `file` is a regular file with the HDF5 signature."""
    return file.is_regular_file and h5py.is_hdf5(file.path)


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open `path` read-only and without a lock. Within the context, `CORRUPTION_ERRORS` become an `InputError`."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError:
        raise
    except CORRUPTION_ERRORS as error:
        raise InputError(f"the file is truncated or damaged; copy or convert it again ({error})") from None
