"""A simulated fMRI series of 96x96 with 8 coils at 6/8, as raw EPI.

activation: a 2% change in 3x3 pixels keeps 90% of its amplitude and reaches no other time point, and the temporal
            SNR is at least 1.5 times that of SENSE with POCS.
speed:      each further image costs at most a tenth of the CPU time of BART's ecalib and pics.
memory:     the peak memory of `zsdugp recon` is the same for 30 and 300 repetitions.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import MEASURE_MEMORY, REPEAT_COUNT, make_parser, report_targets
from peers import run_bart

from gadget.cli.jobs import Job
from gadget.config import ScanSettings
from gadget.pipeline.scan import reconstruct_magnitudes
from gadget.sinks.hdf5 import write_scan
from gadget.sources.simulated_epi import EpiProtocol
from gadget.sources.simulated_series import simulate_series_scan
from zsdugp.simulation.series import simulate_fmri

SHAPE, COIL_COUNT, SNR = (96, 96), 8, 50
REPETITION_COUNTS = 30, 300
MIN_AMPLITUDE, MAX_SPREAD, MIN_TSNR_RATIO = 0.9, 0.01, 1.5
MAX_COST_RATIO, MAX_MEMORY_RATIO = 0.1, 1.1


def check_activation(acceleration: int) -> bool:
    """The activation is the difference to a scan without it, which has the same noise."""
    series, is_active = simulate_fmri(SHAPE, COIL_COUNT, REPETITION_COUNTS[0])
    resting, _ = simulate_fmri(SHAPE, COIL_COUNT, REPETITION_COUNTS[0], activation=0)
    protocol = EpiProtocol(acceleration, noise_std=series.get_noise_std(SNR))
    active_images, resting_images, pocs_images = (
        reconstruct_magnitudes(*simulate_series_scan(each.kspace, protocol), method=method)
        for each, method in ((series, "zsdugp"), (resting, "zsdugp"), (resting, "pocs"))
    )
    region, is_on = is_active.any(0), is_active.any((1, 2))
    response = (active_images - resting_images)[:, region].mean(1) / (series.truth - resting.truth)[is_active].mean()
    amplitude, spread = response[is_on].mean(), abs(response[~is_on]).max()
    is_brain = resting.brain_mask
    tsnr, pocs_tsnr = (np.median((each.mean(0) / each.std(0))[is_brain]) for each in (resting_images, pocs_images))
    nrmse, pocs_nrmse = (
        np.linalg.norm((each - resting.truth)[:, is_brain]) / np.linalg.norm(resting.truth[:, is_brain])
        for each in (resting_images, pocs_images)
    )
    print(
        f"{acceleration}x: amplitude {amplitude:.1%}, at other time points {spread:.2%}; temporal SNR {tsnr:.1f}, "
        f"{tsnr / pocs_tsnr:.2f} times that of POCS; NRMSE {nrmse:.4f}, POCS {pocs_nrmse:.4f}"
    )
    return amplitude >= MIN_AMPLITUDE and spread <= MAX_SPREAD and tsnr >= MIN_TSNR_RATIO * pocs_tsnr


def write_series(directory: Path, repetition_count: int) -> Path:
    series, _ = simulate_fmri(SHAPE, COIL_COUNT, repetition_count)
    path = directory / f"scan{repetition_count}.h5"
    write_scan(path, *simulate_series_scan(series.kspace, EpiProtocol(noise_std=series.get_noise_std(SNR))))
    return path


def get_cpu_seconds(who: int) -> float:
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


def check_speed(paths: list[Path]) -> bool:
    """The cost of an image includes reading, the EPI corrections and writing."""
    seconds = []
    for path in (paths[0], *paths):  # the first run warms up
        start = get_cpu_seconds(resource.RUSAGE_SELF)
        Job(path, path.with_suffix(".out.h5"), ScanSettings(), quiet=True).reconstruct_scan()
        seconds.append(get_cpu_seconds(resource.RUSAGE_SELF) - start)
    image_seconds = (seconds[2] - seconds[1]) / (REPETITION_COUNTS[1] - REPETITION_COUNTS[0])

    series, _ = simulate_fmri(SHAPE, COIL_COUNT, 1)
    noise = np.random.default_rng(0).standard_normal((*series.kspace.shape, 2)) @ [1, 1j] / np.sqrt(2)
    kspace = series.kspace + series.get_noise_std(SNR) * noise
    kspace[..., : SHAPE[0] // 4, :] = 0
    start = get_cpu_seconds(resource.RUSAGE_CHILDREN)
    for _ in range(REPEAT_COUNT):
        run_bart("pics -S -i100 -l1 -r0.003", kspace, run_bart("ecalib -m1", kspace))
    bart_seconds = (get_cpu_seconds(resource.RUSAGE_CHILDREN) - start) / REPEAT_COUNT
    print(
        f"{1e3 * image_seconds:.1f} ms per further image, {image_seconds / bart_seconds:.3f} of BART's "
        f"{1e3 * bart_seconds:.0f} ms; {1e3 * seconds[2] / REPETITION_COUNTS[1]:.1f} ms with calibration and fit"
    )
    return image_seconds <= MAX_COST_RATIO * bart_seconds


def check_memory(paths: list[Path]) -> bool:
    commands = [["zsdugp", "recon", str(path), "-o", str(path.with_suffix(".out.h5")), "--quiet"] for path in paths]
    short, long = (int(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, *each])) for each in commands)
    print(f"peak memory {short / 1e6:.0f} MB and {long / 1e6:.0f} MB for {REPETITION_COUNTS} repetitions")
    return long <= MAX_MEMORY_RATIO * short


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=["activation", "speed", "memory"])
    only, results = parser.parse_args().only, []
    if only in (None, "activation"):
        results += map(check_activation, (1, 2))
    if only != "activation":
        with tempfile.TemporaryDirectory() as directory:
            paths = [write_series(Path(directory), count) for count in REPETITION_COUNTS]
            checks = {"speed": check_speed, "memory": check_memory}
            results += [check(paths) for name, check in checks.items() if only in (None, name)]
    return report_targets(all(results))


if __name__ == "__main__":
    sys.exit(main())
