"""Saved network weights on another scan, against the shipped weights, with and without the zero-shot fit.

    python benchmarks/transfer.py DIRECTORY

DIRECTORY holds the fully sampled scans that it names. Figures are ratios of magnitude NRMSE.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from features import ifft

import zsdugp
from zsdugp.evaluation.metrics import compute_metrics
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_scan

PRESETS = ("fast", "balanced")


class Scan(NamedTuple):
    measured: np.ndarray  # (contrast, coil, y, x)
    truth: np.ndarray  # magnitude (contrast, y, x)


def undersample_scan(kspace: np.ndarray, mask: np.ndarray, clean: np.ndarray | None = None) -> Scan:
    return Scan(kspace * mask, np.linalg.norm(ifft(kspace if clean is None else clean), axis=1))


def generate_scan_pairs(directory: Path) -> Iterator[tuple[str, Scan, Scan]]:
    """Yield (name, source, target)."""

    def make_mask(kspace: np.ndarray, acceleration: int, skipped: str = "early") -> np.ndarray:
        return Pattern(acceleration, 5 / 8, skipped).embedded_lines(kspace.shape[-2])[:, None]

    heads = [simulate_scan((192, 192), 8, seed=seed) for seed in (1, 2)]
    scans = (undersample_scan(head.kspace[None], make_mask(head.kspace, 3), head.clean_kspace[None]) for head in heads)
    yield "simulated heads, 3x", *scans
    kspace_8, kspace_7 = (np.load(directory / f"brain_t1_{name}.npz")["kspace"] for name in ("8ch", "7ch"))
    brain_8, brain_7 = (undersample_scan(kspace, make_mask(kspace, 3)) for kspace in (kspace_8, kspace_7))
    yield "8-coil brain to 7-coil, 3x", brain_8, brain_7
    yield "7-coil brain to 8-coil, 3x", brain_7, brain_8
    yield "the same, other side and 2x", brain_7, undersample_scan(kspace_8, make_mask(kspace_8, 2, "late"))
    slices = np.load(directory / "lowfield_brain_ssfp.npz")["kspace_slices"][1:3]
    yield "55 mT, three contrasts", *(undersample_scan(kspace, make_mask(kspace, 1)) for kspace in slices)


def reconstruct_scan(scan: Scan, preset: str, prior: zsdugp.Prior | None) -> tuple[float, zsdugp.Prior]:
    """Return the magnitude NRMSE and the network."""
    result = zsdugp.reconstruct(scan.measured[:, :, None], settings=zsdugp.Settings(preset=preset), prior=prior)
    return compute_metrics(result.image[:, 0], scan.truth).magnitude_nrmse, result.prior


def main() -> None:
    print(f"{'with the prior over without':30} {'fast':>10} {'balanced':>10}")
    rows = []
    for name, source, target in generate_scan_pairs(Path(sys.argv[1])):
        prior = reconstruct_scan(source, "balanced", None)[1]
        errors = [[reconstruct_scan(target, preset, weights)[0] for weights in (prior, None)] for preset in PRESETS]
        rows.append([with_prior / without_prior for with_prior, without_prior in errors])
        print(f"{name:30}", *(f"{ratio:10.3f}" for ratio in rows[-1]), flush=True)
    print(f"{'geometric mean':30}", *(f"{geometric_mean(column):10.3f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
