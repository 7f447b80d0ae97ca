"""Return of freed heap memory to the operating system."""

import ctypes
import sys
from time import monotonic

# The released pages fault again at their next use, so a shorter interval costs time. Empirical.
_TRIM_INTERVAL_S = 2
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None  # glibc only


class HeapTrimmer:
    """Aligned tensors fragment glibc's heap, which would otherwise keep several megabytes for each solved plane."""

    def __init__(self) -> None:
        self._last_time = monotonic()

    def trim_if_due(self) -> None:
        """Release the free pages of all heaps, unless that was done recently."""
        if _malloc_trim is not None and monotonic() > self._last_time + _TRIM_INTERVAL_S:
            self._last_time = monotonic()
            _malloc_trim(0)
