"""Sequential or concurrent execution of several jobs. A failed job does not stop the others."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import zsdugp
from gadget.cli.console import prefix_warnings, print_error, print_warnings
from gadget.cli.jobs import Job, LoadedJob
from gadget.runtime import tune_process


def connect_cluster(scheduler: str | None, settings: zsdugp.Settings) -> AbstractContextManager[zsdugp.Cluster | None]:
    """Return a context that connects to the dask `scheduler` address for `settings.device`, or yields None."""
    if scheduler is None:
        return nullcontext()
    return zsdugp.Cluster(scheduler, settings.device)


class JobQueue:
    """Reads `jobs` sequentially. With the address of a dask `scheduler`, it reconstructs them concurrently."""

    def __init__(self, jobs: Sequence[Job], scheduler: str | None) -> None:
        self._scheduler, self._pending_jobs = scheduler, dict(enumerate(jobs))
        self._loaded_jobs: dict[int, LoadedJob] = {}
        self._failed_jobs: list[Job] = []

    def run_jobs(self) -> int:
        """Run all jobs, and return the number that failed."""
        with connect_cluster(self._scheduler, self._pending_jobs[0].settings) as cluster:
            map_jobs = map if cluster is None else cluster.map_in_threads
            list(map_jobs(partial(self._finish_job, cluster), self._load_jobs()))
        return len(self._failed_jobs)

    def _load_jobs(self) -> Iterator[int]:
        for index in list(self._pending_jobs):
            with self._report_failure(job := self._pending_jobs[index]):
                self._loaded_jobs[index] = job.load_inputs(partial(self._run_remaining_jobs, index))
            yield index

    def _finish_job(self, cluster: zsdugp.Cluster | None, index: int) -> None:
        if index in self._loaded_jobs:
            with self._report_failure(self._pending_jobs[index]):
                self._loaded_jobs.pop(index).write_outputs(cluster)  # frees the raw data before the next scan is read
        del self._pending_jobs[index]

    @contextmanager
    def _report_failure(self, job: Job) -> Iterator[None]:
        try:
            with prefix_warnings(f"{job.input_path}: "):
                yield
        except Exception as error:
            print_error(error, "" if str(job.input_path) in str(error) else f"{job.input_path}: ")
            self._failed_jobs.append(job)

    def _run_remaining_jobs(self, timed_out_index: int) -> None:
        """Run the other jobs in a new process, because the HDF5 library blocks this one."""
        if jobs := [job for index, job in self._pending_jobs.copy().items() if index != timed_out_index]:
            context = multiprocessing.get_context("spawn")
            process = context.Process(target=_run_in_new_process, args=(jobs, self._scheduler))
            process.start()
            process.join()


def _run_in_new_process(jobs: Sequence[Job], scheduler: str | None) -> None:
    tune_process()
    with print_warnings():
        JobQueue(jobs, scheduler).run_jobs()
