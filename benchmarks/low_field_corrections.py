"""EMI cancellation and B0 correction: their accuracy, and their CPU time relative to a default reconstruction.

    python benchmarks/low_field_corrections.py DIRECTORY  # holds editer_brain_a.h5 and halbach_tubes_shift*.mat

The exit status is 1 if a target is missed.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import make_parser, report_targets
from scipy import ndimage
from scipy.io import loadmat

import gadget
import zsdugp
from zsdugp.calibration.interference import cancel_emi
from zsdugp.data.validation import build_dense_kspace
from zsdugp.simulation.distortion import encode_off_resonance, simulate_halbach_field

MAX_POSITION_ERROR, MAX_INTENSITY_ERROR, MAX_TIME_FRACTION = 0.3, 0.05, 0.2
SIZE, PIXEL_BANDWIDTH_HZ, SHIFT_US, NOISE_STD = 128, 20_000 / 128, 150, 0.02
TUBES_SHIFT_US = 49


def transform_to_image(kspace: np.ndarray) -> np.ndarray:
    return np.fft.fftshift(np.fft.ifftn(np.fft.ifftshift(kspace), norm="ortho"))


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_discs() -> bool:
    """Print the worst errors among discs that a field displaces by up to 8 pixels."""
    y, x = np.indices((SIZE, SIZE)) - SIZE // 2
    centres = [
        (row, column) for row in range(-48, 49, 12) for column in range(-48, 49, 12) if np.hypot(row, column) < 51
    ]
    radii = np.array([np.hypot(y - row, x - column) for row, column in centres])
    discs, b0_hz = (1 / (1 + np.exp(2 * (radii - 3.5)))).sum(0), simulate_halbach_field(x.shape, 8 * PIXEL_BANDWIDTH_HZ)
    noise = np.random.default_rng(0).normal(0, NOISE_STD / 2**0.5, (2, SIZE, SIZE, 2)) @ [1, 1j]
    first, second = noise + [
        transform_to_image(encode_off_resonance(discs, b0_hz, PIXEL_BANDWIDTH_HZ, shift)) for shift in (0, SHIFT_US)
    ]
    is_met = True
    for name, field_hz in (
        ("map", b0_hz),
        ("pair", zsdugp.estimate_b0_map(first, second, SHIFT_US, PIXEL_BANDWIDTH_HZ)),
    ):
        images = np.array([abs(zsdugp.correct_distortion(first, field_hz, PIXEL_BANDWIDTH_HZ)), discs])[:, None]
        weights = images**2 * (radii < 6)
        position = abs(np.diff((weights * (x + 1j * y)).sum((2, 3)) / weights.sum((2, 3)), axis=0)).max()
        intensity = abs(np.divide(*(images * (radii < 2.5)).sum((2, 3))) - 1).max()
        print(f"discs, {name}: position error {position:.3f} pixels, intensity error {intensity:.1%}")
        is_met &= position < MAX_POSITION_ERROR and intensity < MAX_INTENSITY_ERROR
    return is_met


def measure_grid_error(image: np.ndarray) -> float:
    """Return the RMS x distance in pixels from each tube in `image` (y, x) to the nearest of the central row."""
    level = ndimage.gaussian_filter(abs(image), 1)
    labels, count = ndimage.label(level > 0.4 * level.max())
    y, x = np.transpose(ndimage.center_of_mass(level, labels, range(1, count + 1)))
    is_central = abs(y - np.median(y)) < 4
    return np.sqrt(np.mean(abs(x[~is_central, None] - x[is_central]).min(1) ** 2))


def measure_tubes(directory: Path) -> bool:
    kspaces = [loadmat(directory / f"halbach_tubes_shift{index}.mat")[f"y{index}"].T for index in (1, 2)]
    first, second = map(transform_to_image, kspaces)
    b0_hz = zsdugp.estimate_b0_map(first, second, TUBES_SHIFT_US, PIXEL_BANDWIDTH_HZ)
    errors = [
        measure_grid_error(image[6]) for image in (first, zsdugp.correct_distortion(first, b0_hz, PIXEL_BANDWIDTH_HZ))
    ]
    print(f"tubes: grid error {errors[0]:.2f} pixels before, and {errors[1]:.2f} after")
    estimation_s = measure_cpu_seconds(
        lambda: zsdugp.estimate_b0_map(first, second, TUBES_SHIFT_US, PIXEL_BANDWIDTH_HZ)
    )
    correction_s = measure_cpu_seconds(lambda: zsdugp.correct_distortion(first, b0_hz, PIXEL_BANDWIDTH_HZ))
    solve_s = measure_cpu_seconds(lambda: zsdugp.reconstruct(kspaces[0][None, None], device="cpu"))
    print(f"tubes: estimation adds {estimation_s / solve_s:.1%}, and correction {correction_s / solve_s:.1%}")
    return estimation_s + correction_s < MAX_TIME_FRACTION * solve_s


def measure_cancellation_time(directory: Path) -> bool:
    (frame,), settings = gadget.read_kspace(directory / "editer_brain_a.h5", emi_channels="none"), zsdugp.Settings()
    kspace = build_dense_kspace(frame.kspace, None, settings)
    cancelled = cancel_emi(kspace, None, settings)[0]
    cancellation_s = measure_cpu_seconds(lambda: cancel_emi(kspace, None, settings))
    solve_s = measure_cpu_seconds(lambda: zsdugp.reconstruct(cancelled.samples, device="cpu"))
    print(f"brain: detection and cancellation add {cancellation_s / solve_s:.1%}")
    return cancellation_s < MAX_TIME_FRACTION * solve_s


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    zsdugp.reconstruct(encode_off_resonance(np.eye(32), np.zeros((32, 32)), 1), device="cpu")  # warm-up
    return report_targets(all([measure_discs(), measure_tubes(directory), measure_cancellation_time(directory)]))


if __name__ == "__main__":
    sys.exit(main())
