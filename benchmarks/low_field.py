"""Single-coil scans: the error of real slices relative to zero filling, and the speed on a CPU.

    python benchmarks/low_field.py error DIRECTORY  # holds lowfield_brain_*.npz, each with its `kspace_slices`
    python benchmarks/low_field.py speed

The exit status is 1 if a target is missed.
"""

import resource
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from common import make_parser, measure_median_seconds, report_targets
from features import fft
from scipy.io import savemat
from speed import estimate_paper_seconds

import zsdugp
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_low_field_scan

METHODS = ("zsdugp", "pocs")
SLICE_SHAPE, VOLUME_SHAPE = (101, 256), (20, 120, 120)
MIN_SPEED_UP, MAX_SLICES_PER_VOLUME, MAX_BYTES = 500, 10, 2e9


def compute_skipped_line_error(kspace: np.ndarray, pattern: Pattern, method: str) -> float:
    """Return the complex NRMSE on the skipped lines of `kspace` (coil, y, x). It is 1 for zero filling."""
    lines = pattern.get_regular_lines(kspace.shape[1])
    image = zsdugp.reconstruct((kspace * lines[:, None])[None, :, None], settings=zsdugp.Settings(method=method)).image
    return float(np.linalg.norm((fft(image[0]) - kspace)[:, ~lines]) / np.linalg.norm(kspace[:, ~lines]))


def measure_error(directory: Path) -> bool:
    patterns = [Pattern(1, eighths / 8, side) for eighths, side in product((5, 6, 7), ("early", "late"))]
    max_error = 0.0
    for path in sorted(directory.glob("lowfield_brain_*.npz")):
        slices = np.concatenate(np.load(path)["kspace_slices"])
        for method in METHODS:
            errors = [
                compute_skipped_line_error(kspace, pattern, method) for kspace, pattern in product(slices, patterns)
            ]
            print(
                f"{path.stem:30} {method:7} mean {geometric_mean(errors):.3f}, worst {max(errors):.4f}, "
                f"above 1 in {sum(error > 1 for error in errors)} of {len(errors)}",
                flush=True,
            )
            max_error = max(max_error, *errors) if method == "zsdugp" else max_error
    return 0 < max_error <= 1


def measure_speed() -> bool:
    plane = simulate_low_field_scan(SLICE_SHAPE, seed=7).kspace * Pattern().get_regular_lines(SLICE_SHAPE[0])[:, None]
    planes = np.concatenate(
        [simulate_low_field_scan(VOLUME_SHAPE[1:], seed=seed).kspace for seed in range(VOLUME_SHAPE[0])]
    )
    volume = np.fft.fftshift(np.fft.fft(planes * np.hanning(VOLUME_SHAPE[0])[:, None, None], axis=0, norm="ortho"), 0)
    volume[round(0.7 * VOLUME_SHAPE[0]) :] = 0
    seconds = []
    for kspace in (plane, volume):
        settings = zsdugp.Settings(device="cpu")
        seconds.append(measure_median_seconds(partial(zsdugp.reconstruct, kspace[None, None], settings=settings)))
        with tempfile.TemporaryDirectory() as directory:
            savemat(Path(directory, "scan.mat"), {"kSpace3D": kspace})
            command = ["zsdugp", "recon", "scan.mat", "-o", "images.h5", "--device", "cpu", "-q"]
            process = measure_median_seconds(partial(subprocess.run, command, cwd=directory, check=True))
        print(f"{'x'.join(map(str, kspace.shape[::-1]))}: Python {seconds[-1]:.2f} s, zsdugp recon {process:.2f} s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    speed_up, slice_count = estimate_paper_seconds(SLICE_SHAPE) / seconds[0], seconds[1] / seconds[0]
    print(f"{speed_up:.0f} x the paper's speed; the volume costs {slice_count:.1f} slices; peak {peak / 1e9:.2f} GB")
    return speed_up >= MIN_SPEED_UP and slice_count < MAX_SLICES_PER_VOLUME and peak < MAX_BYTES


def main() -> int:
    parser = make_parser(__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    jobs.add_parser("error").add_argument("directory", type=Path)
    jobs.add_parser("speed")
    options = parser.parse_args()
    is_met = measure_error(options.directory) if options.job == "error" else measure_speed()
    return report_targets(is_met)


if __name__ == "__main__":
    sys.exit(main())
