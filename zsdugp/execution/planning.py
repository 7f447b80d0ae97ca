"""Division of independent slices into tasks."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch

from zsdugp.backend.device import get_batch_size
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.networks.prior import Prior

# The memory of the calibration does not shrink with the size of a slice.
_MAX_BATCH_SLICE_COUNT = 128
# Of all concurrent batches in one process. Larger ones need too much memory, and parallelise well by themselves.
_MAX_CONCURRENT_SAMPLE_COUNT = 2**24


class SliceSource(Protocol):
    """Independent slices that are placed on their grid only when a task starts."""

    @property
    def shape(self) -> torch.Size:
        """(slice, contrast, coil, z, y, x)"""

    @property
    def max_dense_sample_count(self) -> float: ...

    def select_slices(self, indices: slice) -> KSpace: ...


@dataclass(frozen=True)
class Task:
    """The input of one call of `solve_batch`."""

    source: SliceSource
    indices: range
    settings: Settings
    prior: Prior | None
    max_thread_count: int = 1  # the most tasks like this one that a process should run at once

    def load_kspace(self) -> KSpace:
        return self.source.select_slices(slice(self.indices.start, self.indices.stop))


def plan_batches(
    shape: torch.Size, device: torch.device, max_dense_sample_count: float, merges_batches: bool
) -> list[range]:
    """Return the slice indices of each task. Tasks hold whole batches, so no image depends on the worker count.

    Args:
        shape: (slice, contrast, coil, z, y, x).
        device: sets the size of a batch.
        max_dense_sample_count: the most samples of one task, unless one slice has more.
        merges_batches: whether a task holds all batches that fit, for a GPU to calibrate one during another's solve.
    """
    slice_count, slice_size = shape[0], shape[1:].numel()
    max_count = max(1, int(min(max_dense_sample_count / slice_size, slice_count)))
    count = min(get_slices_per_batch(device, slice_size), max_count)
    if merges_batches:
        count = slice_count if max_count == slice_count else max_count // count * count
    return [range(start, min(start + count, slice_count)) for start in range(0, slice_count, count)]


def get_slices_per_batch(device: torch.device, slice_sample_count: int) -> int:
    return min(get_batch_size(device, slice_sample_count), _MAX_BATCH_SLICE_COUNT)


def get_max_thread_count(batch_sample_count: int, max_dense_sample_count: float = math.inf) -> int:
    """Return the most batches of 2D slices that gain from running at once on a CPU."""
    return max(1, int(min(max_dense_sample_count, _MAX_CONCURRENT_SAMPLE_COUNT) // batch_sample_count))
