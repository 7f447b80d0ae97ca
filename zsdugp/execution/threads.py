"""Concurrent solves on a CPU, one on each core. The steps of one solve are too small to parallelise well."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import torch

from zsdugp.backend.context import SolveContext
from zsdugp.backend.relay import ContextRelay

T = TypeVar("T")

# The threads contend for the interpreter lock, and each holds the memory of a solve.
_MAX_THREAD_COUNT = 4
# A thread that sets its own torch thread count also sets the default of all threads that have not yet used torch.
_DEFAULT_COUNT_LOCK = threading.Lock()


def get_thread_count(device: torch.device) -> int:
    """Return the most solves that this process can run at once on `device`."""
    if device.type != "cpu" or not torch.backends.openmp.is_available():  # only OpenMP has a per-thread count
        return 1
    with _DEFAULT_COUNT_LOCK:
        return min(torch.get_num_threads(), _MAX_THREAD_COUNT)


class SingleCoreThreadPool:
    """For one call of `run_jobs`. The jobs use `job_context`, which relays to the caller's `context`."""

    def __init__(self, thread_count: int, context: SolveContext) -> None:
        self._thread_count, self._caller_lock = thread_count, threading.Lock()
        self._relay = ContextRelay(context, self._wait_for_caller)
        self.job_context = self._relay.job_context

    def run_jobs(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Return the result of each job. An error in one, or in the caller's context, cancels the others."""
        threads = ThreadPoolExecutor(self._thread_count)
        try:
            self._start_threads(threads)
            futures = [threads.submit(copy_context().run, torch.no_grad()(job)) for job in jobs]
            self._relay.wait_for_jobs(futures, self._caller_lock)
            return [future.result() for future in futures]
        finally:
            self.job_context.cancellation.set()
            threads.shutdown(cancel_futures=True)

    def _wait_for_caller(self) -> None:
        """Pause while the caller's context runs, since a preview that it makes needs the cores."""
        with self._caller_lock:
            pass

    def _start_threads(self, threads: ThreadPoolExecutor) -> None:
        barrier = threading.Barrier(self._thread_count)

        def limit_to_one_core(_: int) -> None:
            torch.get_num_threads()  # the first call adopts the default, and would undo a count set before it
            torch.set_num_threads(1)
            barrier.wait()

        with _DEFAULT_COUNT_LOCK:
            default_count = torch.get_num_threads()
            try:
                list(threads.map(limit_to_one_core, range(self._thread_count)))
            finally:
                barrier.abort()
                torch.set_num_threads(default_count)
