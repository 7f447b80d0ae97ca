"""A plane across the readout of a 3D-QALAS scan of the head phantom, received by a helmet array."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from zsdugp.config.qalas_protocol import PUBLISHED_PROTOCOL, TRAIN_COUNT
from zsdugp.operators.fourier import PLANE, crop_or_pad, to_image, to_kspace
from zsdugp.simulation.head import Tissue, make_coordinates, make_head_phantom, make_random_field
from zsdugp.simulation.patterns import make_variable_density_masks
from zsdugp.simulation.pulses import simulate_qalas_signals
from zsdugp.simulation.scanner import CoilNoise, flatten_bias_field

# The paper's scan.
SHAPE, COIL_COUNT, ACCELERATION, VOXEL_MM = (208, 176), 32, 16.3, 1.15
# T1 and T2 in ms, and the proton density, about as at 3 T.
_TISSUE_PROPERTIES = {
    Tissue.AIR: (1000, 50, 0),
    Tissue.SCALP: (1250, 45, 0.6),
    Tissue.FAT: (380, 85, 0.8),
    Tissue.BONE: (600, 30, 0.08),
    Tissue.MARROW: (550, 70, 0.35),
    Tissue.WHITE: (850, 65, 0.68),
    Tissue.NUCLEI: (1150, 62, 0.76),
    Tissue.CORTEX: (1400, 85, 0.82),
    Tissue.FLUID: (4000, 1200, 1),
    Tissue.LARGE_LESION: (1700, 170, 0.9),
    Tissue.SMALL_LESION: (1300, 120, 0.8),
}
_HELMET_RADIUS = 1.3  # half FOVs


@dataclass(frozen=True)
class QalasPlane:
    """A simulated plane. `tissue`, `t1_ms` and `t2_ms` are the ground truth (y, x) at the centre of each pixel."""

    kspace: np.ndarray  # (contrast, coil, y, x), fully sampled
    clean_kspace: np.ndarray  # `kspace` without noise
    noise: np.ndarray  # (coil, sample): a noise scan
    tissue: np.ndarray
    t1_ms: np.ndarray
    t2_ms: np.ndarray

    @cached_property
    def truth(self) -> np.ndarray:
        """The noise-free root-sum-of-squares images (contrast, y, x)."""
        return np.linalg.norm(to_image(torch.from_numpy(self.clean_kspace), PLANE).numpy(), axis=1)

    def compute_nrmse(self, images: np.ndarray) -> float:
        """Return the magnitude NRMSE of `images` (contrast, y, x) inside the head, with no scale fitted."""
        in_head = self.tissue != Tissue.AIR
        error = abs(images) - self.truth
        return float(np.linalg.norm(error[:, in_head]) / np.linalg.norm(self.truth[:, in_head]))

    def compute_medians(self, t1_ms: np.ndarray, t2_ms: np.ndarray) -> dict[str, dict[str, float]]:
        """Return the medians of the maps `t1_ms` and `t2_ms` (y, x) and of the ground truth, for each brain tissue.

        The partial-volume pixels at a tissue's border are included.
        """
        names = {Tissue.WHITE: "white", Tissue.CORTEX: "cortical grey", Tissue.NUCLEI: "deep grey"}
        regions = {name: self.tissue == tissue for tissue, name in names.items()}
        return {
            f"{name} in {matter} matter": {
                "found": float(np.median(estimated_ms[region])),
                "true": float(np.median(true_ms[region])),
            }
            for name, estimated_ms, true_ms in (("T1", t1_ms, self.t1_ms), ("T2", t2_ms, self.t2_ms))
            for matter, region in regions.items()
        }


def paper_masks(shape: tuple[int, int] = SHAPE, acceleration: float = ACCELERATION) -> np.ndarray:
    """Return the paper's variable-density masks (contrast, y, x), for a `shape` (y, x) and an `acceleration`."""
    return make_variable_density_masks(shape, TRAIN_COUNT, acceleration)


def simulate_qalas_plane(
    shape: tuple[int, int] = SHAPE, n_coils: int = COIL_COUNT, snr: float = 40, seed: int = 0, height: float = 0
) -> QalasPlane:
    """Return a fully sampled plane of a scan with the published protocol.

    Args:
        shape: the matrix size (y, x).
        n_coils: the number of coils.
        snr: approximately that of white matter in the last contrast, if fully sampled.
        seed: of the anatomy and the noise.
        height: the position along the readout, in half FOVs. The head spans -0.9 to 0.9. Each height has
            independent anatomy, and the same coil array.
    """
    rng = np.random.default_rng([seed, round(1000 * (height + 1))])
    # Simulating at twice the resolution and cropping k-space gives Gibbs ringing and partial volume effects.
    fine_shape = 2 * shape[0], 2 * shape[1]
    head = make_head_phantom(fine_shape, rng, max(1 - (height / 0.9) ** 2, 1e-6) ** 0.5)
    t1_ms, t2_ms, density = np.array([_TISSUE_PROPERTIES[tissue] for tissue in Tissue]).T[:, head.tissue]
    t1_ms, t2_ms = (
        times * np.exp(sum(0.025 * make_random_field(fine_shape, cycle_count, rng) for cycle_count in (5, 16, 40)))
        for times in (t1_ms, t2_ms)
    )
    efficiency = 0.9 + 0.02 * make_random_field(fine_shape, 2, rng)
    in_head, images = density > 0, np.zeros((TRAIN_COUNT, *fine_shape))
    images[:, in_head] = simulate_qalas_signals(PUBLISHED_PROTOCOL, t1_ms[in_head], t2_ms[in_head], efficiency[in_head])
    white_t1, white_t2, white_density = map(np.array, _TISSUE_PROPERTIES[Tissue.WHITE])
    white_signal = white_density * simulate_qalas_signals(PUBLISHED_PROTOCOL, white_t1, white_t2, 0.9)[-1]
    images = (images * (density * head.texture / white_signal * np.exp(1j * head.phase))).astype(np.complex64)

    maps = simulate_helmet_maps(fine_shape, n_coils, height)
    fine_kspaces = (to_kspace(torch.from_numpy(image * maps), PLANE) for image in images)
    clean = np.array([crop_or_pad(kspace, shape).numpy() for kspace in fine_kspaces]) / 2
    noise = CoilNoise(n_coils, snr, np.random.default_rng(seed))
    kspace = clean + np.stack([noise.draw_samples(rng, *shape) for _ in clean])
    tissue, t1_ms, t2_ms = (array[::2, ::2] for array in (head.tissue, t1_ms, t2_ms))
    return QalasPlane(kspace, clean, noise.draw_noise_scan(rng), tissue, t1_ms, t2_ms)


def simulate_helmet_maps(shape: tuple[int, int], coil_count: int, height: float) -> np.ndarray:
    """Return sensitivities (`coil_count`, *`shape`) in the plane at `height`, in half FOVs.

    The coils are small loops, distributed evenly over a sphere that is open at the neck.
    """
    y, x = (coordinate.astype(np.float32) for coordinate in make_coordinates(shape))
    index = (np.arange(coil_count, dtype=np.float32) + 0.5)[:, None, None]
    normal_z, angle = 1 - 1.6 * index / coil_count, np.float32(np.pi * (3 - np.sqrt(5))) * index
    normal = np.sqrt(1 - normal_z**2) * np.cos(angle), np.sqrt(1 - normal_z**2) * np.sin(angle), normal_z
    offsets = [point - _HELMET_RADIUS * direction for point, direction in zip((x, y, height), normal, strict=True)]
    # A dipole field, regularised by the size of the loop.
    squared_distance = sum(offset**2 for offset in offsets) + 0.15
    radial = 3 * sum(offset * direction for offset, direction in zip(offsets, normal, strict=True)) / squared_distance
    maps = ((radial * offsets[0] - normal[0]) - 1j * (radial * offsets[1] - normal[1])) / squared_distance**1.5
    return flatten_bias_field(maps).astype(np.complex64)


def simulate_qalas_lines(
    masks: np.ndarray, heights: Iterable[float], coil_count: int = COIL_COUNT
) -> tuple[np.ndarray, np.ndarray]:
    """Return the readouts (line, coil, x) of a volume, and a noise scan (coil, sample).

    `masks` (contrast, z, y) selects the lines. The volume has `coil_count` coils, and a plane at each of `heights`,
    which are in half FOVs along x.
    """
    profiles = []
    for height in heights:
        plane = simulate_qalas_plane(masks.shape[1:], coil_count, height=height)
        profiles.append(np.moveaxis(plane.kspace, 1, -1)[masks])
    return to_kspace(torch.from_numpy(np.stack(profiles, -1)), (-1,)).numpy(), plane.noise
