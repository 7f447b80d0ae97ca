"""A `SolveContext` across a thread boundary, so that its callbacks stay in the thread that owns it."""

from collections.abc import Callable, Collection
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from zsdugp.backend.context import Progress, SolveContext

_POLL_INTERVAL_S = 0.025


class ContextRelay:
    """Jobs in other threads use `job_context`, while the owner of `context` calls `wait_for_jobs`.

    Args:
        context: the caller's. The jobs share its deadline.
        preempt: called in a job's thread between its steps.
    """

    def __init__(self, context: SolveContext, preempt: Callable[[], None] | None = None) -> None:
        self._context, self._fraction = context, 0.0
        self.job_context = SolveContext(Progress(self._store_fraction), context.deadline, preempt=preempt)

    def wait_for_jobs(self, futures: Collection[Future[Any]], lock: AbstractContextManager[Any] | None = None) -> None:
        """Forward the jobs' progress, holding `lock`. An error on either side cancels the jobs at their next step."""
        pending = set(futures)
        try:
            while pending:
                done, pending = wait(pending, _POLL_INTERVAL_S, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                with lock or nullcontext():
                    self._context.end_step(self._fraction)
        finally:
            self.job_context.cancellation.set()

    def _store_fraction(self, fraction: float) -> None:
        self._fraction = max(self._fraction, fraction)
