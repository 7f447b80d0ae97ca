"""EPI corrections on a simulated 96x96 head with 8 coils at 6/8: the error that each leaves, and their time.

The error is the complex NRMSE of the corrected lines of the last repetition against the Cartesian ones, without noise.
"""

import time

import numpy as np
from common import make_parser

from gadget.config import ScanSettings
from gadget.preprocessing.acquisitions import is_image_line
from gadget.preprocessing.chain import preprocess_acquisitions
from gadget.sources.simulated_epi import EpiProtocol, simulate_epi_acquisitions, simulate_epi_header
from zsdugp.simulation.scanner import simulate_scan

RESIDUAL_PHASE = (0.2, 0.6, 1.0)
PROTOCOLS = {
    "Ramps, and a linear odd/even phase": EpiProtocol(),
    "FOV centre 40 mm off along the readout": EpiProtocol(offset_mm=40),
    "Drift of 50 Hz": EpiProtocol(drift_hz=50),
    "Gradient delay of 1.5 us": EpiProtocol(gradient_delay_us=1.5),
    "Phase that navigators miss": EpiProtocol(residual_phase=RESIDUAL_PHASE),
    "The same at R = 2": EpiProtocol(residual_phase=RESIDUAL_PHASE, acceleration=2),
    "The same at R = 3": EpiProtocol(residual_phase=RESIDUAL_PHASE, acceleration=3),
}
TIMED_REPETITION_COUNT = 100


def correct_series(kspace: np.ndarray, protocol: EpiProtocol, count: int, is_refined: bool) -> tuple[float, float]:
    """Return the NRMSE and the CPU time in s per image, for `count` repetitions of `kspace` (coil, y, x)."""
    series = np.broadcast_to(kspace, (count, 1, *kspace.shape))
    header, acquisitions = simulate_epi_header(series.shape, protocol), [*simulate_epi_acquisitions(series, protocol)]
    start_time = time.process_time()
    corrected = preprocess_acquisitions(header, acquisitions, ScanSettings(ghost_refinement=is_refined))
    seconds = (time.process_time() - start_time) / count
    lines = [line for line in filter(is_image_line, corrected) if line.idx.repetition == count - 1]
    actual = np.stack([line.data for line in lines], 1)
    expected = kspace[:, [line.idx.kspace_encode_step_1 for line in lines]]
    actual *= np.exp(-1j * np.angle(np.vdot(expected, actual)))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected)), seconds


def main() -> None:
    make_parser(__doc__).parse_args()
    kspace = simulate_scan((96, 96), 8, 100, 0).clean_kspace
    for name, protocol in PROTOCOLS.items():
        errors = [correct_series(kspace, protocol, 2, is_refined)[0] for is_refined in (False, True)]
        print(f"{name:40} navigators only {errors[0]:.4f}, refined {errors[1]:.4f}")
    protocol = EpiProtocol(drift_hz=0.5, residual_phase=RESIDUAL_PHASE)
    print(f"{1000 * correct_series(kspace, protocol, TIMED_REPETITION_COUNT, True)[1]:.1f} ms per image")


if __name__ == "__main__":
    main()
