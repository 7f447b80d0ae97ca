"""Division of a scan into batches, and their execution in this thread, in a thread pool or on a cluster."""

from zsdugp.execution.executors import Executor, LocalExecutor
from zsdugp.execution.planning import get_max_thread_count

__all__ = ["Executor", "LocalExecutor", "get_max_thread_count"]
