"""All GPU checks in one run: the tests, the error compared with the CPU's, speed and a kernel profile.

    python benchmarks/gpu.py DIRECTORY [--scoreboard SCRIPT]

Each part's report is written to DIRECTORY. The exit status is 1 if a test fails or a target is missed.
The tests cover every method, host and kind of sequence. The speed targets are set for an H100.
SCRIPT is the scoreboard's score.py.
"""

import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import make_parser, measure_median_seconds, measure_seconds
from hosts import Workload, start_server
from qalas import write_volume
from speed import TARGET_SCAN
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import gadget
import zsdugp
from gadget.pipeline.scan import reconstruct_magnitudes
from gadget.sinks.hdf5 import write_scan
from gadget.sources.simulated import simulate_acquisitions, simulate_header
from gadget.sources.simulated_epi import EpiProtocol
from gadget.sources.simulated_series import simulate_series_scan
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_scan
from zsdugp.simulation.series import make_diffusion_table, simulate_diffusion

MISSED = "MISSED"
PEAK_FLOPS, PEAK_BYTES_PER_S = 67e12, 3.35e12  # of an H100 SXM, in float32 without tensor cores
GROUPS = ("parallel", "noisy-parallel", "low-field", "low-snr", "multi-contrast")
SCAN = simulate_scan(TARGET_SCAN.shape, TARGET_SCAN.coil_count, seed=7)
PATTERN = Pattern(TARGET_SCAN.acceleration, 5 / 8)


def format_check(name: str, value: float, bound: float, unit: str) -> str:
    return f"{name:58} {value:7.3f} {unit} (at most {bound:g}) {'' if value <= bound else MISSED}"


def make_job(slice_count: int, **settings: object) -> Callable[[], object]:
    kspace = SCAN.kspace * PATTERN.embedded_lines(TARGET_SCAN.shape[0])[:, None]
    slices = np.stack([kspace[None, :, None]] * slice_count)
    job_settings = zsdugp.Settings(**({"device": "cuda"} | settings))
    return lambda: zsdugp.reconstruct(slices, noise=SCAN.noise, settings=job_settings)


def make_single_coil_job(shape: tuple[int, int], slice_count: int = 1, contrast_count: int = 1) -> Callable[[], object]:
    scan = simulate_scan(shape, 1, seed=7)
    kspace = scan.kspace * Pattern(1, 5 / 8).embedded_lines(shape[0])[:, None]
    slices = np.tile(kspace[:, None], (slice_count, contrast_count, 1, 1, 1, 1))
    return lambda: zsdugp.reconstruct(slices, noise=scan.noise, settings=zsdugp.Settings(device="cuda"))


def run_tests() -> Iterator[str]:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--tb=short"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    yield result.stdout + (MISSED if result.returncode else "")


def compare_devices(script: Path) -> Iterator[str]:
    def run_scoreboard(device: str, group: str) -> dict[str, float]:
        command = [sys.executable, str(script), "--group", group, "--", "--device", device]
        report = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
        return {name: float(ratio) for name, ratio in re.findall(r"^(\S+) +error .* ratio (\S+)", report, re.MULTILINE)}

    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as threads:
        runs = [[threads.submit(run_scoreboard, device, group) for device in ("cuda", "cpu")] for group in GROUPS]
        for gpu, cpu in ((gpu.result(), cpu.result()) for gpu, cpu in runs):
            for name in cpu:
                label = f"{name}: GPU {gpu[name]:.3f}, CPU {cpu[name]:.3f}, difference"
                yield format_check(label, 100 * abs(gpu[name] / cpu[name] - 1), 2, "%")


def count_work(job: Callable[[], object]) -> tuple[int, int, int]:
    """Return the operation count, the floating-point operations, and the bytes that unfused kernels move, of `job`."""
    totals = Counter[str]()

    class WorkCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            if not operation.is_view:
                arrays = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
                totals.update(operations=1, bytes=sum(array.nbytes for array in arrays))
            if operation.overloadpacket is torch.ops.aten._fft_c2c:
                totals.update(flops=round(5 * result.numel() * sum(math.log2(result.shape[axis]) for axis in args[1])))
            return result

    with FlopCounterMode(display=False) as products, WorkCounter():
        job()
    return totals["operations"], totals["flops"] + products.get_total_flops(), totals["bytes"]


def format_floor(job: Callable[[], object], seconds: float) -> str:
    operation_count, flop_count, byte_count = count_work(job)
    floor_s = max(flop_count / PEAK_FLOPS, byte_count / PEAK_BYTES_PER_S)
    work = f"{operation_count} operations, {flop_count / 1e9:.0f} GFLOP, {byte_count / 1e9:.1f} GB"
    return f"  {work}: {seconds / floor_s:.1f} times the floor of {floor_s:.4f} s"


def measure_speed() -> Iterator[str]:
    yield f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} cores; {TARGET_SCAN}"
    yield f"first call, with CUDA initialisation: {measure_seconds(make_job(1)):.2f} s"
    for slice_count, max_seconds in ((1, 0.06), (200, 1)):
        seconds = measure_median_seconds(job := make_job(slice_count))
        yield format_check(f"{slice_count} x the slice", seconds, max_seconds, "s")
        yield format_floor(job, seconds)
    yield f"peak memory in torch: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB"
    for name, settings in {"fast": {"preset": "fast"}, "adaptive": {"method": "adaptive"}}.items():
        yield f"one slice, {name}: {measure_median_seconds(make_job(1, **settings)):.3f} s"
    for name, job in {
        "256x101": make_single_coil_job((101, 256)),
        "20 slices of 256x101": make_single_coil_job((101, 256), slice_count=20),
        "three contrasts of 256x101": make_single_coil_job((101, 256), contrast_count=3),
    }.items():
        yield f"one coil, {name}: {measure_median_seconds(job):.3f} s"
    yield format_check("each further diffusion volume, 60 x 128x128, 32 coils", measure_diffusion_seconds(), 1, "s")
    yield format_check("the QALAS volume from its raw file, with maps", measure_volume_seconds(), 10, "s")
    yield format_check("a server's time for 20 slices, over the Python call's", measure_server_ratio(), 1.2, "x")
    yield f"zsdugp recon of one slice, the whole process: {measure_process_seconds(1):.1f} s"


def measure_diffusion_seconds(slice_count: int = 60, device: str = "cuda") -> float:
    """Return the added time of each weighted volume of raw EPI, from a shorter and a longer scan."""
    times, direction_counts = [], (1, 3)
    for direction_count in direction_counts:
        table = make_diffusion_table(direction_count)
        series = simulate_diffusion((128, 128), 32, *table)
        kspace = np.broadcast_to(series.kspace[:, None], (len(series.kspace), slice_count, *series.kspace.shape[1:]))
        header_xml, acquisitions = simulate_series_scan(
            kspace, EpiProtocol(2, noise_std=series.get_noise_std(15)), table
        )
        times.append(measure_seconds(partial(reconstruct_magnitudes, header_xml, list(acquisitions), device=device)))
    return float(np.diff(times)[0] / np.diff(direction_counts)[0])


def measure_volume_seconds() -> float:
    with tempfile.TemporaryDirectory() as directory:
        write_volume(path := Path(directory, "scan.bin"))
        return measure_seconds(lambda: gadget.reconstruct_file(path, device="cuda"))


def measure_server_ratio() -> float:
    workload = Workload.from_scan(replace(TARGET_SCAN, slice_count=20))
    python_s = measure_median_seconds(partial(workload.run_python, device="cuda"))
    with start_server("cuda") as (port, _):
        return measure_median_seconds(partial(workload.run_server, port)) / python_s


def measure_process_seconds(slice_count: int) -> float:
    acquisitions = simulate_acquisitions(np.stack([SCAN.kspace] * slice_count), SCAN.noise, PATTERN)
    with tempfile.TemporaryDirectory() as directory:
        write_scan(Path(directory, "scan.h5"), simulate_header(TARGET_SCAN.shape, PATTERN), acquisitions)
        command = ["zsdugp", "recon", "scan.h5", "-o", "out.h5", "--device", "cuda", "-q"]
        return min(measure_seconds(lambda: subprocess.run(command, cwd=directory, check=True)) for _ in range(2))


def profile_kernels() -> Iterator[str]:
    jobs = {"one slice": make_job(1), "20 slices": make_job(20), "one coil": make_single_coil_job((101, 256))}
    for name, job in jobs.items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
            job()
        kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        microseconds: Counter[str] = Counter()
        for kernel in kernels:
            microseconds[re.sub(r"\w+::|void ", "", kernel.name)[:140]] += kernel.device_time
        yield f"{name}: {len(kernels)} kernels, {microseconds.total() / 1e3:.0f} ms on the GPU"
        yield from (f"{total / 1e3:8.1f} ms  {kernel}" for kernel, total in microseconds.most_common(12))


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--scoreboard", type=Path, metavar="SCRIPT")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch detects no CUDA device")
    parts = {"tests": run_tests(), "speed": measure_speed(), "profile": profile_kernels()}
    if arguments.scoreboard:
        parts["scoreboard"] = compare_devices(arguments.scoreboard)
    arguments.directory.mkdir(parents=True, exist_ok=True)
    missed = False
    for name, lines in parts.items():
        with (arguments.directory / f"{name}.txt").open("w") as report:
            for line in lines:
                print(line, flush=True)
                print(line, file=report, flush=True)
                missed |= MISSED in line
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
