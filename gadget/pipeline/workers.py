"""The thread that does the numerical work: the caller's, or one that all scans of a server share."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import count
from queue import PriorityQueue
from typing import Any, NamedTuple, TypeVar

from zsdugp.backend.context import SolveContext
from zsdugp.backend.relay import ContextRelay

T = TypeVar("T")


class Worker:
    """Runs each job in the caller's thread."""

    def run(self, job: Callable[[SolveContext], T], context: SolveContext | None = None) -> T:
        """Return the result of `job`. The callbacks of `context` run in the caller's thread.

        A job without a `context` must be short, and has priority. So does one that is queued past its deadline.
        """
        return job(context or SolveContext())


class _Priority(IntEnum):
    URGENT, NORMAL, SHUTDOWN = range(3)


class _Entry(NamedTuple):
    priority: _Priority
    sequence_number: int
    future: Future[Any]
    job: Callable[[], Any]


class SharedWorker(Worker):
    """Runs jobs in the order of their submission, and urgent ones between the steps of the others.

    It uses one thread, because torch runs at less than half its speed once a second thread has used the cores.
    """

    def __init__(self) -> None:
        self._queue, self._sequence_numbers = PriorityQueue[_Entry](), count()
        self._is_running_urgent_job = False
        self._thread = threading.Thread(target=self._process_queue, daemon=True)
        self._thread.start()

    def run(self, job: Callable[[SolveContext], T], context: SolveContext | None = None) -> T:
        priority, caller_context = _Priority.NORMAL if context else _Priority.URGENT, context or SolveContext()

        def promote_late_job() -> None:
            nonlocal priority
            if caller_context.preempt is not None:
                caller_context.preempt()
            if priority is _Priority.NORMAL and caller_context.deadline.remaining_seconds < 0:
                priority = _Priority.URGENT
                self._submit(priority, future, start_job)

        def run_job() -> T:
            relay.job_context.end_step(0)  # it may have been cancelled in the queue
            return job(relay.job_context)

        relay = ContextRelay(replace(caller_context, preempt=promote_late_job), self._run_urgent_jobs)
        future, start_job = Future[T](), partial(copy_context().run, run_job)
        self._submit(priority, future, start_job)
        relay.wait_for_jobs([future])
        return future.result()

    def close(self) -> None:
        """Finish the queued jobs, and end the thread."""
        self._submit(_Priority.SHUTDOWN, Future(), lambda: None)
        self._thread.join()

    def _submit(self, priority: _Priority, future: Future[Any], job: Callable[[], Any]) -> None:
        self._queue.put(_Entry(priority, next(self._sequence_numbers), future, job))

    def _process_queue(self) -> None:
        while (entry := self._queue.get()).priority is not _Priority.SHUTDOWN:
            self._run_entry(entry)
            del entry  # an idle worker must not keep the scan's data

    def _run_urgent_jobs(self) -> None:
        while not self._is_running_urgent_job and not self._queue.empty():
            if (entry := self._queue.get()).priority is not _Priority.URGENT:
                self._queue.put(entry)
                return
            self._run_entry(entry)

    def _run_entry(self, entry: _Entry) -> None:
        if entry.future.running() or entry.future.done():  # a promoted job has two entries
            return
        entry.future.set_running_or_notify_cancel()
        self._is_running_urgent_job = entry.priority is _Priority.URGENT
        try:
            entry.future.set_result(entry.job())
        except Exception as error:
            entry.future.set_exception(error)
        finally:
            self._is_running_urgent_job = False
