"""Process-wide settings for the commands and the gadget. The Python API does not apply them."""

import gc
import os
import sys
import warnings
from pathlib import Path


def tune_process() -> None:
    """Configure warnings, garbage collection, paging and OpenMP. Call it before torch and ismrmrd are imported."""
    if not sys.warnoptions:
        _hide_deprecations()
    # Importing torch creates many long-lived objects, which the garbage collector would scan repeatedly.
    gc.set_threshold(100_000)
    # Without huge pages, a large slice spends a seventh of its time in page faults.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Torch's threads spin-wait for each other, by default for milliseconds. If another process occupies one of
    # their cores, every small step of a fit waits that long.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def _hide_deprecations() -> None:
    """Restore Python's default. A filter is insufficient: importing ismrmrd overrides the filters, and then warns."""
    show_warning = warnings.showwarning
    warnings.showwarning = lambda message, category, *location: (
        None if issubclass(category, DeprecationWarning) else show_warning(message, category, *location)
    )
