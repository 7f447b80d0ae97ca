"""Time and memory of `zsdugp recon` and of the Python call, compared with the paper's schedule and BART, in one run.

    python benchmarks/speed.py [--all]

The targets are set on the first scan. The Python call is at least twice as fast as BART, and eight times for each
of 16 slices or with the preset `fast`, which has a lower error than BART at its best weight. The whole process stays
under 1 GB. The exit status is 1 if one is missed. --all adds small and large scans.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peers
import torch
from common import MEASURE_MEMORY, REPEAT_COUNT, make_parser, measure_median_seconds, measure_seconds, report_targets
from features import ifft

import zsdugp
from gadget.sinks.hdf5 import write_scan
from gadget.sources.simulated import simulate_acquisitions, simulate_header
from zsdugp.backend.context import SolveContext
from zsdugp.evaluation import metrics
from zsdugp.methods.paper import train_decoder
from zsdugp.networks.adam import Adam
from zsdugp.networks.decoder import Decoder
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import SimulatedScan, simulate_scan

MIN_SPEED_UP, MIN_FAST_SPEED_UP, STACK_SLICE_COUNT = 2, 8, 16
MAX_BYTES = 1e9


@dataclass(frozen=True)
class Scan:
    shape: tuple[int, int]  # (y, x)
    coil_count: int
    acceleration: int
    slice_count: int = 1

    def __str__(self) -> str:
        line_count, sample_count = self.shape
        return f"{self.slice_count} x {sample_count}x{line_count}, {self.coil_count} coils, {self.acceleration}x, 5/8"


TARGET_SCAN = Scan((224, 320), 12, 4)
OTHER_SCANS = (Scan((64, 64), 4, 2), Scan((192, 192), 8, 3, 12), Scan((512, 512), 32, 4))


def estimate_paper_seconds(shape: tuple[int, int]) -> float:
    """Extrapolate the time of the published 15,000 steps for one slice of `shape` from a few float32 steps."""
    decoder = Decoder((1, 1, 1, *shape), torch.Generator().manual_seed(0), torch.device("cpu"))
    optimiser, image, settings = Adam(decoder.weights), torch.rand(1, 1, 1, *shape), zsdugp.Settings()
    step = measure_median_seconds(lambda: train_decoder(decoder, optimiser, image, 1, SolveContext()))
    return step * settings.paper_rounds * settings.paper_steps


def measure_bart_seconds(kspace: np.ndarray, directory: Path, repeat_count: int = REPEAT_COUNT) -> float:
    """Time `ecalib` and 100 iterations of wavelet `pics` on `kspace` (coil, y, x), compressed to `max_coils`."""
    coil_count, line_count, sample_count = kspace.shape
    (directory / "kspace.hdr").write_text(f"# Dimensions\n{sample_count} {line_count} 1 {coil_count}\n")
    kspace.tofile(directory / "kspace.cfl")

    max_coils = zsdugp.Settings().max_coils
    data = "kspace" if coil_count <= max_coils else "compressed"
    commands = [f"cc -S -p{max_coils} kspace compressed"] if coil_count > max_coils else []
    commands += [f"ecalib -m1 {data} maps", f"pics -S -i100 -l1 -r0.003 {data} maps image"]

    def run_commands() -> None:
        for command in commands:
            subprocess.run(["bart", *command.split()], cwd=directory, check=True, capture_output=True)

    return measure_median_seconds(run_commands, repeat_count)


def run_two_instances(command: list[str], directory: Path) -> None:
    """Run two instances of `command` concurrently, to measure it under CPU contention."""
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda name: subprocess.check_output([*command, "-o", name], cwd=directory), ("a.h5", "b.h5")))


def compute_errors(kspace: np.ndarray, simulated: SimulatedScan) -> tuple[float, float]:
    """Return the NRMSE of the preset `fast` and of BART's best wavelet weight, for `kspace` (1, coil, y, x)."""
    truth, maps = np.linalg.norm(ifft(simulated.clean_kspace), axis=0), peers.run_bart("ecalib -m1", kspace)
    result = zsdugp.reconstruct(kspace[:, :, None], noise=simulated.noise, settings=zsdugp.Settings(preset="fast"))
    images = [result.image[0], *(peers.run_pics(kspace, maps, f"W:3:0:{weight}") for weight in (0.001, 0.003, 0.01))]
    first, *rest = (metrics.compute_metrics(image[0], truth).magnitude_nrmse for image in images)
    return first, min(rest)


def measure_scan(scan: Scan, directory: Path) -> bool:
    """Print the measurements of `scan`, and return whether they meet the targets."""
    pattern, simulated = Pattern(scan.acceleration, 5 / 8), simulate_scan(scan.shape, scan.coil_count, seed=7)
    slices = np.stack([simulated.kspace] * scan.slice_count)
    acquisitions = simulate_acquisitions(slices, simulated.noise, pattern)
    write_scan(directory / "scan.h5", simulate_header(scan.shape, pattern), acquisitions)
    kspace = (slices * pattern.embedded_lines(scan.shape[0])[:, None])[:, None, :, None]

    def measure_python_seconds(**values: str) -> float:
        settings = zsdugp.Settings(**values, device="cpu")
        return measure_median_seconds(lambda: zsdugp.reconstruct(kspace, noise=simulated.noise, settings=settings))

    command = [sys.executable, "-c", MEASURE_MEMORY, "zsdugp", "recon", "scan.h5"]
    command += ["-o", "out.h5", "--device", "cpu", "-q"]
    peaks: list[int] = []
    process_s = measure_median_seconds(lambda: peaks.append(int(subprocess.check_output(command, cwd=directory))))
    contended_s = measure_median_seconds(lambda: run_two_instances(command, directory))
    paper = estimate_paper_seconds(scan.shape) * scan.slice_count
    times = {
        "zsdugp recon, whole process": process_s,
        "two concurrent processes": contended_s,
        "zsdugp.reconstruct": measure_python_seconds(),
        "zsdugp.reconstruct, fast": measure_python_seconds(preset="fast"),
        "zsdugp.reconstruct, best": measure_python_seconds(preset="best"),
        "zsdugp.reconstruct, adaptive": measure_python_seconds(method="adaptive"),
    }
    if scan == TARGET_SCAN:
        stack = np.concatenate([kspace] * STACK_SLICE_COUNT)
        seconds = measure_seconds(lambda: zsdugp.reconstruct(stack, noise=simulated.noise, device="cpu"))
        times["zsdugp.reconstruct, each of 16"] = seconds / STACK_SLICE_COUNT
    has_bart = shutil.which("bart") is not None
    bart = measure_bart_seconds(kspace[0, 0, :, 0], directory) * scan.slice_count if has_bart else float("nan")
    print(f"{scan}: the paper's steps {paper:.0f} s, BART {bart:.2f} s, zsdugp recon's peak {max(peaks) / 1e9:.2f} GB")
    for name, seconds in times.items():
        print(f"  {name:30} {seconds:6.2f} s {paper / seconds:7.0f} x the paper's speed {bart / seconds:6.2f} x BART's")
    is_met = max(peaks) < MAX_BYTES
    if scan == TARGET_SCAN and has_bart:
        fast_nrmse, bart_nrmse = compute_errors(kspace[0, :, :, 0], simulated)
        print(f"  NRMSE: fast {fast_nrmse:.4f}, BART at its best weight {bart_nrmse:.4f}")
        is_met &= fast_nrmse < bart_nrmse and bart / times["zsdugp.reconstruct"] >= MIN_SPEED_UP
        slowest_s = max(times["zsdugp.reconstruct, fast"], times["zsdugp.reconstruct, each of 16"])
        is_met &= bart / slowest_s >= MIN_FAST_SPEED_UP
    return is_met


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--all", action="store_true")
    scans = (TARGET_SCAN, *OTHER_SCANS) if parser.parse_args().all else (TARGET_SCAN,)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads on {os.cpu_count()} cores")
    results = []
    for scan in scans:
        with tempfile.TemporaryDirectory() as directory:
            results.append(measure_scan(scan, Path(directory)))
    return report_targets(results[0])


if __name__ == "__main__":
    sys.exit(main())
