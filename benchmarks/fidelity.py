"""Feature fidelity: insert known features into real scans, undersample, and measure lost and spurious detail.

    python benchmarks/fidelity.py DIRECTORY [--method NAME] [--preset NAMES] [--seeds N] [--scans NAME]

DIRECTORY holds the fully sampled scans named in SCANS. With `bart` on PATH, lesions and edges are also
compared with BART at its best weight. The exit status is 1 if a check fails.
"""

import math
import shutil
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from common import make_parser
from features import (
    LESION_DIAMETERS,
    Feature,
    compute_spot_contrast,
    fft,
    find_spots,
    fit_edge_width,
    generate_features,
    ifft,
    sample_anatomical_edges,
)
from peers import run_bart, run_pics
from scipy import ndimage

import zsdugp

CONTRAST_TO_NOISE = 5
MIN_RETAINED_FRACTION = 0.8
REFERENCE_LINE_COUNT = 24
EDGE_WIDTHS = ("anatomical edge width", "edge width", "readout edge width")
# With one coil, and with several, for a 99th-percentile pixel of 1.
BART_WEIGHTS = (0.001, 0.01, 0.03, 0.06), (0.001, 0.003, 0.01)


@dataclass(frozen=True)
class Scan:
    data: str
    acceleration: int
    fraction: float
    skipped: str
    added_noise: float = 0  # relative to the 99th-percentile pixel
    has_other_contrasts: bool = False  # solved jointly; they skip the opposite side and lack the features


SCANS = (
    Scan("brain_t1_8ch", 4, 5 / 8, "early"),
    Scan("brain_t1_8ch", 2, 6 / 8, "late"),
    Scan("brain_t1_7ch", 3, 5 / 8, "late"),
    Scan("brain_t1_7ch", 2, 6 / 8, "early"),
    Scan("brain_t1_8ch", 3, 6 / 8, "early", added_noise=0.06),
    Scan("brain_t1_7ch", 2, 5 / 8, "late", added_noise=0.1),
    Scan("brain_t1_1ch", 1, 5 / 8, "early"),
    Scan("brain_t1_1ch", 1, 6 / 8, "late", added_noise=0.1),
    Scan("lowfield_brain_b", 1, 6 / 8, "late"),
    Scan("lowfield_brain_ssfp", 1, 5 / 8, "early", has_other_contrasts=True),
)


@dataclass(frozen=True)
class BartSettings:
    """BART's wavelets (W) or total variation (T), followed by POCS."""

    prior: str
    weight: float


def pad_to_even(kspace: np.ndarray) -> np.ndarray:
    """Pad (coil, y, x) to even sizes, the only ones that BART centres correctly."""
    return np.pad(kspace, [(0, 0), *((size % 2, 0) for size in kspace.shape[1:])])


class Experiment:
    """One real scan (coil, y, x) and one undersampling pattern."""

    def __init__(self, directory: Path, scan: Scan) -> None:
        contrasts = np.load(directory / f"{scan.data}.npz")["kspace"]
        self.coil_images = self.original_images = ifft(contrasts[0])
        white_noise = np.random.default_rng(1).normal(size=(*self.coil_images.shape, 2)) @ [1, 1j] / np.sqrt(2)
        self.coil_images = self.coil_images + scan.added_noise * np.quantile(abs(self.coil_images), 0.99) * white_noise
        line_count = self.coil_images.shape[1]
        line = np.arange(line_count) - line_count // 2
        signed_line = line if scan.skipped == "early" else -line
        self.mask = ((signed_line >= (0.5 - scan.fraction) * line_count) & (line % scan.acceleration == 0))[:, None]
        self.other_contrasts = contrasts[1 : None if scan.has_other_contrasts else 1] * self.mask[::-1]
        self.central = (abs(line + 0.5) < REFERENCE_LINE_COUNT / 2)[:, None]

        smooth = ndimage.gaussian_filter(self.coil_images, (0, 2, 2))
        level = np.linalg.norm(smooth, axis=0)
        self.sensitivity = smooth / level  # with the tissue's phase
        self.head = head = ndimage.binary_fill_holes(level > 0.15 * np.quantile(level, 0.99))
        self.brain = ndimage.binary_erosion(head, iterations=line_count // 16)
        self.tissue = self.brain & (level > 0.7 * np.median(level[self.brain]))
        self.noise = self._estimate_sense_noise(background=~ndimage.binary_dilation(head, iterations=8))

    def reconstruct_image(
        self, coil_images: np.ndarray, settings: zsdugp.Settings | BartSettings, undersample: bool = True
    ) -> np.ndarray:
        kspace = fft(coil_images)
        measured = kspace * self.mask if undersample else kspace
        if isinstance(settings, BartSettings):
            return self._reconstruct_with_bart(measured, settings)
        contrasts = np.concatenate([measured[None], self.other_contrasts])[:, :, None]
        result = zsdugp.reconstruct(contrasts, calibration=(kspace * self.central)[:, None], settings=settings)
        return abs(result.image[0, 0])

    def select_best_bart_settings(self) -> BartSettings:
        """Return the BART setting with the lowest NRMSE against the fully sampled image without added noise."""
        truth = np.linalg.norm(self.original_images, axis=0)[self.head]

        def compute_error(bart: BartSettings) -> float:
            image = self.reconstruct_image(self.coil_images, bart)[self.head]
            return np.linalg.norm(image * np.vdot(image, truth) / np.vdot(image, image) - truth)

        weights = BART_WEIGHTS[len(self.coil_images) > 1]
        return min((BartSettings(prior, weight) for prior in ("W", "T") for weight in weights), key=compute_error)

    @cached_property
    def _bart_maps(self) -> np.ndarray:
        reference = pad_to_even(fft(self.coil_images) * self.central)[None]
        return run_bart("ecalib -m1 -r24", reference) if len(self.coil_images) > 1 else np.ones_like(reference)

    def _reconstruct_with_bart(self, measured: np.ndarray, bart: BartSettings) -> np.ndarray:
        unit = np.quantile(np.linalg.norm(self.original_images, axis=0), 0.99)
        line_count, sample_count = measured.shape[1:]
        solved = run_pics(pad_to_even(measured)[None] / unit, self._bart_maps, f"{bart.prior}:3:0:{bart.weight}")[0]
        kspace = fft(solved)[-line_count:, -sample_count:]
        # Two steps of POCS, with the phase of the symmetric band.
        lines = np.flatnonzero(self.mask) - line_count // 2
        line, sample = (np.arange(line_count) - line_count // 2)[:, None], np.arange(sample_count) - sample_count // 2
        radii = (line / min(-lines[0], lines[-1]), sample / (sample_count / 8))
        window = math.prod((0.54 + 0.46 * np.cos(np.pi * radius)) * (abs(radius) <= 1) for radius in radii)
        phase, image = np.exp(1j * np.angle(ifft(kspace * window))), ifft(kspace)
        for _ in range(2):
            is_known = (line >= lines[0]) & (line <= lines[-1])
            image = ifft(np.where(is_known, kspace, fft((image * phase.conj()).real * phase)))
        return abs(image) * unit

    def _estimate_sense_noise(self, background: np.ndarray) -> np.ndarray:
        """Return the standard deviation (y, x) of the SENSE magnitude, from pseudo-replicas of the background noise."""
        # Columns that hold no tissue are free of ghosts too.
        empty_columns, empty_rows = background.all(0), background.all(1)
        samples = self.coil_images[:, :, empty_columns] if empty_columns.any() else self.coil_images[:, empty_rows]
        colouring = np.linalg.cholesky(np.atleast_2d(np.cov(samples.reshape(len(samples), -1))))
        sense, rng, noise_scale = zsdugp.Settings(method="sense"), np.random.default_rng(0), 0.1
        baseline, changes = self.reconstruct_image(self.coil_images, sense), []
        for _ in range(4):
            white_noise = rng.normal(size=(*self.coil_images.shape, 2)) @ [1, 1j] / np.sqrt(2)
            replica = self.coil_images + noise_scale * np.tensordot(colouring, white_noise, 1)
            changes.append(self.reconstruct_image(replica, sense) - baseline)
        return np.sqrt(ndimage.gaussian_filter(np.mean(np.square(changes), 0), 2)) / noise_scale

    def insert_features(self, features: list[Feature]) -> np.ndarray:
        added = sum(f.sign * CONTRAST_TO_NOISE * self.noise[f.centre] * f.shape for f in features if f.kind != "phase")
        phase_region = sum(f.shape for f in features if f.kind == "phase")
        return (self.coil_images + added * self.sensitivity) * (1 + (1j - 1) * phase_region)


def measure_metrics(
    experiment: Experiment, settings: zsdugp.Settings | BartSettings, seed_count: int, undersample: bool = True
) -> dict[str, float]:
    """Return each metric's mean over seeds. The seed sets the feature positions and the network's fit."""
    metrics, profiles = defaultdict(list), defaultdict(list)
    full = zsdugp.Settings(method="zero-fill")
    true_before = experiment.reconstruct_image(experiment.coil_images, full, undersample=False)
    # Added noise would be detected as edges.
    anatomy = experiment.reconstruct_image(experiment.original_images, full, undersample=False)
    for seed in range(seed_count):
        features = generate_features(experiment.tissue, np.random.default_rng(seed))
        changed = experiment.insert_features(features)
        has_network = getattr(settings, "method", None) in ("zsdugp", "paper")
        seeded = settings.replace(seed=seed) if has_network else settings
        if has_network or seed == 0:
            before = experiment.reconstruct_image(experiment.coil_images, seeded, undersample)
        after = experiment.reconstruct_image(changed, seeded, undersample)
        true_after = experiment.reconstruct_image(changed, full, undersample=False)
        # With and without the features the noise is the same, so the difference isolates their reconstruction.
        change, true_change = after - before, true_after - true_before
        for feature in features:
            inside = feature.shape > 0.5
            if feature.kind == "phase":
                near = ndimage.binary_dilation(inside, iterations=2)
                metrics["phase jump"].append(after[inside].mean() / true_after[inside].mean())
                metrics["phase jump error"].append(
                    np.linalg.norm((after - true_after)[near]) / np.linalg.norm(true_after[near])
                )
            elif feature.kind == "block":
                for name, along_readout in (("edge width", False), ("readout edge width", True)):
                    profiles[name].append(feature.sample_edges(change / true_change[inside].mean(), along_readout))
            else:
                metrics[feature.kind].append(change[inside].mean() / true_change[inside].mean())
        feature_free = experiment.brain & ~ndimage.binary_dilation(sum(f.shape for f in features) > 0.5, iterations=4)
        threshold = CONTRAST_TO_NOISE * experiment.noise / 2
        contrast, true_contrast = compute_spot_contrast(after), compute_spot_contrast(true_after)
        spots = find_spots(contrast, threshold) & feature_free
        metrics["spots"].append(spots.sum())
        metrics["spots, fully sampled"].append((find_spots(true_contrast, threshold) & feature_free).sum())
        metrics["spurious spots"].append((spots & (true_contrast * np.sign(contrast) < threshold / 2)).sum())
        metrics["anatomical edge width"].append(fit_edge_width([sample_anatomical_edges(before, anatomy)]))
    widths = {name: fit_edge_width(samples) for name, samples in profiles.items()}
    return {name: float(np.mean(values)) for name, values in metrics.items()} | widths


def measure_bounds(experiment: Experiment, seed_count: int) -> list[dict[str, float]]:
    """Return the metrics of the fully sampled image, POCS, SENSE and, where it is installed, tuned BART."""
    baselines = [zsdugp.Settings(method="pocs"), zsdugp.Settings(method="sense")]
    baselines += [experiment.select_best_bart_settings()] if shutil.which("bart") else []
    full = measure_metrics(experiment, zsdugp.Settings(method="zero-fill"), seed_count, undersample=False)
    return [full, *(measure_metrics(experiment, baseline, seed_count) for baseline in baselines)]


def list_checks(
    method: dict[str, float],
    full: dict[str, float],
    pocs: dict[str, float],
    sense: dict[str, float],
    bart: dict[str, float] | None = None,
) -> list[tuple[str, float, str, float]]:
    """Return (name, value, relation, bound) for each check of `method`."""

    def average_lesions(metrics: dict[str, float]) -> float:
        return float(np.mean([metrics[f"lesion {size}"] for size in LESION_DIAMETERS]))

    lesions = [(f"contrast kept, {size} px lesion", method[f"lesion {size}"]) for size in LESION_DIAMETERS]
    checks = [(name, value, ">=", MIN_RETAINED_FRACTION) for name, value in lesions]
    if bart:
        checks.append(("contrast kept, lesions (bound: BART)", average_lesions(method), ">=", average_lesions(bart)))
    return [
        *checks,
        ("contrast kept, 1 px line (bound: SENSE)", method["line"], ">=", sense["line"]),
        ("signal kept in a phase jump", method["phase jump"], ">=", MIN_RETAINED_FRACTION),
        ("error at a phase jump (bound: POCS)", method["phase jump error"], "<=", pocs["phase jump error"]),
        *((f"{name}, px (bound: BART)", method[name], "<=", bart[name]) for name in EDGE_WIDTHS if bart),
        # A narrower edge than the band limit allows is overshoot, which can create a spurious line.
        *((f"{name}, px (bound: fully sampled)", method[name], ">=", full[name]) for name in EDGE_WIDTHS),
        ("other spots (bound: fully sampled)", method["spots"], "<=", method["spots, fully sampled"]),
        ("spurious spots (bound: SENSE)", method["spurious spots"], "<=", sense["spurious spots"]),
    ]


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--method", default="zsdugp")
    parser.add_argument("--preset", default="balanced", help="several may be joined by commas")
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--scans", default="", help="only scans whose name contains this text")
    options = parser.parse_args()

    failure_count = 0
    for scan in (scan for scan in SCANS if options.scans in scan.data):
        experiment, noise = Experiment(options.directory, scan), ", noise added" if scan.added_noise else ""
        bounds = measure_bounds(experiment, options.seeds)
        for preset in options.preset.split(","):
            print(f"{scan.data}, {scan.acceleration}x, {scan.fraction * 8:.0f}/8, {scan.skipped}{noise}: {preset}")
            method = measure_metrics(experiment, zsdugp.Settings(method=options.method, preset=preset), options.seeds)
            for name, value, relation, bound in list_checks(method, *bounds):
                passed = value >= bound if relation == ">=" else value <= bound
                failure_count += not passed
                print(f"  {name:46} {value:7.3f} {relation} {bound:7.3f}  {'ok' if passed else 'FAILED'}", flush=True)
    print(f"{failure_count} checks failed")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
