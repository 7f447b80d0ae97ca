"""Uniformity and lesion contrast after the intensity correction, on simulated scans and on an optional real phantom.

Spread is the ratio of the 98th to the 2nd percentile of the residual field in tissue. Retained contrast is that of a
lesion against its surroundings, divided by the true one, after a scan without the lesion has been divided out.
"""

import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
from common import make_parser, report_targets
from scipy.ndimage import binary_erosion

import gadget
from gadget.pipeline.scan import reconstruct_magnitudes
from gadget.sources.measurements import transfer_adjustments
from gadget.sources.simulated_shading import ShadedScan, make_ellipsoid
from zsdugp.simulation.head import simulate_head

SIZE = 128
LESION_CENTRE_MM = np.array([25, -15, 0])
LESIONS = ((10, 0.1), (10, -0.25), (30, 0.1), (30, -0.25), (60, 0.1), (60, 0.25))  # diameter in mm, and contrast
MAX_SPREAD, MAX_CONTRAST_ERROR = 1.35, 0.1


def make_head(positions_mm: np.ndarray) -> np.ndarray:
    """The same plane in every slice, within the ellipsoid that the prescan sees."""
    head = np.pad(abs(simulate_head((SIZE * 3 // 4,) * 2, np.random.default_rng(2))), SIZE // 8)
    return np.roll(head, (3, 5), (0, 1)) * make_ellipsoid(positions_mm)


def add_lesion(scan: ShadedScan, diameter_mm: float, contrast: float, positions_mm: np.ndarray) -> np.ndarray:
    is_lesion = np.linalg.norm(positions_mm - LESION_CENTRE_MM, axis=-1) < diameter_mm / 2
    return scan.anatomy(positions_mm) * (1 + contrast * is_lesion)


def compute_spread(values: np.ndarray) -> float:
    low, high = np.percentile(values, [2, 98])
    return high / low


def measure_simulation(name: str, scan: ShadedScan) -> bool:
    """Print one row for each mode, and return whether the targets are met."""
    xml, prescan_xml = scan.make_headers()
    xml, prescan = transfer_adjustments([(prescan_xml, scan.make_prescan())], xml)
    is_tissue, is_met = scan.anatomy(scan.positions_mm) > 0.2, True
    distance_mm = np.linalg.norm(scan.positions_mm - LESION_CENTRE_MM, axis=-1)

    def measure_gain(variant: ShadedScan, mode: str) -> tuple[np.ndarray, float]:
        """Return the applied gain, and the CPU seconds that it added."""
        readouts, images, seconds = prescan + variant.make_readouts(), [], []
        for each in ("off", mode):
            start = time.process_time()
            images.append(reconstruct_magnitudes(xml, readouts, method="zero-fill", intensity_correction=each))
            seconds.append(time.process_time() - start)
        return images[1] / images[0], seconds[1] - seconds[0]

    for mode in ("auto", "image"):
        (gain, seconds), retained = measure_gain(scan, mode), []
        for diameter_mm, contrast in LESIONS:
            variant = replace(scan, anatomy=partial(add_lesion, scan, diameter_mm, contrast))
            change, is_lesion = measure_gain(variant, mode)[0] / gain, distance_mm < diameter_mm / 2
            is_surrounding = is_tissue & ~is_lesion & (distance_mm < 0.75 * diameter_mm)
            retained.append(((1 + contrast) * change[is_lesion].mean() / change[is_surrounding].mean() - 1) / contrast)
        before, after = (compute_spread(field[is_tissue]) for field in (scan.field, scan.field * gain))
        contrasts = " ".join(f"{value:.0%}" for value in retained)
        print(f"{name}, {mode}: spread {before:.2f} to {after:.2f}; retained contrast {contrasts}; +{seconds:.1f} s")
        is_met &= after < MAX_SPREAD and np.allclose(retained, 1, atol=MAX_CONTRAST_ERROR)
    return is_met


def measure_phantom(path: str) -> bool:
    before, after = (
        gadget.reconstruct_file(path, np.float32, intensity_correction=mode)[0].data[0, 0] for mode in ("off", "image")
    )
    is_inside = binary_erosion(before > 0.1 * np.percentile(before, 99), iterations=3)
    spreads = [compute_spread(image[is_inside]) for image in (before, after)]
    print(f"{path}, image: spread {spreads[0]:.2f} to {spreads[1]:.2f}")
    return spreads[1] < MAX_SPREAD


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("phantom", nargs="?", help="raw data of a uniform phantom")
    arguments, scan = parser.parse_args(), ShadedScan(SIZE, prescan_size=26)
    print("lesions (mm, contrast):", *LESIONS)
    scans = {"phantom": scan, "head": replace(scan, anatomy=make_head)}
    scans["head, 7 slices"] = replace(scans["head"], slice_count=7)
    results = [measure_simulation(*item) for item in scans.items()]
    return report_targets(all(results + ([measure_phantom(arguments.phantom)] if arguments.phantom else [])))


if __name__ == "__main__":
    sys.exit(main())
