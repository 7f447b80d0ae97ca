"""A timeout for HDF5 reads. Some corrupt files put the library into an infinite loop that no signal interrupts."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Both CPU time and wall time must exceed the timeout, so that neither a slow disk nor other threads trigger it.
_BASE_TIMEOUT_S = 5
_TIMEOUT_S_PER_BYTE = 1e-7


@contextmanager
def exit_on_read_timeout(path: Path, on_timeout: Callable[[], None] | None = None) -> Iterator[None]:
    """If the block exceeds a timeout that grows with the size of `path`, call `on_timeout` and exit.

    The exit does not unwind the stack, so create no temporary file before the block.
    """
    byte_count = path.stat().st_size if os.access(path, os.R_OK) else 0
    timeout_s = _BASE_TIMEOUT_S + _TIMEOUT_S_PER_BYTE * byte_count
    cpu_start, wall_start = time.process_time(), time.monotonic()
    finished = threading.Event()

    def poll_timeout() -> None:
        while not finished.wait(0.5):
            if min(time.process_time() - cpu_start, time.monotonic() - wall_start) > timeout_s:
                message = f"reading {path} timed out after {timeout_s:.0f} s, so the file is damaged; copy it again"
                print(f"error: {message}", file=sys.stderr)
                if on_timeout is not None:
                    on_timeout()
                os._exit(1)

    threading.Thread(target=poll_timeout, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
