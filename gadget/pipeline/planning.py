"""Division of frames into tasks, and the choice of the frame to which the scan's network is fitted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from gadget.assembly.frames import Frame, FrameKey, get_sort_key
from gadget.mrd.readouts import get_slice_position_mm
from gadget.pipeline.batching import find_pooled_stacks, get_frames_per_batch, group_into_batches, is_pooled
from gadget.pipeline.request import ScanRequest

# The encoding space and the number of contrasts. The frames of a group share one network.
Group = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Task:
    """One call of the solver."""

    frames: list[Frame]
    key: Hashable  # equal for tasks that produce the same pixels
    is_fit: bool = False  # whether it fits the network of its group
    fit_key: Hashable = None  # of the task whose network it applies

    @classmethod
    def from_fit_frame(cls, frame: Frame) -> Task:
        return cls([frame], _get_content_key(frame), is_fit=True)

    @classmethod
    def from_batch(cls, frames: list[Frame], fit_key: Hashable) -> Task:
        return cls(frames, (fit_key, *map(_get_content_key, frames)), fit_key=fit_key)


class Planner:
    """Plans each finished segment, and predicts tasks of the unfinished one.

    A predicted task is used only if the plan contains its key, so a wrong prediction never changes an image.
    """

    def __init__(self, request: ScanRequest) -> None:
        self._request, self._fits_network = request, request.settings.method_record.uses_prior
        self._fit_keys: dict[Group, Hashable] = {}
        self._predicted_fit_keys: dict[Group, Hashable] = {}

    def plan_segment(self, frames: Sequence[Frame]) -> list[Task]:
        """Return the tasks for `frames`, which are sorted by `get_sort_key`. A fit precedes the tasks that use it."""
        tasks = []
        for group, members in _group_frames(frames).items():
            for stack in find_pooled_stacks(members, self._request):
                # `reconstruct` fits the network to the central slice itself.
                is_fit = self._fits_network and group not in self._fit_keys
                tasks.append(replace(Task.from_batch(stack, self._fit_keys.get(group)), is_fit=is_fit))
                if is_fit:
                    self._fit_keys[group] = tasks[-1].key
                keys = {frame.key for frame in stack}
                members = [member for member in members if member.key not in keys]
            if self._fits_network and group not in self._fit_keys and (frame := _select_fit_frame(members)):
                tasks.append(Task.from_fit_frame(frame))
                self._fit_keys[group] = tasks[-1].key
                members = [member for member in members if member is not frame]
            fit_key = self._fit_keys.get(group)
            tasks += [Task.from_batch(batch, fit_key) for batch in group_into_batches(members, self._request)]
        return tasks

    def predict_task(self, ready_frames: dict[FrameKey, Frame]) -> Task | None:
        """Return a task whose frames appear complete and whose batch is full, and remove them from `ready_frames`."""
        for group, members in _group_frames(ready_frames.values()).items():
            if task := self._predict_group_task(group, members):
                for frame in task.frames:
                    del ready_frames[frame.key]
                return task
        return None

    def _predict_group_task(self, group: Group, frames: list[Frame]) -> Task | None:
        if is_pooled(frames[0], self._request) and frames[0].space.plan.slice_count > 1:
            return None
        fit_key = self._fit_keys.get(group)
        if self._fits_network and fit_key is None:
            if any(frame.key.slice >= frame.space.plan.slice_count for frame in frames):
                return None  # the header does not identify the central slice
            if (fit_key := self._predicted_fit_keys.get(group)) is None:
                if (frame := _predict_fit_frame(frames)) is None:
                    return None
                task = Task.from_fit_frame(frame)
                self._predicted_fit_keys[group] = task.key
                return task
        batch = next(group_into_batches(frames, self._request))
        if len(frames) == len(batch) < get_frames_per_batch(batch[0], self._request):
            return None
        return Task.from_batch(batch, fit_key)


def _group_frames(frames: Iterable[Frame]) -> dict[Group, list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[frame.key.space, len(frame.contrasts)].append(frame)
    return groups


def _select_fit_frame(frames: Sequence[Frame]) -> Frame | None:
    """Return the most central slice with data, in the first repetition, set and phase that has any."""
    if (first := next((frame for frame in frames if not frame.is_empty), None)) is None:
        return None
    stack = [frame for frame in frames if frame.key[:-1] == first.key[:-1]]
    indices = (index for index, frame in enumerate(stack) if not frame.is_empty)
    return stack[min(indices, key=lambda index: abs(index - len(stack) // 2))]


def _predict_fit_frame(frames: Sequence[Frame]) -> Frame | None:
    """Return the central slice of the header's slices, if `frames` identify it."""
    stack = sorted((frame for frame in frames if frame.key[:-1] == frames[0].key[:-1]), key=lambda frame: frame.key)
    slice_count = stack[0].space.plan.slice_count
    if len(stack) == slice_count:
        return _select_fit_frame(sorted(stack, key=get_sort_key))
    is_descending = get_slice_position_mm(stack[-1].contrasts[0][0]) < get_slice_position_mm(stack[0].contrasts[0][0])
    central_slice = (slice_count - 1) // 2 if is_descending else slice_count // 2
    return next((frame for frame in stack if frame.key.slice == central_slice and not frame.is_empty), None)


def _get_content_key(frame: Frame) -> Hashable:
    """Readouts are only appended, so the last of each kind identifies the content. Other frames can alter the grid."""
    phase_key = frame.phase_reference and _get_content_key(frame.phase_reference)
    reference_key = len(frame.reference), *map(id, frame.reference[-1:])
    return frame.key, frame.last_readout_index, len(frame.noise), phase_key, reference_key, frame.grid
