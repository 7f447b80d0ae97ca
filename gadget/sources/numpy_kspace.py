"""K-space in `.npy` and `.npz` files."""

from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.builders import make_header, make_noise_readout
from gadget.mrd.protocol import Message, MessageId
from gadget.sources.kspace_arrays import check_stack_shape, make_slice_readouts
from gadget.sources.numpy_files import load_arrays
from gadget.sources.source import Source
from zsdugp.config.limits import MAX_COILS, MAX_MATRIX
from zsdugp.data.array_axes import detect_partition_axis, warn_unless_coils
from zsdugp.errors import InputError
from zsdugp.operators.masks import check_axes

_MAX_NOISE_READOUT_LENGTH = 2**15
# A smaller voxel size was probably given in metres.
_VOXEL_RANGE_MM = (0.02, 1000)


def read_numpy(file: BinaryIO) -> Iterator[Message | Acquisition]:
    """Yield a header and readouts for the array `kspace` in `file`."""
    yield from convert_arrays(load_arrays(file, "kspace", _check_file_shape))


def convert_arrays(arrays: Mapping[str, np.ndarray]) -> Iterator[Message | Acquisition]:
    """Yield a header and readouts for the complex array `kspace`, with any `mask`, `noise` and `voxel_mm`."""
    kspace, mask, noise = arrays["kspace"], arrays.get("mask"), arrays.get("noise")
    has_coil_noise = kspace.ndim > 2 and noise is not None and noise.shape[:1] == kspace.shape[-3:-2]
    if kspace.ndim in (3, 4) and not has_coil_noise and detect_partition_axis(kspace):
        mask = mask[None] if mask is not None and mask.ndim == 4 else mask
        kspace = kspace.reshape((1, 1, *kspace.shape)[-5:])
    kspace = kspace if mask is None else _apply_mask(kspace, mask)
    if kspace.ndim == 3 and 3 <= len(kspace) <= MAX_COILS:
        warn_unless_coils(kspace)
    kspace = kspace.reshape(_expand_shape(kspace.shape))
    check_stack_shape(kspace.shape)
    fov_mm = _validate_voxel_size(arrays.get("voxel_mm", np.ones(3))) * kspace.shape[3:]
    yield Message(MessageId.HEADER, make_header(kspace.shape[3:], fov_mm))
    if noise is not None:
        if not np.iscomplexobj(noise) or noise.ndim != 2 or len(noise) != kspace.shape[2]:
            raise InputError(f"its noise is {noise.dtype} {noise.shape}; save complex samples as (coil, sample)")
        for start in range(0, noise.shape[1], _MAX_NOISE_READOUT_LENGTH):
            yield make_noise_readout(noise[:, start : start + _MAX_NOISE_READOUT_LENGTH])
    for index, slice_kspace in enumerate(kspace):
        yield from make_slice_readouts(slice_kspace, index, spacing_mm=fov_mm[0])


def _expand_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return (slice, contrast, coil, z, y, x). A shape with under five axes has no z."""
    shape = (*shape[:-2], 1, *shape[-2:]) if len(shape) < 5 else shape
    return (1,) * (6 - len(shape)) + shape


def _check_file_shape(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind != "c" or not 2 <= len(shape) <= 6 or 0 in shape:
        raise InputError(
            f"it holds {dtype} {shape}; save complex k-space as (y, x), (coil, y, x), "
            "(contrast, coil, y, x) or ([slice,] contrast, coil, z, y, x)"
        )
    # An axis longer than MAX_COILS can only be kz. `detect_partition_axis` verifies that after reading.
    is_volume = len(shape) in (3, 4) and MAX_COILS < shape[-3] <= MAX_MATRIX
    check_stack_shape((1, 1, 1, *shape)[-6:] if is_volume else _expand_shape(shape))


def _validate_voxel_size(voxel_mm: np.ndarray) -> np.ndarray:
    """Return `voxel_mm` as three floats (z, y, x), or raise `InputError`."""
    min_mm, max_mm = _VOXEL_RANGE_MM
    if (
        voxel_mm.dtype.kind not in "iuf"
        or voxel_mm.size != 3
        or not min_mm <= voxel_mm.min() <= voxel_mm.max() <= max_mm
    ):
        raise InputError(f"its voxel_mm must be three sizes from {min_mm} to {max_mm} mm, along z, y and x")
    return voxel_mm.ravel().astype(float)


def _apply_mask(kspace: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Zero `kspace` outside `mask`. As in the Python API, `mask` has a coil axis only if it has every axis."""
    coil_axis = -3 if kspace.ndim < 5 else -4
    if -coil_axis <= mask.ndim < kspace.ndim:
        mask = np.expand_dims(mask, coil_axis)
    try:
        is_acquired = np.broadcast_to(mask != 0, kspace.shape)
    except ValueError:
        raise InputError(
            f"its mask {mask.shape} does not broadcast to its k-space {kspace.shape}; correct or omit the mask"
        ) from None
    check_axes(mask != 0, np.asarray(kspace.reshape(-1, *kspace.shape[-2:]).any(0)))
    if mask.ndim >= -coil_axis and (mask.any(coil_axis) != mask.all(coil_axis)).any():
        raise InputError("its mask differs from coil to coil; check the order of the axes")
    return kspace * is_acquired


SOURCE = Source.from_prefixes("NumPy", (b"\x93", b"P"), read_numpy)  # .npy and .npz
