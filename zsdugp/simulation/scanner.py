"""Scans of the simulated head: by a ring of receive coils with correlated noise, or by one coil at low field."""

from dataclasses import dataclass

import numpy as np
import torch

from zsdugp.operators.fourier import PLANE, crop_or_pad, to_kspace
from zsdugp.simulation.head import make_coordinates, simulate_head


@dataclass(frozen=True)
class ScannerConstants:
    """Arbitrary properties of the simulated scanners."""

    noise_sample_count: int = 2048  # of a noise scan
    # Artefacts of the low-field scan.
    log_decay: float = 0.7  # the rise in log signal from the centre to the high ky edge
    echo_delay: int = 3  # samples along the readout
    spike_amplitude: float = 100  # noise standard deviations
    interference_amplitude: float = 0.3  # noise standard deviations


CONSTANTS = ScannerConstants()


@dataclass(frozen=True)
class SimulatedScan:
    """A fully sampled slice, as complex64."""

    kspace: np.ndarray  # (coil, y, x)
    clean_kspace: np.ndarray  # `kspace` without noise
    noise: np.ndarray  # (coil, sample): a noise scan


class CoilNoise:
    """Noise of about 1 / `snr` in each of `coil_count` coils, with gains from `rng` and correlated neighbours."""

    def __init__(self, coil_count: int, snr: float, rng: np.random.Generator) -> None:
        indices = np.arange(coil_count)
        ring_distance = np.minimum((indices[:, None] - indices) % coil_count, (indices - indices[:, None]) % coil_count)
        gains = rng.uniform(0.8, 1.2, coil_count) * np.exp(2j * np.pi * rng.random(coil_count))
        self._colouring = gains[:, None] * np.linalg.cholesky(0.3**ring_distance) / snr

    def draw_samples(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Return complex64 noise (coil, *`shape`) from `rng`."""
        white = rng.normal(size=(len(self._colouring), *shape, 2)) @ np.array([1, 1j]) / np.sqrt(2)
        return np.tensordot(self._colouring, white, 1).astype(np.complex64)

    def draw_noise_scan(self, rng: np.random.Generator) -> np.ndarray:
        """Return a noise scan (coil, sample) from `rng`."""
        return self.draw_samples(rng, CONSTANTS.noise_sample_count)


def simulate_scan(shape: tuple[int, int], n_coils: int, snr: float = 40, seed: int = 0) -> SimulatedScan:
    """Return a fully sampled T1-weighted slice of the head phantom, received by a ring of coils.

    Args:
        shape: the matrix size (y, x).
        n_coils: the number of coils.
        snr: of the brightest tissue in the fully sampled image.
        seed: of the anatomy and the noise.
    """
    rng = np.random.default_rng(seed)
    # Simulating at twice the resolution and cropping k-space gives Gibbs ringing.
    fine_shape = 2 * shape[0], 2 * shape[1]
    coil_images = (simulate_head(fine_shape, rng) * simulate_coil_maps(fine_shape, n_coils)).astype(np.complex64)
    clean = crop_or_pad(to_kspace(torch.from_numpy(coil_images), PLANE), shape).numpy() / 2

    noise = CoilNoise(n_coils, snr, rng)
    return SimulatedScan(clean + noise.draw_samples(rng, *shape), clean, noise.draw_noise_scan(rng))


def simulate_low_field_scan(shape: tuple[int, int], snr: float = 10, seed: int = 0) -> SimulatedScan:
    """Return an unshielded single-coil scan with decay along ky, an echo delay, a spike and narrowband interference.

    `shape`, `snr` and `seed` are as in `simulate_scan`.
    """
    scan, (line_count, sample_count) = simulate_scan(shape, 1, snr, seed), shape
    rng = np.random.default_rng(seed)
    decay = np.exp(CONSTANTS.log_decay * make_coordinates(shape)[0]).astype(np.float32)
    clean = np.roll(scan.clean_kspace * decay, CONSTANTS.echo_delay, -1)
    kspace = clean + (scan.kspace - scan.clean_kspace)
    kspace[0, 3 * line_count // 4, sample_count // 3] += CONSTANTS.spike_amplitude / snr
    interference = np.exp(2j * np.pi * (rng.random((line_count, 1)) + np.arange(sample_count) * 0.44))
    kspace += (CONSTANTS.interference_amplitude / snr * interference).astype(np.complex64)
    return SimulatedScan(kspace, clean, scan.noise)


def simulate_coil_maps(shape: tuple[int, int], coil_count: int) -> np.ndarray:
    """Return sensitivities (`coil_count`, *`shape`), with a root sum of squares of about 1. One coil is uniform."""
    if coil_count == 1:
        return np.ones((1, *shape), complex)
    y, x = make_coordinates(shape)
    angles = 2 * np.pi * (np.arange(coil_count)[:, None, None] + 0.3) / coil_count
    # In the plane, a loop is two wires with opposite currents.
    wires = [1 / (x + 1j * y - 1.6 * np.exp(1j * (angles + side))) for side in (-0.3, 0.3)]
    return flatten_bias_field(wires[0] - wires[1])


def flatten_bias_field(maps: np.ndarray) -> np.ndarray:
    """Return `maps` (coil, y, x) with most of their bias field removed, as by a scanner's intensity normalisation."""
    rss = np.linalg.norm(maps, axis=0)
    return maps / rss * (rss / rss.min()) ** 0.1
