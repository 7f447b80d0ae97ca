"""Every method and feature through Python, the command line, the gadget and the server, on small and large scans.

    python benchmarks/interfaces.py [methods] [features] [slices]

Each figure is the seconds of one run. Python and the server are warm; the other two start a process.
The part `slices` takes 40 minutes on two cores, and 15 GB.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from common import make_parser, measure_seconds
from hosts import Workload, start_server
from speed import Scan, measure_bart_seconds

from gadget.sources.simulated import (
    simulate_qalas_acquisitions,
    simulate_qalas_header,
)
from zsdugp.config.methods import METHODS
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.qalas import simulate_qalas_plane

EXTREME_SCANS = (Scan((64, 64), 1, 1), Scan((64, 64), 64, 3), Scan((512, 512), 1, 1), Scan((512, 512), 64, 3))
# `paper` gets one step, since its time is otherwise that of its training.
SHORT_PAPER = {"paper_rounds": 1, "paper_steps": 1}


def make_qalas_workload(shape: tuple[int, int], coil_count: int) -> Workload:
    plane, patterns = simulate_qalas_plane(shape, coil_count), [Pattern(3, 5 / 8, side) for side in ("early", "late")]
    masks = np.array([patterns[index % 2].embedded_lines(shape[0]) for index in range(5)])
    readouts = simulate_qalas_acquisitions(plane.kspace.swapaxes(1, 2)[masks], masks[:, None], plane.noise)
    kspace = (plane.kspace * masks[:, None, :, None])[:, :, None]
    return Workload(kspace, plane.noise, simulate_qalas_header((1, *shape), 1), readouts)


def print_row(workload: Workload, port: int, name: str, slice_count: int = 1, **settings: object) -> None:
    """Print the seconds of `workload` through each interface, divided by `slice_count`."""
    interfaces = workload.run_python, workload.run_command, workload.run_gadget, partial(workload.run_server, port)
    times = [measure_seconds(partial(interface, **settings)) / slice_count for interface in interfaces]
    print(f"  {name:28}", *(f"{value:8.3f}" for value in times), flush=True)


def measure_methods(port: int) -> None:
    for scan in EXTREME_SCANS:
        workload = Workload.from_scan(scan)
        workload.run_python(method="sense")
        with tempfile.TemporaryDirectory() as directory:
            seconds = measure_bart_seconds(workload.kspace[0, 0, :, 0], Path(directory), repeat_count=0)
        print(f"{scan}: BART {seconds:.2f}")
        for method in METHODS:
            print_row(workload, port, method, method=method, **(SHORT_PAPER if method == "paper" else {}))


def measure_features(port: int) -> None:
    for shape in ((64, 64), (192, 192)):
        print(f"{shape[1]}x{shape[0]}, 8 coils, 3x, 5/8")
        workload, qalas = Workload.from_scan(Scan(shape, 8, 3)), make_qalas_workload(shape, 8)
        print_row(workload, port, "balanced")
        print_row(workload, port, "fast", preset="fast")
        print_row(workload, port, "matrix 512x512", matrix="512x512")
        print_row(qalas, port, "five contrasts", qalas="off")
        print_row(qalas, port, "five contrasts and maps", qalas="published")


def measure_slices(port: int) -> None:
    print("seconds per slice, with the preset fast")
    for scan in EXTREME_SCANS:
        for count in (1, 60):
            workload = Workload.from_scan(replace(scan, slice_count=count))
            name = f"{count} x {scan.shape[1]}x{scan.shape[0]}, {scan.coil_count} coils"
            print_row(workload, port, name, count, preset="fast")


def main() -> None:
    parts = {"methods": measure_methods, "features": measure_features, "slices": measure_slices}
    parser = make_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    part_names = parser.parse_args().parts
    print(f"{'':30}", *(f"{name:>8}" for name in ("Python", "command", "gadget", "server")))
    with start_server("cpu") as (port, _):
        Workload.from_scan(EXTREME_SCANS[0]).run_python()
        for name in part_names:
            parts[name](port)


if __name__ == "__main__":
    main()
