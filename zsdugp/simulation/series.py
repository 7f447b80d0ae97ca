"""Series of images of the simulated head: diffusion with the phase of motion, and fMRI with a small activation."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from zsdugp.operators.fourier import PLANE, crop_or_pad, get_offsets, to_image, to_kspace
from zsdugp.simulation.head import Tissue, make_coordinates, make_head_phantom, make_random_field
from zsdugp.simulation.scanner import simulate_coil_maps


@dataclass(frozen=True)
class SeriesConstants:
    """Typical values at 3 T with fat suppression. The first three are indexed by `Tissue`."""

    spin_echo_signals: tuple[float, ...] = (0, 0.2, 0.1, 0, 0.05, 1, 1.1, 1.35, 2.8, 1.8, 1.6)
    gradient_echo_signals: tuple[float, ...] = (0, 0.25, 0.1, 0, 0.05, 1, 1.05, 1.25, 1.6, 1.4, 1.3)
    # In 1e-3 mm^2/s. The small lesion is an acute infarct.
    diffusivities: tuple[float, ...] = (0, 1.2, 0.1, 0, 0.3, 0.72, 0.75, 0.85, 3, 1.4, 0.4)
    tract_anisotropies: tuple[float, ...] = (0.7, 0.4, 0.55)  # FA
    line_decay: float = 0.008  # of tissue, from one line to the next: an echo spacing of 0.64 ms over a T2 of 80 ms
    head_size: float = 0.92  # of the FOV
    # Standard deviations at b = 1000 s/mm^2: of the echo shift by rotation in samples, and of two phases in radians.
    echo_shift: float = 3
    smooth_phase: float = 0.5
    pulsation_phase: float = 1.5
    block_length: int = 5  # repetitions of fMRI


CONSTANTS = SeriesConstants()


@dataclass(frozen=True)
class SimulatedSeries:
    """Fully sampled volumes of one slice, without noise."""

    kspace: np.ndarray  # complex64 (volume, coil, y, x)
    truth: np.ndarray  # (volume, y, x): the magnitude without the phase of motion
    tissue: np.ndarray  # (y, x): values of `Tissue`, and -1 where a pixel holds several

    @property
    def brain_mask(self) -> np.ndarray:
        """Boolean (y, x): the brain and its fluid, with the borders between its tissues."""
        return ndimage.binary_closing(self.tissue >= Tissue.WHITE, iterations=2)

    def get_noise_std(self, snr: float) -> float:
        """Return the complex noise for an `snr` of white matter in the first volume, over the real part's noise."""
        return math.sqrt(2) * float(self.truth[0, self.tissue == Tissue.WHITE].mean()) / snr


def make_diffusion_table(direction_count: int, b_value: float = 1000) -> tuple[np.ndarray, np.ndarray]:
    """Return b-values (volume,) in s/mm^2 and vectors (volume, xyz): b = 0, then `direction_count` at `b_value`."""
    index = np.arange(direction_count)
    z, angle = (index + 0.5) / direction_count, index * np.pi * (3 - np.sqrt(5))  # a spiral over a hemisphere
    directions = np.stack([np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z], 1)
    return np.r_[0, np.full(direction_count, b_value)], np.vstack([np.zeros(3), directions])


def simulate_diffusion(
    shape: tuple[int, int], coil_count: int, b_values: np.ndarray, directions: np.ndarray, seed: int = 0
) -> SimulatedSeries:
    """Return one shot per volume, each with the echo shift of a rotation and the rough phase of pulsation.

    Args:
        shape: the matrix (y, x).
        coil_count: of the receive array.
        b_values: (volume,), in s/mm^2.
        directions: unit vectors (volume, xyz).
        seed: of the anatomy and the motion.
    """
    rng, fine_shape = np.random.default_rng(seed), (2 * shape[0], 2 * shape[1])
    head, (y, x) = make_head_phantom(fine_shape, rng, CONSTANTS.head_size), make_coordinates(fine_shape)
    tensors, maps = _make_tensors(head.tissue, rng), simulate_coil_maps(fine_shape, coil_count).astype(np.complex64)
    unweighted = np.take(CONSTANTS.spin_echo_signals, head.tissue) * head.texture * np.exp(0.5j * head.phase)
    is_fluid, decay = head.tissue == Tissue.FLUID, torch.exp(-CONSTANTS.line_decay * get_offsets(shape[0]))[:, None]

    def acquire_train(image: np.ndarray) -> torch.Tensor:
        return _encode_image(image * is_fluid, maps) + decay * _encode_image(image * ~is_fluid, maps)

    kspace, truth = [], []
    for b_value, direction in zip(b_values, directions, strict=True):
        image = unweighted * np.exp(-b_value * (tensors @ direction @ direction))
        pulsation = np.exp(-(x**2 + y**2) / 0.06) * (rng.normal() + 0.5 * make_random_field(fine_shape, 6, rng))
        phase = np.pi * CONSTANTS.echo_shift * (rng.normal() * y + rng.normal() * x) + rng.uniform(-np.pi, np.pi)
        phase += CONSTANTS.smooth_phase * make_random_field(fine_shape, 2, rng) + CONSTANTS.pulsation_phase * pulsation
        kspace.append(acquire_train(image * np.exp(1j * np.sqrt(b_value / 1000) * phase)))
        truth.append(to_image(acquire_train(image), PLANE).norm(dim=0))
    return SimulatedSeries(np.stack(kspace), np.stack(truth), _downsample_tissue(head.tissue))


def simulate_fmri(
    shape: tuple[int, int], coil_count: int, repetition_count: int, activation: float = 0.02, seed: int = 0
) -> tuple[SimulatedSeries, np.ndarray]:
    """Return a series, and the mask (volume, y, x) of the 3x3 pixels that are active in every second block.

    `activation` is their relative signal change. Breathing changes the phase of each of the `repetition_count`
    volumes. The other arguments are those of `simulate_diffusion`.
    """
    rng, fine_shape = np.random.default_rng(seed), (2 * shape[0], 2 * shape[1])
    head = make_head_phantom(fine_shape, rng, CONSTANTS.head_size)
    image = np.take(CONSTANTS.gradient_echo_signals, head.tissue) * head.texture * np.exp(1j * head.phase)
    coil_images = to_image(_encode_image(image, simulate_coil_maps(fine_shape, coil_count)), PLANE)

    # The activation is defined on the scan's grid, so that it has no partial volume.
    is_active, index = np.zeros((repetition_count, *shape), bool), np.arange(repetition_count)
    row, column = round(0.65 * shape[0]), round(0.33 * shape[1])
    is_active[index // CONSTANTS.block_length % 2 == 1, row : row + 3, column : column + 3] = True
    gain = 1 + activation * is_active
    phase = np.sin(1.3 * index)[:, None, None] * (0.1 + 0.05 * make_coordinates(shape)[0])
    kspace = to_kspace(torch.tensor(gain * np.exp(1j * phase), dtype=torch.complex64)[:, None] * coil_images, PLANE)
    truth = coil_images.norm(dim=0).numpy() * gain
    return SimulatedSeries(kspace.numpy(), truth, _downsample_tissue(head.tissue)), is_active


def _make_tensors(tissue: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return prolate tensors (y, x, xyz, xyz) in mm^2/s. White matter has three curved tracts with sharp borders."""
    shape = tissue.shape[0], tissue.shape[1]
    fields = np.stack([make_random_field(shape, 3, rng) for _ in range(13)], -1)
    tract = np.eye(3)[fields[..., :3].argmax(-1)]
    axis = np.einsum("yxt,yxti->yxi", tract, np.eye(3) + 0.35 * fields[..., 3:12].reshape(*shape, 3, 3))
    axis /= np.linalg.norm(axis, axis=-1, keepdims=True)
    white_anisotropy = (tract @ CONSTANTS.tract_anisotropies + 0.1 * fields[..., 12]).clip(0.2, 0.9)
    anisotropy = np.where(tissue == Tissue.WHITE, white_anisotropy, 0.15 * (tissue != Tissue.FLUID))
    # The eigenvalues are the mean diffusivity times 1 + 2 excess, 1 - excess and 1 - excess.
    excess = (anisotropy / np.sqrt(3 - 2 * anisotropy**2))[..., None, None]
    normalised = (1 - excess) * np.eye(3) + 3 * excess * axis[..., None] * axis[..., None, :]
    return 1e-3 * np.take(CONSTANTS.diffusivities, tissue)[..., None, None] * normalised


def _encode_image(image: np.ndarray, maps: np.ndarray) -> torch.Tensor:
    """Return the central half (coil, y, x) of the k-space of `image`, so that edges ring as on a scanner."""
    coil_images = torch.from_numpy(image).to(torch.complex64) * torch.from_numpy(maps).to(torch.complex64)
    return crop_or_pad(to_kspace(coil_images, PLANE), [size // 2 for size in image.shape]) / 2


def _downsample_tissue(tissue: np.ndarray) -> np.ndarray:
    neighbours = [np.roll(tissue, shift, axis) for shift in (-1, 1) for axis in (0, 1)]
    return np.where((tissue == neighbours).all(0), tissue, -1)[::2, ::2]
