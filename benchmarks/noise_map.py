"""The `noise` series against a Monte Carlo estimate: the standard deviation over scans with independent noise.

Each replica is a whole reconstruction of a simulated head at 6/8, with its own calibration and zero-shot fit.
The estimate from 100 replicas has a standard error of 7%, which alone gives a median error of 5%.
"""

import sys
import time

import numpy as np
from common import make_parser, report_targets
from ismrmrd import EncodingCounters

from gadget.mrd.builders import make_header, make_noise_readout, make_readout
from gadget.pipeline.scan import reconstruct_magnitudes
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import CoilNoise, simulate_scan

SHAPE, MAX_ERROR = (64, 64), 0.15
# The coil count, the acceleration, the SNR, and whether there is a noise scan.
CASES = {"1 coil": (1, 1, 12, False), "8 coils": (8, 2, 40, True), "8 coils, no noise scan": (8, 3, 15, False)}


def measure_case(name: str, replica_count: int, **settings: str) -> bool:
    """Print the errors in tissue, and return whether their median is within `MAX_ERROR`."""
    coil_count, acceleration, snr, has_noise_scan = CASES[name]
    rng, clean = np.random.default_rng(1), simulate_scan(SHAPE, coil_count).clean_kspace
    noise, header = CoilNoise(coil_count, snr, rng), make_header((1, *SHAPE), (5, 220, 220), acceleration=acceleration)
    lines = np.flatnonzero(Pattern(acceleration, 6 / 8, n_calibration_lines=16).embedded_lines(SHAPE[0]))

    def reconstruct_replica(extra_series: str) -> tuple[np.ndarray, float]:
        kspace, start = clean + noise.draw_samples(rng, *SHAPE), time.process_time()
        readouts = [make_noise_readout(noise.draw_noise_scan(rng))] * has_noise_scan
        readouts += [make_readout(kspace[:, y], idx=EncodingCounters(kspace_encode_step_1=y)) for y in lines]
        images = reconstruct_magnitudes(header, readouts, extra_series=extra_series, **settings)
        return images[-1], time.process_time() - start

    replicas, seconds = map(np.array, zip(*(reconstruct_replica("none") for _ in range(replica_count)), strict=True))
    (noise_map, map_seconds), mean = reconstruct_replica("noise"), replicas.mean(0)
    ratio = (noise_map / replicas.std(0, ddof=1))[mean > 0.25 * np.percentile(mean, 99)]
    error = abs(ratio - 1)
    print(
        f"{name}: median ratio {np.median(ratio):.2f}, median error {np.median(error):.1%}, "
        f"{np.mean(error < MAX_ERROR):.0%} within {MAX_ERROR:.0%}; {map_seconds / np.median(seconds):.1f}x time"
    )
    return np.median(error) < MAX_ERROR


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--replicas", type=int, default=100)
    parser.add_argument("--method", default="zsdugp")
    parser.add_argument("--preset", default="balanced")
    arguments = parser.parse_args()
    settings = {"method": arguments.method, "preset": arguments.preset}
    results = [measure_case(name, arguments.replicas, **settings) for name in CASES]
    return report_targets(all(results))


if __name__ == "__main__":
    sys.exit(main())
