"""Argument parsing, timing and reporting that the benchmarks share."""

import argparse
import statistics
import time
from collections.abc import Callable

REPEAT_COUNT = 3
# A child's peak memory starts from its parent's, so a small intermediate process measures it, in bytes.
MEASURE_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"
)


def make_parser(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call of `function`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeat_count: int = REPEAT_COUNT) -> float:
    """Return the median time of `repeat_count` calls after a warm-up call, or of the warm-up if there are none."""
    times = [measure_seconds(function) for _ in range(1 + repeat_count)]
    return statistics.median(times[1:] or times)


def report_targets(is_met: bool) -> int:
    """Print whether the targets are met, and return the exit status."""
    print("targets met" if is_met else "target MISSED")
    return 0 if is_met else 1
