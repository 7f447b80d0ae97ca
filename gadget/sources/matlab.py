"""MATLAB files: plain k-space arrays in version 5 to 7.3, and the dispatch of MaRGE's files."""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from io import BytesIO
from typing import BinaryIO

import h5py
import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.protocol import Message
from gadget.sources import marge_mat
from gadget.sources.hdf5_files import open_hdf5
from gadget.sources.numpy_kspace import convert_arrays
from gadget.sources.source import InputFile, Source
from zsdugp.config.limits import MAX_MATRIX, MAX_SAMPLES, MIN_MATRIX, check_memory
from zsdugp.errors import InputError

_AUXILIARY_NAMES = ("mask", "noise", "voxel_mm")
_AXIS_ORDER = "(x, y), (x, y, coil) or (x, y, z, coil, contrast, slice)"
_OVERSIZE_EXIT_STATUS = 3
# A k-space axis has at least this many times more power in its central quarter than elsewhere. Empirical.
_MIN_CENTRAL_POWER_RATIO = 2
# It runs in a subprocess, since some damaged files crash SciPy's reader. Cells and structures become text.
# A file without any of the named variables gives its only large numeric array as `kspace`.
_CONVERTER_SCRIPT = f"""
import sys
sys.path[:] = filter(None, sys.path)  # not the working directory
import io, math, numpy, scipy.io
file, names = io.BytesIO(sys.stdin.buffer.read()), {{name: name for name in sys.argv[1:]}}
variables = scipy.io.whosmat(file)  # it decompresses only the variables' headers
if not any(name in names and name not in {_AUXILIARY_NAMES} for name, _, _ in variables):
    large = [name for name, shape, kind in variables
             if kind in ("single", "double") and name not in names and sorted(shape)[-2] >= {MIN_MATRIX}]
    names.update(dict.fromkeys(large, "kspace") if len(large) == 1 else ())
for name, shape, _ in variables:
    if name in names and (math.prod(shape) > {MAX_SAMPLES} or (len(shape) > 2 and max(shape[-3:]) > {MAX_MATRIX})):
        sys.exit({_OVERSIZE_EXIT_STATUS})
fields = scipy.io.loadmat(file, variable_names=list(names))
arrays = {{key: numpy.asarray(fields[name]) for name, key in names.items() if name in fields}}
numpy.savez(sys.stdout.buffer, **{{name: "?" if array.dtype.hasobject else array for name, array in arrays.items()}})
"""


def read_mat(file: BinaryIO) -> Iterator[Message | Acquisition]:
    """Return the header and readouts of a version 5 to 7 `file`. Variables with patient details are not loaded."""
    command = [sys.executable, "-c", _CONVERTER_SCRIPT, "kspace", *_AUXILIARY_NAMES, *marge_mat.VARIABLE_NAMES]
    result = subprocess.run(command, input=file.read(), capture_output=True)
    if result.returncode == _OVERSIZE_EXIT_STATUS:
        raise InputError(
            f"an array in it passes the limit of {MAX_MATRIX} a side or {MAX_SAMPLES:,} samples; save a smaller scan"
        )
    if result.returncode:
        raise InputError("it is not a MATLAB file, or is truncated or damaged; save it again")
    variables = dict(np.load(BytesIO(result.stdout)))
    if any(name in variables for name in marge_mat.SIGNATURE_NAMES):
        return marge_mat.convert_variables(variables)
    return _convert_plain_arrays({name: array.T for name, array in variables.items()})


def _read_hdf5_mat(file: InputFile) -> Iterator[Message | Acquisition]:
    """Version 7.3 is HDF5, which stores MATLAB's axes in reverse order."""
    with file.watchdog(), open_hdf5(file.path) as hdf5_file:
        datasets = {name: item for name, item in hdf5_file.items() if isinstance(item, h5py.Dataset)}
        names = {name: name for name in ("kspace", *_AUXILIARY_NAMES) if name in datasets}
        complex_names = [name for name, item in datasets.items() if item.dtype.names and name not in names]
        if len(complex_names) == 1:
            names.setdefault("kspace", complex_names[0])
        arrays = {}
        for key, name in names.items():
            check_memory(datasets[name].shape, datasets[name].dtype.itemsize)
            values = datasets[name][()]
            arrays[key] = values["real"] + 1j * values["imag"] if values.dtype.names else values
    return _convert_plain_arrays(arrays)


def _convert_plain_arrays(variables: Mapping[str, np.ndarray]) -> Iterator[Message | Acquisition]:
    """`variables` have MATLAB's axes reversed, so that the readout is last."""
    arrays = {name: variables[name] for name in ("kspace", *_AUXILIARY_NAMES) if name in variables}
    if (kspace := arrays.get("kspace")) is None or not np.iscomplexobj(kspace) or kspace.ndim > 6 or not kspace.size:
        raise InputError(f"it holds no k-space; save one complex array {_AXIS_ORDER}, with the name kspace")
    if any(array.dtype.kind not in "biufc" for array in arrays.values()):
        raise InputError("its mask, noise or voxel_mm is not a numeric array; correct or omit that variable")
    # A misplaced coil axis would give a plausible image, so each spatial axis must look like one.
    spatial_axes = (-1, -2, -3)[: 0 if kspace.ndim == 2 else 2 if kspace.ndim == 3 else 3]
    if not all(_has_central_peak(kspace, axis) for axis in spatial_axes if kspace.shape[axis] > 1):
        raise InputError(
            f"its k-space of size {kspace.shape[::-1]} has no central peak along x, y or z; "
            f"save it centred, as {_AXIS_ORDER}, with a z of 1 for slices"
        )
    for name in ("kspace", "mask"):
        if name in arrays and arrays[name].ndim == 4:
            arrays[name] = arrays[name][None]
    if "voxel_mm" in arrays:
        arrays["voxel_mm"] = arrays["voxel_mm"].ravel()[::-1]
    return convert_arrays(arrays)


def _has_central_peak(kspace: np.ndarray, axis: int) -> bool:
    powers = abs(np.moveaxis(kspace, axis, 0)).reshape(kspace.shape[axis], -1).max(1).astype(float) ** 2
    is_central = abs(np.arange(len(powers)) - len(powers) // 2) <= len(powers) // 8
    return not powers[is_central].max() < _MIN_CENTRAL_POWER_RATIO * powers[~is_central].max()


SOURCE = Source.from_prefixes("MATLAB or MaRGE .mat", (b"M",), read_mat)
HDF5_SOURCE = Source(
    "MATLAB 7.3", lambda file: file.is_regular_file and file.peek_prefix().startswith(b"MATLAB 7.3"), _read_hdf5_mat
)
