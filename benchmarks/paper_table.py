"""The setting of the paper's Table 1 on real scans: every fourth line, 5/8, and a separate calibration.

    python benchmarks/paper_table.py DIRECTORY [--paper SCAN]

DIRECTORY holds the fully sampled scans named in SCANS.
--paper also runs the published schedule on one of them, which takes about an hour.
"""

from pathlib import Path
from statistics import geometric_mean

import numpy as np
from common import make_parser

import zsdugp
from zsdugp.evaluation.metrics import Metrics, compute_metrics
from zsdugp.simulation.patterns import Pattern

SCANS = ("brain_t1_8ch", "brain_t1_7ch", "brain_16ch", "phantom_16ch")
PATTERN = Pattern(4, 5 / 8)
BASELINES = ("sense", "vcc-sense")


def evaluate_method(kspace: np.ndarray, method: str) -> Metrics:
    """Compare `method` with the fully sampled `kspace` (contrast, coil, y, x), combined with the same coil maps."""
    line_count = kspace.shape[-2]
    calibration = (kspace[0] * PATTERN.get_central_lines(line_count)[:, None])[:, None]

    def reconstruct_images(mask: np.ndarray | None, method: str) -> np.ndarray:
        settings = zsdugp.Settings(method=method, paper_tolerance=0)
        return zsdugp.reconstruct(kspace[:, :, None], mask, calibration, settings=settings).image[:, 0]

    images = reconstruct_images(PATTERN.get_regular_lines(line_count)[:, None], method)
    return compute_metrics(images, reconstruct_images(None, "zero-fill"))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--paper", choices=SCANS)
    options, ratios = parser.parse_args(), []
    print(f"{'':24} complex NRMSE  PSNR, dB   SSIM")
    for name in SCANS:
        kspace, errors = np.load(options.directory / f"{name}.npz")["kspace"], {}
        for method in (*BASELINES, *["paper"] * (name == options.paper), "zsdugp"):
            metrics = evaluate_method(kspace, method)
            errors[method] = metrics.complex_nrmse
            print(
                f"{name:14} {method:10} {errors[method]:12.3f} {metrics.psnr_db:9.1f} {metrics.ssim:6.3f}", flush=True
            )
        ratios.append([errors["zsdugp"] / errors[baseline] for baseline in BASELINES])
    for baseline, values in zip(BASELINES, zip(*ratios, strict=True), strict=True):
        print(f"zsdugp over {baseline}: {geometric_mean(values):.2f}, by scan", *(f"{value:.2f}" for value in values))


if __name__ == "__main__":
    main()
