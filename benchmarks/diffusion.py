"""ADC and FA of a simulated diffusion head at 6/8 with motion phase, against POCS followed by MP-PCA.

Targets: the medians in white matter are within 3% of the truth, and both maps have less error than the peer's.
It needs MRtrix3's dwidenoise.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from common import make_parser, report_targets

from gadget.pipeline.scan import reconstruct_magnitudes
from gadget.sources.simulated_epi import EpiProtocol
from gadget.sources.simulated_series import simulate_series_scan
from zsdugp.evaluation.tensors import compare_tensor_maps
from zsdugp.simulation.series import make_diffusion_table, simulate_diffusion

MAX_MEDIAN_ERROR = 0.03
WINDOW_SIZES = (5, 7, 11)  # of MP-PCA; the target is against the best


def run_mppca(images: np.ndarray, window_size: int) -> np.ndarray:
    """Return the denoised magnitudes `images` (volume, y, x)."""
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "in.nii"), Path(directory, "out.nii")
        nibabel.save(nibabel.Nifti1Image(images.T[:, :, None], np.eye(4)), source)
        subprocess.run(
            ["dwidenoise", "-quiet", "-extent", f"{window_size},{window_size},1", source, target], check=True
        )
        return np.asarray(nibabel.Nifti1Image.load(target).dataobj)[:, :, 0].T.copy()


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--directions", type=int, default=30)
    parser.add_argument("--acceleration", type=int, default=1)
    parser.add_argument("--snr", type=float, default=15, help="of white matter at b = 0")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--independent", action="store_true", help="also solve each volume independently")
    options = parser.parse_args()

    table = make_diffusion_table(options.directions)
    series = simulate_diffusion((96, 96), 8, *table, options.seed)
    protocol = EpiProtocol(options.acceleration, noise_std=series.get_noise_std(options.snr))
    header_xml, readouts = simulate_series_scan(series.kspace, protocol, table, options.seed)
    scan = header_xml, list(readouts)
    images = {"zsdugp": reconstruct_magnitudes(*scan), "POCS": reconstruct_magnitudes(*scan, method="pocs")}
    if options.independent:
        images["independent volumes"] = reconstruct_magnitudes(*scan, independent_volumes=True)
    images |= {f"POCS + MP-PCA {size}x{size}": run_mppca(images["POCS"], size) for size in WINDOW_SIZES}

    errors = {name: compare_tensor_maps(volumes, series, *table) for name, volumes in images.items()}
    print(f"{'':24} median error in white matter, and NRMSE in the brain")
    for name, maps in errors.items():
        print(f"{name:24}", *(f"{key} {error.median_error:+.1%} {error.nrmse:.4f} " for key, error in maps.items()))
    peers = [maps for name, maps in errors.items() if "MP-PCA" in name]
    return report_targets(
        all(
            abs(error.median_error) <= MAX_MEDIAN_ERROR and all(error.nrmse < peer[key].nrmse for peer in peers)
            for key, error in errors["zsdugp"].items()
        )
    )


if __name__ == "__main__":
    sys.exit(main())
