"""Sizes above which input is refused, before any memory is spent on it."""

import math
import os
from collections.abc import Sequence

from zsdugp.errors import InputError

MIN_MATRIX = 8
MAX_MATRIX = 4096
MAX_COILS = 256
MIN_ACS_LINE_COUNT = 6  # adjacent central lines
MAX_SAMPLES = 2**28  # of one slice or volume, over all contrasts and coils: 2 GB
MAX_FITTED_VOXELS = 2**20  # a larger volume from one coil is fitted in slabs
_ARRAY_COPY_COUNT = 2  # a stored array and the readouts made from it are in memory together


def check_size(contrast_count: int, coil_count: int, grid: Sequence[int]) -> None:
    """Refuse a slice or volume on `grid` (z, y, x) that is too small, or too large to hold densely."""
    matrix = " x ".join(map(str, grid))
    if min(grid[1:]) < MIN_MATRIX or max(grid) > MAX_MATRIX:
        raise InputError(
            f"the matrix (z, y, x) is {matrix}, but y and x must be from {MIN_MATRIX} to {MAX_MATRIX}; "
            "check the order of the axes, or the header's sizes"
        )
    if coil_count > MAX_COILS:
        raise InputError(f"there are {coil_count} coils, and the limit is {MAX_COILS}; check the order of the axes")
    if contrast_count * coil_count * math.prod(grid) > MAX_SAMPLES:
        raise InputError(
            f"{contrast_count} contrasts and {coil_count} coils at {matrix} exceed the limit of {MAX_SAMPLES:,} "
            "samples in one slice or volume; reconstruct fewer contrasts at a time"
        )


def get_physical_memory_bytes() -> float:
    """Return the size of the physical memory, or infinity if the system does not report it."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return math.inf


def check_memory(shape: Sequence[int], item_bytes: int) -> None:
    """Refuse a stored array that this machine cannot hold. A compressed file's size does not bound it."""
    byte_count, memory_bytes = math.prod(shape) * item_bytes, get_physical_memory_bytes()
    if _ARRAY_COPY_COUNT * byte_count > memory_bytes:
        raise InputError(
            f"an array of shape {tuple(shape)} takes {byte_count / 1e9:.1f} GB, and the limit is 1/{_ARRAY_COPY_COUNT} "
            f"of this machine's {memory_bytes / 1e9:.1f} GB; split the scan, or use a machine with more memory"
        )


def check_volume(contrast_count: int, coil_count: int, grid: Sequence[int]) -> None:
    """Like `check_size` for a scan that is held as lines, of which only the image and one plane must fit."""
    check_size(contrast_count, coil_count if grid[0] == 1 else 1, grid)
    if grid[0] > 1:
        check_size(contrast_count, coil_count, (*grid[:2], MIN_MATRIX))
