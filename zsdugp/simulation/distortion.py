"""B0 distortion, simulated as the exact sum over pixels and so independently of its correction."""

import numpy as np


def simulate_halbach_field(shape: tuple[int, int], peak_hz: float) -> np.ndarray:
    """Return an asymmetric off-resonance (y, x) of `shape`, which reaches `peak_hz` at 0.8 of the FOV's radius."""
    y, x = np.meshgrid(*((np.arange(size) - size // 2) / (0.4 * size) for size in shape), indexing="ij")
    field = 0.5 * (x**2 - y**2) + 0.4 * x * y + 0.3 * y + 0.2 * x + 0.15 * x * (x**2 - 3 * y**2) - 0.1
    return field * peak_hz / abs(field[np.hypot(y, x) <= 1]).max()


def encode_off_resonance(
    image: np.ndarray, b0_hz: np.ndarray, pixel_bandwidth_hz: float, shift_us: float = 0
) -> np.ndarray:
    """Return the centred k-space (y, x) of `image` (y, x) in the field `b0_hz`, with the readout `shift_us` late."""
    offsets = np.arange(width := image.shape[1]) - width // 2
    image = image * np.exp(-2j * np.pi * b0_hz * shift_us * 1e-6) / np.sqrt(width)
    rows = [
        np.exp(-2j * np.pi / width * np.outer(offsets, offsets + row_hz / pixel_bandwidth_hz)) @ row
        for row, row_hz in zip(image, b0_hz, strict=True)
    ]
    return np.fft.fftshift(np.fft.fft(np.fft.ifftshift(rows, 0), axis=0, norm="ortho"), 0).astype(np.complex64)
