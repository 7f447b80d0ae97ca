"""Loops whose steps differ only in their values. A GPU captures one step as a CUDA graph, and replays it.

The kernels here are so small that launching them from Python takes longer than running them.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext

_CAPTURE_LOCK = threading.Lock()
# The latest graph of each device. It keeps its memory pool alive, which spares the next graph from allocating one.
_latest_graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}


def run_graphed_loop(step: Callable[..., None], schedules: Sequence[Tensor], context: SolveContext) -> None:
    """Call `step` with the first row of every schedule (step, ...), then with the second, and so on.

    `step` changes tensors in place, keeps no new one, and neither reads from the device nor copies to it.
    """
    device = schedules[0].device
    for index in context.iterate_steps(len(schedules[0])):
        rows = [schedule[index] for schedule in schedules]
        # The first step also creates the FFT plans and the constants, which a capture does not allow.
        if index == 0 or device.type != "cuda":
            step(*rows)
            continue
        if index == 1:
            arguments = [torch.empty_like(row) for row in rows]
            with _CAPTURE_LOCK:
                graph = _capture_graph(step, arguments, device)
        for argument, row in zip(arguments, rows, strict=True):
            argument.copy_(row)
        graph.replay()


def prevent_capture(device: torch.device) -> AbstractContextManager[object]:
    """Return the lock for CUDA library calls on `device`, which would invalidate another thread's capture."""
    return _CAPTURE_LOCK if device.type == "cuda" else nullcontext()


def release_graph(device: torch.device) -> None:
    """Drop the latest graph of `device`, so that its memory pool can be freed."""
    _latest_graphs.pop(device, None)


def _capture_graph(step: Callable[..., None], arguments: list[Tensor], device: torch.device) -> torch.cuda.CUDAGraph:
    # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache every time.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(
        _latest_graphs[device].pool() if device in _latest_graphs else None, capture_error_mode="thread_local"
    )
    try:
        step(*arguments)
    except BaseException:
        with suppress(RuntimeError, UserWarning):  # the first error is the cause
            graph.capture_end()
        raise
    graph.capture_end()
    _latest_graphs[device] = graph
    return graph
