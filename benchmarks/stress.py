"""Artefacts that violate the phase constraint, in a simulated head: the default against SENSE and zero filling.

    python benchmarks/stress.py [--preset NAME] [--picture FILE.png]

Figures are the default's magnitude NRMSE over the lower of those two methods', in the whole head and around the
artefact. The exit status is 1 if any is above 1.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from common import make_parser
from features import fft, ifft
from matplotlib.image import imsave
from scipy import ndimage

import zsdugp
from zsdugp.simulation.head import Tissue, make_coordinates, make_head_phantom, simulate_head
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_coil_maps

SHAPE, FINE_SHAPE = (160, 160), (480, 480)
SHOT_COUNT = 4
# Coils, the pattern, and the SNR.
SETUPS = (
    (8, Pattern(3, 5 / 8), 40),
    (8, Pattern(2, 6 / 8, "late"), 40),
    (1, Pattern(1, 5 / 8, "late"), 30),
    (1, Pattern(1, 6 / 8), 10),
)


class Artefact(NamedTuple):
    name: str
    shots: list[np.ndarray]  # the object on the fine grid during each shot; the first is the ground truth
    region: np.ndarray


def generate_artefacts() -> Iterator[Artefact]:
    image = simulate_head(FINE_SHAPE, np.random.default_rng(3))
    tissue = make_head_phantom(FINE_SHAPE, np.random.default_rng(3)).tissue
    y, x = make_coordinates(FINE_SHAPE)
    head, rng = tissue != Tissue.AIR, np.random.default_rng(0)

    fat = np.isin(tissue, [Tissue.FAT, Tissue.MARROW]) | (np.hypot(y + 0.1, x - 0.35) < 0.08)
    yield Artefact("fat and water opposed", [np.where(fat, -image, image)], fat)
    yield Artefact("fat and water at right angles", [np.where(fat, 1j * image, image)], fat)

    radius = np.min([np.hypot(y - a, x - b) / size for a, b, size in ((0.4, -0.3, 0.05), (-0.4, 0.3, 0.025))], 0)
    vessels, speed = radius < 1, (1 - radius**2).clip(0)
    yield Artefact("steady flow", [np.where(vessels, 1.3 * np.exp(3j * speed), 1) * image], vessels)
    pulse_shots = [np.where(vessels, 1.3 * np.exp(1j * peak * speed), 1) * image for peak in (2, 3, 1, 0.5)]
    yield Artefact("pulsing flow", pulse_shots, vessels)

    for name, size, strength in (("air", 0.08, 4), ("metal", 0.04, 60)):
        distance = np.hypot(y - 0.2, x + 0.3).clip(1e-6)
        field = strength * (size / distance) ** 3 * (3 * ((y - 0.2) / distance) ** 2 - 1) / 2
        yield Artefact(name, [image * (distance > size) * np.exp(1j * field)], distance < 0.25)

    shifts = [(0, 0), *rng.normal(scale=2.5, size=(SHOT_COUNT - 1, 2))]  # in thirds of a pixel
    yield Artefact("motion between shots", [ndimage.shift(image, shift, order=1) for shift in shifts], head)
    phase_ramps = [(0, 0, 0), *rng.normal(scale=0.3, size=(SHOT_COUNT - 1, 3))]
    yield Artefact("phase between shots", [image * np.exp(1j * (a + b * y + c * x)) for a, b, c in phase_ramps], head)


def simulate_kspace(
    shots: list[np.ndarray], coil_count: int, pattern: Pattern, snr: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the measured k-space (coil, y, x), with interleaved `shots`, and the true magnitude (y, x)."""
    band = (..., *(slice((fine - size) // 2, (fine + size) // 2) for fine, size in zip(FINE_SHAPE, SHAPE, strict=True)))
    shot_kspaces = [
        fft(shot * simulate_coil_maps(FINE_SHAPE, coil_count))[band] * SHAPE[0] / FINE_SHAPE[0] for shot in shots
    ]
    noise = np.random.default_rng(1).normal(size=(*shot_kspaces[0].shape, 2)) @ [1, 1j] / (snr * np.sqrt(2))
    kspace = np.zeros_like(noise)
    for index, line in enumerate(np.flatnonzero(pattern.embedded_lines(SHAPE[0]))):
        kspace[:, line] = shot_kspaces[index % len(shot_kspaces)][:, line] + noise[:, line]
    return kspace, np.linalg.norm(ifft(shot_kspaces[0]), axis=0)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--preset", default="balanced")
    parser.add_argument("--picture", help="write a montage of the ground truth and the default's images")
    options = parser.parse_args()
    print(f"{'':30}", *(f"{f'{n} coils {p.acceleration}x {p.fraction * 8:.0f}/8':>15}" for n, p, _ in SETUPS))
    max_ratio, columns = 0.0, []
    for artefact in generate_artefacts():
        near, cells, montage_tiles = ndimage.binary_dilation(artefact.region[::3, ::3], iterations=3), [], []
        for setup in SETUPS:
            kspace, truth = simulate_kspace(artefact.shots, *setup)
            head, images = ndimage.binary_fill_holes(truth > 0.2), []
            for method in ("zsdugp", "sense", "zero-fill"):
                settings = zsdugp.Settings(method=method, preset=options.preset)
                images.append(abs(zsdugp.reconstruct(kspace[None, :, None], settings=settings).image[0, 0]))
            errors = np.array([[np.linalg.norm((image - truth)[part]) for part in (head, near)] for image in images])
            ratios = errors[0] / errors[1:].min(0)
            max_ratio = max(max_ratio, *ratios)
            cells.append(f"{ratios[0]:9.2f} {ratios[1]:5.2f}")
            montage_tiles.append(images[0])
        columns.append(np.concatenate([truth, *montage_tiles]))
        print(f"{artefact.name:30}", *cells, flush=True)
    if options.picture:
        imsave(options.picture, np.concatenate(columns, 1), cmap="gray", vmin=0, vmax=1.2)
    print(f"worst: {max_ratio:.3f}")
    return 0 if max_ratio <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
