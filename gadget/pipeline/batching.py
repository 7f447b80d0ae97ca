"""Grouping of frames into batches that are solved together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from gadget.assembly.frames import Frame
from gadget.pipeline.request import ScanRequest
from zsdugp.backend.device import get_batch_size
from zsdugp.execution import get_max_thread_count


def group_into_batches(frames: Iterable[Frame], request: ScanRequest) -> Iterator[list[Frame]]:
    """Yield batches of consecutive `frames` that can be stacked, ordered by each frame's last readout.

    Batches depend on the data only, never on timing, so every host produces the same pixels.
    """
    for _, group in groupby(sorted(frames, key=lambda frame: frame.last_readout_index), _get_stacking_key):
        stackable = list(group)
        size = get_frames_per_batch(stackable[0], request)
        yield from (stackable[start : start + size] for start in range(0, len(stackable), size))


def is_pooled(frame: Frame, request: ScanRequest) -> bool:
    """Return whether `frame` shares its estimates with the other slices, if there are any."""
    return request.settings.pools_slices and frame.coil_count == 1 and not frame.is_volume and not frame.is_empty


def find_pooled_stacks(frames: Iterable[Frame], request: ScanRequest) -> list[list[Frame]]:
    """Return the sets of several slices among `frames` that must be solved in one call, in their order."""
    stacks = defaultdict(list)
    for frame in frames:
        if is_pooled(frame, request):
            stacks[frame.key[:-1], _get_stacking_key(frame)].append(frame)
    return [stack for stack in stacks.values() if len(stack) > 1]


def get_frames_per_batch(frame: Frame, request: ScanRequest) -> int:
    """Return how many frames with the shape of `frame` the executor of `request` solves at once."""
    if frame.is_volume:
        return 1
    executor, sample_count = request.executor, math.prod(_get_kspace_shape(frame))
    batch_size = get_batch_size(executor.device, sample_count)
    if executor.is_remote:
        return batch_size
    return batch_size * min(executor.worker_count, get_max_thread_count(batch_size * sample_count))


def _get_kspace_shape(frame: Frame) -> tuple[int, ...]:
    return len(frame.contrasts), frame.contrasts[0][0].active_channels, *frame.grid.solved_shape


def _get_stacking_key(frame: Frame) -> tuple[object, ...]:
    # The dwell time scales the noise scan, which a batch shares.
    dwell_us = frame.contrasts[0][0].sample_time_us if frame.noise else None
    reference_count = len({readout.idx.contrast for readout in frame.reference})
    return (
        _get_kspace_shape(frame),
        frame.grid.image_shape,
        reference_count,
        len(frame.averages),
        dwell_us,
        frame.is_empty,
    )
