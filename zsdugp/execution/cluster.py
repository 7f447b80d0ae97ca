"""Slices and planes on the workers of a dask cluster. Only samples and settings are sent, never a file or a header."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from typing import Any, TypeVar

import torch
from torch import Tensor

import zsdugp
from zsdugp.backend.context import SolveContext
from zsdugp.backend.device import CPU, select_device
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.result import Result
from zsdugp.errors import ClusterError, SettingsError
from zsdugp.execution.executors import BatchSolver, TaskContexts
from zsdugp.execution.planning import Task
from zsdugp.networks.prior import Prior

ItemT = TypeVar("ItemT")
OutputT = TypeVar("OutputT")

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S, _WORKER_TIMEOUT_S, _POLL_INTERVAL_S = 10, 60, 0.5
# With a second task in transit to each worker, none waits for the network.
_TASKS_PER_THREAD = 2


class Cluster:
    """A connection to a dask scheduler, such as `127.0.0.1:8786`. Close it, or use it in a `with` block.

    Dask runs whatever its peers send, so connect only to a cluster that you trust.

    Args:
        address: HOST:PORT of the scheduler.
        device: of the workers, as the setting `device` names it.

    Raises:
        ClusterError: the scheduler or its workers are missing, or have another release of zsdugp.
    """

    is_remote, local_device = True, CPU

    def __init__(self, address: str, device: str = "auto") -> None:
        try:
            import distributed
        except ImportError:
            raise ClusterError('a cluster needs dask; in the zsdugp directory, run pip install ".[cluster]"') from None
        if not address.strip():  # dask would start a cluster of its own
            raise SettingsError("the scheduler's address is empty; give it as HOST:PORT")
        # In a thread, since dask waits for ever on a port that speaks something else, such as its own dashboard's.
        connecting: Future[Any] = Future()

        def connect() -> None:
            try:
                connecting.set_result(distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False))
            except Exception as error:
                connecting.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        try:
            self._client, self._is_closed = connecting.result(2 * _CONNECT_TIMEOUT_S), False
        except Exception:
            raise ClusterError(
                f"no dask scheduler answers at {address}; start one, and give its own HOST:PORT, not its dashboard's"
            ) from None
        try:
            self._check_scheduler()
            self.device = self._find_worker_device(device)
        except BaseException:
            self.close()
            raise
        self.worker_count = max(1, sum(self._client.nthreads().values()))
        self._idle_threads = threading.Semaphore(_TASKS_PER_THREAD * self.worker_count)

    def close(self) -> None:
        """Disconnect from the scheduler."""
        self._is_closed = True
        self._client.close()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def map(self, function: BatchSolver, tasks: Sequence[Task], context: SolveContext) -> list[Result[Tensor]]:
        contexts = TaskContexts(tasks, context, self.worker_count)

        def run_task(index: int) -> Result[Tensor]:
            return self._run_remotely(function, tasks[index], contexts.start_task(index))

        return self.map_in_threads(run_task, range(len(tasks)))

    def map_in_threads(self, function: Callable[[ItemT], OutputT], items: Iterable[ItemT]) -> list[OutputT]:
        """Call `function` concurrently in this process. With no idle thread it uses the caller's, so calls can nest."""
        futures: list[Future[OutputT]] = []
        threads = ThreadPoolExecutor(_TASKS_PER_THREAD * self.worker_count)
        try:
            for item in items:
                for future in futures:
                    if future.done():
                        future.result()  # an error ends the rest early
                if self._idle_threads.acquire(blocking=False):
                    futures.append(threads.submit(copy_context().run, torch.no_grad()(function), item))
                    futures[-1].add_done_callback(lambda _: self._idle_threads.release())
                else:
                    futures.append(Future())
                    futures[-1].set_result(function(item))
            return [future.result() for future in futures]
        except (KeyboardInterrupt, SystemExit):
            self.close()  # which ends the waits of the threads
            raise
        finally:
            threads.shutdown()

    def _run_remotely(self, function: BatchSolver, task: Task, context: SolveContext) -> Result[Tensor]:
        from distributed import KilledWorker, TimeoutError

        # The scheduler keeps the samples with the task, so it can give both to another worker.
        settings = task.settings.replace(time_budget=context.deadline.get_timeout(1))
        job = _RemoteJob(function, _pack_kspace(task.load_kspace()), settings, task.prior)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                future = self._client.submit(_run_job, job, pure=False)
            while not future.done():
                context.end_step(0)
                try:
                    future.result(_POLL_INTERVAL_S)
                except TimeoutError:
                    self._wait_for_worker()
            result, messages = future.result()
        except KilledWorker:
            raise ClusterError(
                f"dask workers died repeatedly on task {future.key}; increase their --memory-limit"
            ) from None
        except (CancelledError, OSError, RuntimeError) as error:
            if isinstance(error, zsdugp.ZsdugpError) or self._client.status == "running":
                raise
            if self._is_closed:
                raise CancelledError from None
            raise ClusterError("the connection to the scheduler was lost; start it again, and rerun") from None
        for message in messages:
            logger.warning("%s", message)
        context.end_step(1)
        return result

    def _wait_for_worker(self) -> None:
        from distributed import TimeoutError

        if not self._client.nthreads():
            logger.warning("the scheduler has no worker; waiting up to %d s for one", _WORKER_TIMEOUT_S)
            try:
                self._client.wait_for_workers(1, _WORKER_TIMEOUT_S)
            except TimeoutError:
                raise ClusterError("the scheduler has no worker; start one with `dask worker`") from None

    def _check_scheduler(self) -> None:
        """The scheduler unpickles every task, so it imports this package too."""
        try:
            version = self._client.run_on_scheduler(_get_version)
        except Exception:
            version = None
        if version != zsdugp.__version__:
            raise ClusterError(
                f"the scheduler lacks zsdugp {zsdugp.__version__}, which it needs to read tasks; "
                "install that release there, as on the workers"
            )

    def _find_worker_device(self, name: str) -> torch.device:
        """Return cuda if all workers resolve `name` to it, else cpu. Every worker must have this release."""
        self._wait_for_worker()
        replies = self._client.run(_describe_worker, name, on_error="return")
        replies = {worker: reply for worker, reply in replies.items() if not isinstance(reply, OSError)}  # killed
        for worker, reply in replies.items():
            if isinstance(reply, zsdugp.ZsdugpError):
                raise ClusterError(f"worker {worker}: {reply}")
            if isinstance(reply, Exception) or reply[0] != zsdugp.__version__:
                raise ClusterError(f"worker {worker} lacks zsdugp {zsdugp.__version__}; install that release there")
        return torch.device("cuda" if {kind for _, kind in replies.values()} == {"cuda"} else "cpu")


@dataclass(frozen=True)
class _RemoteJob:
    function: BatchSolver
    kspace: KSpace  # as `_pack_kspace` returns it
    settings: Settings
    prior: Prior | None


def _pack_kspace(kspace: KSpace) -> KSpace:
    """Return `kspace` with only its acquired samples (sample, coil). The rest is copied, as a view pickles its base."""
    arrays: dict[str, Any] = {name: array.clone() for name, array in kspace.get_tensors().items() if name != "samples"}
    return replace(kspace, samples=kspace.samples.movedim(2, -1)[kspace.mask], **arrays)


def _unpack_kspace(packed: KSpace) -> KSpace:
    samples = packed.samples.new_zeros(*packed.mask.shape[:2], packed.samples.shape[1], *packed.mask.shape[2:])
    samples.movedim(2, -1)[packed.mask] = packed.samples
    return replace(packed, samples=samples)


def _get_version() -> str:
    return zsdugp.__version__


def _describe_worker(device: str) -> tuple[str, str]:
    return zsdugp.__version__, select_device(device).type


@torch.no_grad()
def _run_job(job: _RemoteJob) -> tuple[Result[Tensor], list[str]]:
    """Return the result and the logged warnings, which belong in the client's log."""
    handler, thread = BufferingHandler(1000), threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread and record.levelno >= logging.WARNING)
    logging.getLogger("zsdugp").addHandler(handler)
    try:
        device, context = select_device(job.settings.device), SolveContext().with_timeout(job.settings.time_budget)
        result = job.function(_unpack_kspace(job.kspace), job.settings, job.prior, device, context)
    finally:
        logging.getLogger("zsdugp").removeHandler(handler)
    return result, [record.getMessage() for record in handler.buffer]
