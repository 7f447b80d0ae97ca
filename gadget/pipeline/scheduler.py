"""Execution of a scan's tasks while its readouts arrive."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import zsdugp
from gadget.assembly.frames import get_sort_key
from gadget.pipeline.diffusion_blocks import SolvedSegment
from gadget.pipeline.extra_series import solve_with_extra_series
from gadget.pipeline.heap import HeapTrimmer
from gadget.pipeline.intake import Intake, Segment
from gadget.pipeline.planning import Planner, Task
from gadget.pipeline.request import ScanRequest
from gadget.pipeline.volume_series import get_series_key
from gadget.sinks.reconstructed_image import ReconstructedImage
from zsdugp import Prior
from zsdugp.backend.context import Deadline, Progress, SolveContext
from zsdugp.config.presets import FIT_COST

# Reading pauses while the unsolved segments hold this much raw data. Previews may run further ahead of the solver.
_MAX_BACKLOG_BYTES, _MAX_PREVIEW_BACKLOG_BYTES = 2**23, 2**28


class Scheduler:
    """Solves segments in order. While none is finished, it solves predicted tasks of the next."""

    def __init__(self, request: ScanRequest, intake: Intake) -> None:
        self.first_prior: Prior | None = None  # fitted to the first encoding space
        self._request = replace(request, series_states={}, phase_coils={})
        self._intake, self._planner = intake, Planner(request)
        executor, has_previews = request.executor, request.send_preview is not None
        self._worker_count = executor.worker_count if executor.is_remote else 1
        # An interleaved calibration changes with every frame, so a predicted task would not be used.
        self._is_predicting = not executor.is_remote and all(
            space.calibration_mode != "interleaved" for space in request.header.spaces
        )
        self._max_backlog_bytes: float = _MAX_PREVIEW_BACKLOG_BYTES if has_previews else _MAX_BACKLOG_BYTES
        if request.settings.time_budget:  # it starts at the end of the scan, which must therefore be read without delay
            self._max_backlog_bytes = math.inf
        self._backlog: deque[tuple[Segment, list[Task]]] = deque()
        self._backlog_bytes = 0
        self._unsolved: dict[Hashable, Task] = {}  # of the backlog
        self._unsolved_cost, self._solved_cost, self._fraction = 0, 0, 0.0
        self._results: dict[Hashable, tuple[Task, list[ReconstructedImage]]] = {}
        self._priors: dict[Hashable, Prior | None] = {}  # by the key of their fit
        self._running: dict[Task, Deadline] = {}
        self._deadline, self._repetitions = Deadline(), set[int]()
        self._heap_trimmer = HeapTrimmer()
        self._lock = threading.RLock()  # a cluster runs tasks in several threads

    def solve_segments(self) -> Iterator[SolvedSegment]:
        """Yield the images of each segment. An error in the input is raised after the segments before it."""
        is_idle = False
        while self._backlog or not self._intake.has_ended:
            self._poll_intake(wait=is_idle)
            is_idle = not self._backlog and not self._solve_predicted_task()
            if self._backlog:
                yield from self._solve_backlog()
        if self._intake.error is not None:
            raise self._intake.error
        self._request.context.end_step(1)

    def _poll_intake(self, wait: bool = False) -> None:
        with self._lock:
            while not self._intake.has_ended and (
                self._backlog_bytes < self._max_backlog_bytes or len(self._backlog) < 2 * self._worker_count
            ):
                segments, wait = self._intake.poll(wait), False
                for segment in segments:
                    self._add_segment(segment)
                if self._intake.has_ended:
                    self._start_time_budget()
                if not segments:
                    return

    def _add_segment(self, segment: Segment) -> None:
        tasks = self._planner.plan_segment(segment.frames)
        self._backlog.append((segment, tasks))
        self._backlog_bytes += segment.byte_count
        self._repetitions.update(frame.key.repetition for frame in segment.frames)
        for task in tasks:
            if task.key not in self._results:
                self._unsolved[task.key] = task
                self._unsolved_cost += _get_cost(task)

    def _start_time_budget(self) -> None:
        self._deadline = Deadline.from_timeout(self._request.settings.time_budget)
        for task, deadline in self._running.items():
            deadline.end_time = self._make_deadline(task).end_time

    def _make_deadline(self, task: Task) -> Deadline:
        fraction = min(1, self._worker_count * _get_cost(task) / max(self._unsolved_cost, 1))
        return Deadline.from_timeout(self._deadline.get_timeout(fraction))

    def _solve_predicted_task(self) -> bool:
        """Return whether there was a task to solve."""
        if not self._is_predicting or self._intake.has_ended or self._request.context.cancellation.is_set():
            return False
        ready_frames = self._intake.ready_frames
        for key, frame in list(ready_frames.items()):
            # Solving a frame of a series changes the state of its slice, so it must not be repeated.
            if not self._intake.is_pending(frame) or get_series_key(frame, self._request):
                del ready_frames[key]
        if (task := self._planner.predict_task(ready_frames)) is None:
            return False
        try:
            with suppress(CancelledError):
                self._solve_task(task)
        except Exception:
            # Later slices still get their previews. A persistent error recurs in the planned task.
            self._is_predicting = False
        return True

    def _solve_backlog(self) -> Iterator[SolvedSegment]:
        """Solve the first segment, or on a cluster all of them concurrently."""
        selected = list(self._backlog) if self._request.executor.is_remote else [self._backlog[0]]
        solve_error = None
        try:
            if self._request.check_frames is not None:
                for segment, _ in selected:
                    self._request.check_frames(segment.frames, self._request.settings)
            unsolved = [task for _, tasks in selected for task in tasks if task.key in self._unsolved]
            self._map_tasks(self._solve_task, [task for task in unsolved if task.is_fit])
            self._map_tasks(self._solve_task, [task for task in unsolved if not task.is_fit])
        except Exception as error:
            solve_error = self._intake.error or error
            if not self._request.executor.is_remote:
                raise solve_error from None
        for _, tasks in selected:
            if any(task.key in self._unsolved for task in tasks):
                break
            yield self._pop_segment()
        if solve_error is not None:
            raise solve_error

    def _map_tasks(self, function: Callable[[Task], None], tasks: list[Task]) -> None:
        if isinstance(self._request.executor, zsdugp.Cluster):
            for stage in self._split_dependent_tasks(tasks):
                self._request.executor.map_in_threads(function, stage)
        else:
            for task in tasks:
                function(task)

    def _split_dependent_tasks(self, tasks: list[Task]) -> Iterator[list[Task]]:
        """Yield runs of consecutive `tasks` in which no two have frames of the same series."""
        start, used_keys = 0, set[Hashable]()
        for index, task in enumerate(tasks):
            keys = {get_series_key(frame, self._request) for frame in task.frames} - {None}
            if keys & used_keys:
                yield tasks[start:index]
                start, used_keys = index, set()
            used_keys |= keys
        yield tasks[start:]

    def _pop_segment(self) -> SolvedSegment:
        segment, tasks = self._backlog.popleft()
        self._backlog_bytes -= segment.byte_count
        images = defaultdict(list)
        for task in tasks:
            if task.is_fit and self.first_prior is None:
                self.first_prior = self._priors[task.key]
            for image in self._results[task.key][1]:
                images[image.frame.key].append(image)
        # This also drops the predicted tasks that the plan did not contain.
        self._results = {key: item for key, item in self._results.items() if item[0].frames[0].key not in images}
        return sorted(chain(*images.values()), key=lambda image: get_sort_key(image.frame)), segment.is_whole_scan

    def _solve_task(self, task: Task) -> None:
        task_request, scan_context = self._request, self._request.context
        if task.fit_key is not None:
            if task.fit_key not in self._priors:  # its predicted fit was cancelled
                raise CancelledError
            if (prior := self._priors[task.fit_key]) is not None:
                task_request = task_request.with_prior(prior)
        task_request = replace(task_request, settings=task_request.settings.replace(time_budget=0))
        with self._lock:
            deadline = self._running[task] = self._make_deadline(task)

        cancellation = threading.Event()  # a callback that referenced its context would keep the frames in a cycle

        # Previews are solved between the steps of this task, so they neither wait for it nor compete for the cores.
        def poll_acquisitions() -> None:
            self._poll_intake()
            self._heap_trimmer.trim_if_due()
            if scan_context.preempt is not None:
                scan_context.preempt()
            is_obsolete = task.key not in self._unsolved and not all(map(self._intake.is_pending, task.frames))
            if is_obsolete or scan_context.cancellation.is_set():
                cancellation.set()

        progress = Progress(lambda fraction: self._update_progress(fraction * _get_cost(task)))
        context = SolveContext(progress, deadline, cancellation, poll_acquisitions)
        try:
            images = self._request.worker.run(partial(solve_with_extra_series, task.frames, task_request), context)
        finally:
            with self._lock:
                del self._running[task]
        with self._lock:
            self._results[task.key] = task, images
            if task.is_fit:
                self._priors[task.key] = images[0].prior
            if self._unsolved.pop(task.key, None):
                self._unsolved_cost -= _get_cost(task)
                self._solved_cost += _get_cost(task)

    def _update_progress(self, running_cost: float) -> None:
        total_cost: float = self._solved_cost + self._unsolved_cost
        if not self._intake.has_ended:  # extrapolated to the repetitions that the header states
            stated_count = max(space.plan.repetition_count for space in self._request.header.spaces)
            total_cost *= stated_count / len(self._repetitions) if 0 < len(self._repetitions) < stated_count else 0
        if total_cost:
            self._fraction = max(self._fraction, min(1, (self._solved_cost + running_cost) / total_cost))
        self._request.context.progress.report(self._fraction)


def _get_cost(task: Task) -> int:
    return len(task.frames) + task.is_fit * (FIT_COST - 1)
