"""Where tasks run: the `Executor` protocol, and its implementation for this process."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.result import Result
from zsdugp.execution.planning import Task
from zsdugp.execution.threads import SingleCoreThreadPool, get_thread_count
from zsdugp.networks.prior import Prior

BatchSolver = Callable[[KSpace, Settings, Prior | None, torch.device, SolveContext], Result[Tensor]]


@runtime_checkable
class Executor(Protocol):
    device: torch.device  # of the workers; it sets the size of a batch
    local_device: torch.device  # for light work that stays in this process
    worker_count: int  # the most tasks that run at once
    is_remote: bool

    def map(self, function: BatchSolver, tasks: Sequence[Task], context: SolveContext) -> list[Result[Tensor]]:
        """Return the result of `function` for each task, in order."""


class LocalExecutor:
    """Runs tasks one after another, or on a CPU in a pool of single-core threads if they allow it."""

    is_remote = False

    def __init__(self, device: torch.device) -> None:
        self.device = self.local_device = device
        self.worker_count = get_thread_count(device)

    def map(self, function: BatchSolver, tasks: Sequence[Task], context: SolveContext) -> list[Result[Tensor]]:
        thread_count = min(self.worker_count, len(tasks), *(task.max_thread_count for task in tasks))
        if thread_count > 1:
            pool = SingleCoreThreadPool(thread_count, context)
            run_task = partial(self._run_task, function, TaskContexts(tasks, pool.job_context, thread_count))
            return pool.run_jobs([partial(run_task, index, task) for index, task in enumerate(tasks)])
        contexts, results = TaskContexts(tasks, context, 1), []
        for index, task in enumerate(tasks):
            arguments = task.settings, task.prior, self.local_device, contexts.start_task(index)
            results.append(function(task.load_kspace(), *arguments))
            self.local_device = torch.device(results[-1].device)  # a GPU that ran out of memory is not tried again
        return results

    def _run_task(self, function: BatchSolver, contexts: "TaskContexts", index: int, task: Task) -> Result[Tensor]:
        return function(task.load_kspace(), task.settings, task.prior, self.local_device, contexts.start_task(index))


class TaskContexts:
    """Divides the progress and the time of `context` among tasks, of which `worker_count` run at once."""

    def __init__(self, tasks: Sequence[Task], context: SolveContext, worker_count: int) -> None:
        self._sizes, self._worker_count = [len(task.indices) for task in tasks], worker_count
        self._contexts = context.split_concurrent(self._sizes)

    def start_task(self, index: int) -> SolveContext:
        """Return the context of a task, with its fraction of the time that remains now."""
        fraction = self._worker_count * self._sizes[index] / sum(self._sizes[index:])
        return self._contexts[index].with_time_fraction(min(1, fraction))
