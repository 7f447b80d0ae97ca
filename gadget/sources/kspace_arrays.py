"""Conversion of k-space arrays to readouts, shared by the formats that store a dense array."""

from collections.abc import Iterator

import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.builders import DIRECTION_FIELDS, make_readout
from zsdugp.config.limits import MAX_MATRIX, check_volume
from zsdugp.errors import InputError
from zsdugp.operators.masks import find_skipped

_UNKNOWN_DIRECTIONS = dict.fromkeys(DIRECTION_FIELDS, (0, 0, 0))


def check_stack_shape(shape: tuple[int, ...]) -> None:
    """Raise `InputError` if `shape` (slice, contrast, coil, z, y, x) exceeds the size limits."""
    slice_count, contrast_count, coil_count, *grid = shape
    if max(slice_count, contrast_count) > MAX_MATRIX:
        raise InputError(
            f"it has {slice_count} slices and {contrast_count} contrasts, and the limit of each is {MAX_MATRIX}; "
            "check the order of its axes"
        )
    check_volume(contrast_count, coil_count, grid)


def make_slice_readouts(kspace: np.ndarray, slice_index: int, spacing_mm: float) -> Iterator[Acquisition]:
    """Yield every line of `kspace` (contrast, coil, z, y, x), at the position `slice_index * spacing_mm` along z."""
    is_skipped = np.stack([find_skipped(contrast_kspace) for contrast_kspace in kspace])[:, None]
    kspace = np.where(is_skipped, 0, kspace) if is_skipped.any() else kspace
    position_mm = 0, 0, slice_index * spacing_mm
    for contrast, partition, line in np.ndindex(len(kspace), *kspace.shape[2:4]):
        readout = make_readout(kspace[contrast, :, partition, line], position=position_mm, **_UNKNOWN_DIRECTIONS)
        counters = readout.idx
        counters.slice, counters.contrast = slice_index, contrast
        counters.kspace_encode_step_2, counters.kspace_encode_step_1 = partition, line
        yield readout
