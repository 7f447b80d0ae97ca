"""Detection of sense channels: those that lack the echo which every imaging coil has at the centre of k-space.

The tests run on probes. A probe is (channel, line, x): the lines of one slice that `select_probe_lines` selects.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zsdugp.emi.transfer import compute_reduction_db, subtract_interference


@dataclass(frozen=True)
class DetectionConstants:
    """Dimensionless unless a unit is given."""

    echo_line_count: int = 3  # nearest to the k-space centre; their median ignores a burst on one of them
    min_line_count: int = 12  # of a probe; fewer give no baseline
    max_line_count: int = 64
    window_count: int = 32  # the echo is sought in a window of this fraction of the readout
    min_window_size: int = 4  # samples
    template_window_count: int = 3  # the windows around the echo that are correlated with other channels
    # Of the echo's power over the baseline. Narrowband Gaussian noise exceeds it in a window with p < 1e-3.
    min_echo_ratio: float = 6.0
    # Of the coherence with the imaging coil's echo, over that of other lines. Noise exceeds it with p = exp(-12).
    min_coherence_ratio: float = 12.0
    # Elements of an array share noise too, with correlations of up to about 0.7, which explain this much.
    min_interference_db: float = 3.0
    # Channels without interference are a noisy array if their mean coherence ratio exceeds 1 by this many sigma.
    max_coherence_excess: float = 3.0
    max_tested_coil_count: int = 4  # imaging coils of an array in which interference is sought
    # If interference hides the echo: the most channels to try (published systems have up to 10 sense coils), and the
    # factor by which the echo of the best must exceed that of the second.
    max_searched_channel_count: int = 12
    min_hypothesis_ratio: float = 2.0


CONSTANTS = DetectionConstants()


def select_probe_lines(distances: np.ndarray) -> np.ndarray:
    """Return the indices of the lines with the least `distances` (line,) from the centre, then a sample of the rest."""
    order, count = np.argsort(distances, kind="stable"), CONSTANTS.echo_line_count
    return np.concatenate([order[:count], np.sort(order[count:])[:: len(order) // CONSTANTS.max_line_count + 1]])


def is_centre_sampled(distances: np.ndarray) -> bool:
    """Return whether the lines nearest to the centre are adjacent. Otherwise even an imaging coil may show no echo."""
    return bool((np.unique(distances.round(3)) <= 1).sum() > 1)


def detect_echoes(probe: np.ndarray) -> np.ndarray:
    """Return whether each channel of `probe` shows an echo. A probe with too few lines shows none."""
    return _compute_echo_ratios(probe).max(1) > CONSTANTS.min_echo_ratio


def find_sense_channels(probes: Sequence[np.ndarray]) -> tuple[int, ...]:
    """Return the channels that have MR signal in none of `probes`, if they belong to no receive array."""
    peak_ratios = np.array([_compute_echo_ratios(probe).max(1) for probe in probes])  # (probe, channel)
    has_echo = peak_ratios.max(0) > CONSTANTS.min_echo_ratio
    probe = _normalise_channels(probes[int(peak_ratios.max(1).argmax())])
    if has_echo.all() or not peak_ratios.any():
        return ()
    if has_echo.any():
        return _confirm_sense_channels(probe, has_echo)
    if len(probe) > CONSTANTS.max_searched_channel_count:
        return ()
    # The interference hides the echo, so each channel is tried as the imaging coil. A sense channel also gains an
    # echo from the subtraction of that coil, but a weaker one.
    hypotheses = np.eye(len(probe), dtype=bool)
    ratios = [_compute_echo_ratios(subtract_interference(probe[row], probe[~row])).max() for row in hypotheses]
    second, best = np.argsort(ratios)[-2:]
    is_unique = ratios[best] > CONSTANTS.min_hypothesis_ratio * ratios[second]
    return _confirm_sense_channels(probe, hypotheses[best]) if is_unique else ()


def _normalise_channels(probe: np.ndarray) -> np.ndarray:
    probe = np.nan_to_num(probe, posinf=0, neginf=0)
    return probe / abs(probe).max((1, 2), keepdims=True).clip(1e-30)


def _get_window_size(probe: np.ndarray) -> int:
    return min(probe.shape[-1], max(CONSTANTS.min_window_size, probe.shape[-1] // CONSTANTS.window_count))


def _compute_echo_ratios(probe: np.ndarray) -> np.ndarray:
    """Return (channel, window): the power of the central lines, over that of other lines and of their other windows."""
    if probe.shape[1] < CONSTANTS.min_line_count:
        return np.zeros((len(probe), 1))
    size, count = _get_window_size(probe), CONSTANTS.echo_line_count
    # Geometric means, so that impulsive interference does not resemble an echo.
    log_power = np.log(abs(_normalise_channels(probe)) ** 2 + 1e-20)
    log_power = sliding_window_view(log_power, size, -1).mean(-1)
    central, others = log_power[:, :count], log_power[:, count:]
    baseline = np.maximum(np.median(others, 1, keepdims=True), np.median(central, 2, keepdims=True))
    return np.exp(np.median(central - baseline, 1))


def _confirm_sense_channels(probe: np.ndarray, is_imaging: np.ndarray) -> tuple[int, ...]:
    """Return the other channels, less those that are coherent with the echo of the cancelled imaging channels."""
    if not probe[~is_imaging].any():
        return ()
    imaging = probe[is_imaging][: CONSTANTS.max_tested_coil_count]
    cancelled = subtract_interference(imaging, probe[~is_imaging])
    ratios = _compute_echo_ratios(cancelled)
    if ratios.max() <= CONSTANTS.min_echo_ratio:
        return ()
    count, coherence_ratios = CONSTANTS.echo_line_count, _compute_coherence_ratios(probe, cancelled, ratios)
    is_sense = ~is_imaging & (coherence_ratios < CONSTANTS.min_coherence_ratio)
    has_interference = compute_reduction_db(imaging[:, count:], cancelled[:, count:]) > CONSTANTS.min_interference_db
    excess = (coherence_ratios[~is_imaging].mean() - 1) * np.sqrt((~is_imaging).sum())
    is_single_coil = len(imaging) == 1 and excess < CONSTANTS.max_coherence_excess
    return tuple(np.flatnonzero(is_sense).tolist()) if has_interference or is_single_coil else ()


def _compute_coherence_ratios(probe: np.ndarray, cancelled: np.ndarray, echo_ratios: np.ndarray) -> np.ndarray:
    """Return (channel,): the coherence of the central lines with the best echo in `cancelled`, over other lines'."""
    channel, start = np.unravel_index(echo_ratios.argmax(), echo_ratios.shape)
    size, count = _get_window_size(probe), CONSTANTS.echo_line_count
    is_near = abs(np.arange(probe.shape[-1]) - start - size / 2) <= CONSTANTS.template_window_count * size / 2
    template, spectra = np.fft.fft(cancelled[channel, :count] * is_near), np.fft.fft(probe)
    # A matched filter, which discounts the frequencies and the lines that interference dominates.
    whitening = np.median(abs(spectra), 1, keepdims=True).clip(1e-10) ** -1
    spectra = spectra * whitening
    spectra /= np.linalg.norm(spectra, axis=-1, keepdims=True).clip(1e-10)
    patches = sliding_window_view(spectra * whitening, count, 1)  # (channel, first line, frequency, line)
    coherence = abs(np.einsum("cpfl,lf->cp", patches, template.conj())) ** 2
    return coherence[:, 0] / np.median(coherence[:, count:], 1).clip(1e-30) * np.log(2)
