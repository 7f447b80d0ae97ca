"""CUDA streams, memory and mutual exclusion. On a CPU these functions have no effect."""

import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from functools import cache
from typing import TypeVar

import torch

from zsdugp.backend.graphs import release_graph

T = TypeVar("T")

# Between scans a process keeps at most this much of a GPU's memory cached. The rest is for other programs.
_MAX_IDLE_BYTES = 2**30
# Only one CUDA graph can be recorded at a time, and cuDNN's flags belong to the whole process.
_DEVICE_LOCK = threading.RLock()


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Lock a GPU for one scan, with deterministic kernels in full precision."""
    if device.type != "cuda":
        yield
        return
    with (
        _DEVICE_LOCK,
        torch.cuda.device(device),
        torch.cuda.stream(_get_streams(torch.cuda.current_device())[0]),
        use_reproducible_cudnn(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        try:
            yield
        finally:
            if torch.cuda.memory_reserved() > _MAX_IDLE_BYTES:
                release_memory(device)


@contextmanager
def use_reproducible_cudnn() -> Iterator[None]:
    """Make cuDNN deterministic and disable TF32, then restore the caller's settings.

    `cudnn.flags` reads `allow_tf32`, which raises once the caller has set `fp32_precision` (torch 2.9 and later).
    """
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:

        def override_attribute(owner: object, name: str, value: object, restored_value: object = None) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name) if restored_value is None else restored_value)
            setattr(owner, name, value)

        for name, value in {"enabled": True, "benchmark": False, "deterministic": True}.items():
            override_attribute(cudnn, name, value)
        if (convolution := getattr(cudnn, "conv", None)) is None:
            override_attribute(cudnn, "allow_tf32", False)
        else:
            # A getter returns the inherited value, and writing that back would end the inheritance ("none").
            is_inherited = cudnn.fp32_precision == torch.backends.fp32_precision  # type: ignore[attr-defined]
            override_attribute(cudnn, "fp32_precision", "ieee", "none" if is_inherited else None)
            if convolution.fp32_precision != "ieee":
                override_attribute(convolution, "fp32_precision", "ieee")
        yield


def prefetch_batches(items: Iterator[T], device: torch.device) -> Generator[T, None, None]:
    """On a GPU, produce each item in another thread and stream, while the caller processes the previous one.

    The caller must synchronise its work on an item before it requests the next.
    """
    if device.type != "cuda":
        yield from items
        return
    solve_stream, prefetch_stream = _get_streams(torch.cuda.current_device())

    def produce_item() -> T | None:
        with torch.cuda.stream(prefetch_stream), torch.no_grad():
            item = next(items, None)
            prefetch_stream.synchronize()
            return item

    item = next(items, None)
    with ThreadPoolExecutor(1) as thread:
        while item is not None:
            solve_stream.synchronize()  # the producer may hold tensors of this stream, from the first item
            future = thread.submit(copy_context().run, produce_item)  # the context routes warnings to the scan's client
            yield item
            item = future.result()


def release_memory(device: torch.device) -> None:
    """Free a GPU's cached memory."""
    with _DEVICE_LOCK, suppress(RuntimeError), torch.cuda.device(device):  # on a full GPU, CUDA may not have started
        release_graph(torch.device("cuda", torch.cuda.current_device()))
        torch.cuda.empty_cache()


def is_out_of_memory(error: RuntimeError) -> bool:
    """CUDA's libraries allocate outside torch, and each reports a failed allocation differently."""
    patterns = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "_INTERNAL_ERROR", "_NOT_INITIALIZED")
    return isinstance(error, torch.OutOfMemoryError) or any(pattern in str(error) for pattern in patterns)


@cache
def _get_streams(index: int) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """Graphs cannot be recorded on the default stream, and each new one would cache its own memory."""
    return torch.cuda.Stream(index), torch.cuda.Stream(index)
