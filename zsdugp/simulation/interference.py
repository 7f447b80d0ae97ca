"""Electromagnetic interference, as an imaging coil and its sense coils receive it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_TAP_ENVELOPE = np.array([0.2, 1, 0.2])
_TONE_CYCLES_PER_SAMPLE = 0.11, 0.14  # at the start and at the end of the scan


def add_sense_channels(
    kspace: np.ndarray, amplitude: float, noise_std: float, sense_count: int = 3, seed: int = 0
) -> np.ndarray:
    """Return (channel, y, x): the coils of `kspace` (coil, y, x) with interference, and then the sense channels.

    A broadband source and a drifting tone reach every channel through their own filters, each with about `amplitude`.
    The coupling to the imaging coils changes after 60% of the lines. The sense channels have noise of `noise_std`.
    """
    generator, (coil_count, line_count, sample_count) = np.random.default_rng(seed), kspace.shape

    def draw_noise(*shape: int) -> np.ndarray:
        return generator.normal(size=(*shape, 2)) @ np.array([1, 1j]) / np.sqrt(2)

    times = np.arange(sample_count + len(_TAP_ENVELOPE) - 1)
    cycles = np.outer(np.linspace(*_TONE_CYCLES_PER_SAMPLE, line_count), times) + generator.random((line_count, 1))
    sources = np.stack([draw_noise(*cycles.shape), np.exp(2j * np.pi * cycles)])

    def receive_sources(channel_count: int) -> np.ndarray:
        taps = _TAP_ENVELOPE * np.exp(2j * np.pi * generator.random((channel_count, 2, len(_TAP_ENVELOPE))))
        return amplitude * np.einsum("syxt,cst->cyx", sliding_window_view(sources, len(_TAP_ENVELOPE), -1), taps)

    is_early = np.arange(line_count)[:, None] < 0.6 * line_count
    imaging = kspace + np.where(is_early, receive_sources(coil_count), receive_sources(coil_count))
    sense = receive_sources(sense_count) + noise_std * draw_noise(sense_count, line_count, sample_count)
    return np.concatenate([imaging, sense]).astype(np.complex64)
