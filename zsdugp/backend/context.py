"""The progress, deadline and cancellation of a solve, passed down through its nested stages."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise

ProgressCallback = Callable[[float], None]


class DeadlineExceeded(Exception):
    """Ends an optional stage of a method."""


@dataclass
class Deadline:
    end_time: float = math.inf  # seconds, on the clock of `time.monotonic`
    was_truncated: bool = False  # whether any work was omitted to meet it
    parent: Deadline | None = None  # applies too; its `end_time` may be set while the work runs

    @classmethod
    def from_timeout(cls, timeout_s: float, parent: Deadline | None = None) -> Deadline:
        """A `timeout_s` of 0 means no limit."""
        return cls(time.monotonic() + (timeout_s or math.inf), parent=parent)

    @property
    def remaining_seconds(self) -> float:
        return min(self.end_time - time.monotonic(), math.inf if self.parent is None else self.parent.remaining_seconds)

    def get_timeout(self, fraction: float) -> float:
        """Return `fraction` of the remaining seconds, or 0 if there is no limit."""
        return 0 if self.remaining_seconds == math.inf else max(fraction * self.remaining_seconds, 1e-6)


@dataclass(frozen=True)
class Progress:
    """Maps the completed fraction of one stage to that of the whole job, in which it spans `start` to `stop`."""

    callback: ProgressCallback | None = None
    start: float = 0.0
    stop: float = 1.0

    def report(self, fraction: float) -> None:
        if self.callback is not None:
            self.callback(self._to_job_fraction(fraction))

    def select_range(self, start: float, stop: float) -> Progress:
        return Progress(self.callback, self._to_job_fraction(start), self._to_job_fraction(stop))

    def _to_job_fraction(self, fraction: float) -> float:
        return (1 - fraction) * self.start + fraction * self.stop


@dataclass(frozen=True)
class SolveContext:
    """What a long computation consults between its steps. The default does nothing."""

    progress: Progress = field(default_factory=Progress)
    deadline: Deadline = field(default_factory=Deadline)
    cancellation: threading.Event = field(default_factory=threading.Event)  # once set, a step raises CancelledError
    preempt: Callable[[], None] | None = None  # runs more urgent work, such as a preview, while the solve is paused
    is_optional: bool = False  # whether `iterate_steps` raises DeadlineExceeded after the deadline

    def end_step(self, fraction: float) -> None:
        """Allow preemption and cancellation, and report that `fraction` of this stage is complete."""
        if self.preempt is not None:
            self.preempt()
        if self.cancellation.is_set():
            raise CancelledError
        self.progress.report(fraction)

    def iterate_steps(self, step_count: int) -> Iterator[int]:
        """Yield `range(step_count)`, with `end_step` after each."""
        for step in range(step_count):
            if self.is_optional and self.deadline.remaining_seconds < 0:
                self.deadline.was_truncated = True
                raise DeadlineExceeded
            yield step
            self.end_step((step + 1) / step_count)

    def select_range(self, start: float, stop: float) -> SolveContext:
        """Return the context of the part of this stage between the fractions `start` and `stop`."""
        return replace(self, progress=self.progress.select_range(start, stop))

    def split_sequential(self, stage_costs: Sequence[float]) -> list[SolveContext]:
        """Return one context per consecutive stage, weighted by `stage_costs`."""
        total, bounds = sum(stage_costs), accumulate(stage_costs, initial=0.0)
        return [self.select_range(start / total, stop / total) for start, stop in pairwise(bounds)]

    def split_concurrent(self, stage_costs: Sequence[float]) -> list[SolveContext]:
        """Return one context per concurrent stage, weighted by `stage_costs`."""
        completed_costs, total = [0.0] * len(stage_costs), sum(stage_costs)

        def report_stage(index: int, fraction: float) -> None:
            completed_costs[index] = fraction * stage_costs[index]
            self.progress.report(sum(completed_costs) / total)

        return [replace(self, progress=Progress(partial(report_stage, index))) for index in range(len(stage_costs))]

    def with_timeout(self, timeout_s: float) -> SolveContext:
        """Return this stage with an additional deadline. A `timeout_s` of 0 means no limit."""
        return replace(self, deadline=Deadline.from_timeout(timeout_s, self.deadline))

    def with_time_fraction(self, fraction: float) -> SolveContext:
        """Return this stage with only `fraction` of the remaining time."""
        return self.with_timeout(self.deadline.get_timeout(fraction))

    def as_optional(self) -> SolveContext:
        return replace(self, is_optional=True)
