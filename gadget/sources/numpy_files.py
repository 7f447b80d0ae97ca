"""Arrays from `.npy` and `.npz` files. Each shape is validated before its samples are read or decompressed."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from tokenize import TokenError
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from zsdugp.config.limits import check_memory
from zsdugp.errors import InputError

ShapeCheck = Callable[[tuple[int, ...], np.dtype], None]

# The optional arrays of a `.npz` file, each with the remedy for its error message.
_AUXILIARY_REMEDIES = {
    "noise": "save complex samples as (coil, sample)",
    "mask": "save booleans that broadcast to k-space",
    "voxel_mm": "save three sizes in mm, along z, y and x",
}
# An auxiliary array may have this many elements, or as many as the main array.
_MAX_AUXILIARY_SIZE = 2**24


def load_arrays(file: BinaryIO, name: str, check_shape: ShapeCheck | None = None) -> dict[str, np.ndarray]:
    """Return the array `name` (or the file's only array under that name), and any `noise`, `mask` and `voxel_mm`.

    `check_shape` receives the shape and dtype of the main array, and may raise to reject it.
    """
    file = file if file.seekable() else BytesIO(file.read())
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    missing_error = InputError(f"it holds no array named {name!r}; save it with numpy.savez(path, {name}=...)")

    def check_main_shape(shape: tuple[int, ...], dtype: np.dtype) -> None:
        if dtype.kind not in "iufc":
            raise missing_error
        if check_shape is not None:
            check_shape(shape, dtype)

    with _translate_errors():
        if not is_archive:
            arrays = {name: _read_array(file, check_main_shape)}
            if file.read(len(npy_format.MAGIC_PREFIX)) == npy_format.MAGIC_PREFIX:
                raise InputError("it holds a second array after the first; save each scan in its own file")
            return arrays
        with zipfile.ZipFile(file) as archive:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            members = {name: archive.namelist()[0]} if len(members) == 1 else members
            if name not in members:
                raise missing_error
            with archive.open(members[name]) as member_file:
                arrays = {name: _read_array(member_file, check_main_shape)}
            max_size = max(arrays[name].size, _MAX_AUXILIARY_SIZE)
            for key in _AUXILIARY_REMEDIES.keys() & members.keys():
                with archive.open(members[key]) as member_file:
                    arrays[key] = _read_array(member_file, _make_auxiliary_check(key, max_size))
            return arrays


def _make_auxiliary_check(name: str, max_size: int) -> ShapeCheck:
    def check_shape(shape: tuple[int, ...], dtype: np.dtype) -> None:
        if math.prod(shape) > max_size or dtype.kind not in "biufc":
            raise InputError(f"its {name} has type {dtype} and shape {shape}; {_AUXILIARY_REMEDIES[name]}")

    return check_shape


def _read_array(file: IO[bytes], check_shape: ShapeCheck) -> np.ndarray:
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    shape, _, dtype = (npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0)(file)
    if not dtype.hasobject:  # `read_array` rejects object arrays
        check_shape(shape, dtype)
        check_memory(shape, dtype.itemsize)
    file.seek(0)
    return npy_format.read_array(file, allow_pickle=False)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, EOFError, SyntaxError, TokenError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise InputError("it is not a NumPy file of numbers, or is truncated; save it with numpy.save") from None
