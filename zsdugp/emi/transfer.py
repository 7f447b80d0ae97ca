"""The transfer from sense channels to an imaging channel: a filter along the readout, constant within segments.

The fit is weighted least squares over (line, frequency). Each weight is the inverse of the local residual power, so
samples with MR signal barely count. Taps and segments are added only where they lower the expected prediction error.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d


@dataclass(frozen=True)
class TransferConstants:
    """Dimensionless unless a unit is given."""

    tap_radii: tuple[int, ...] = (0, 1, 3, 7, 15)  # samples; EDITER's is 7
    # The decrease of the weighted squared error that one more coefficient must give. Noise alone gives 1, and the
    # prediction error breaks even at 2 (Akaike's criterion).
    min_gain_per_coefficient: float = 2.0
    min_samples_per_coefficient: int = 10  # bounds the fraction of noise that a segment's fit absorbs
    weight_window: int = 15  # frequency bins over which the residual power is averaged
    pass_count: int = 2  # of reweighting
    split_candidate_count: int = 8  # in each round of the coarse-to-fine search for a change
    max_block_count: int = 512  # longer scans are segmented in blocks of lines
    ridge: float = 1e-6  # relative to the diagonal of the normal equations; single precision needs it


CONSTANTS = TransferConstants()


def subtract_interference(imaging: np.ndarray, sense: np.ndarray) -> np.ndarray:
    """Return `imaging` less the part that `sense` predicts. Both are complex (channel, line, x), in time order.

    Samples that are zero were not acquired, and stay zero.
    """
    finite_imaging, sense = (np.nan_to_num(array, posinf=0, neginf=0) for array in (imaging, sense))
    return imaging - np.stack([_predict_interference(channel, sense) for channel in finite_imaging]) * (imaging != 0)


def compute_reduction_db(before: np.ndarray, after: np.ndarray) -> float:
    """Return the power of noise and removed interference over that of the noise alone, from (channel, line, x).

    The noise is estimated from the lower quartile of the spectra of `after`, which hardly depends on the MR signal.
    """
    removed, remaining = (np.nan_to_num(array.astype(complex), posinf=0, neginf=0) for array in (before - after, after))
    noise_power = np.quantile(abs(fft.fft(remaining, norm="ortho")) ** 2, 0.25) / -np.log(0.75)
    return float(10 * np.log10(1 + np.mean(abs(removed) ** 2) / noise_power)) if noise_power else 0.0


def _predict_interference(imaging: np.ndarray, sense: np.ndarray) -> np.ndarray:
    """Return the interference (line, x) in `imaging` (line, x)."""
    sample_count = imaging.shape[1]
    radii = [radius for radius in CONSTANTS.tap_radii if 4 * radius < sample_count]
    size = fft.next_fast_len(sample_count + radii[-1])  # zero padding makes the convolution linear
    scale = np.abs(imaging).max() or 1
    sense = sense / np.abs(sense).max((1, 2), keepdims=True).clip(1e-30)
    target, spectra = fft.fft(imaging / scale, size), fft.fft(sense, size)
    lags = np.arange(-2 * radii[-1], 2 * radii[-1] + 1)
    phases = np.exp(2j * np.pi / size * np.outer(np.arange(size), lags)).astype(np.complex64)  # (frequency, lag)
    predicted = np.zeros_like(target)
    for _ in range(CONSTANTS.pass_count):
        equations = _NormalEquations(target, spectra, _compute_weights(target - predicted), phases, sample_count)
        for start, stop in pairwise(equations.find_segments(radii)):
            taps = equations.select_taps(start, stop, radii)[1]
            response = taps @ phases[:, abs(lags) <= taps.shape[1] // 2].conj().T
            lines = slice(start * equations.block_size, stop * equations.block_size)
            predicted[lines] = np.einsum("cf,clf->lf", response, spectra[:, lines])
    return fft.ifft(predicted)[:, :sample_count] * scale


def _compute_weights(residual: np.ndarray) -> np.ndarray:
    """Return the inverse local power of `residual` (line, frequency). Chance minima are raised to the lines' median."""
    power = uniform_filter1d(abs(residual) ** 2, CONSTANTS.weight_window, mode="wrap")
    return 1 / np.maximum(power, np.median(power, 0)).clip(1e-10 * power.max() + 1e-30)


class _NormalEquations:
    """Weighted correlations by lag, accumulated over blocks of lines, so that any segment's fit is one small solve."""

    def __init__(
        self, target: np.ndarray, spectra: np.ndarray, weights: np.ndarray, phases: np.ndarray, sample_count: int
    ) -> None:
        self.block_size = -(-len(target) // CONSTANTS.max_block_count)
        self._block_sample_count, self._max_lag = self.block_size * sample_count, phases.shape[1] // 2
        starts, channels = np.arange(0, len(target), self.block_size), [*spectra, target]
        self._sums = np.zeros((len(starts) + 1, len(spectra), len(channels), phases.shape[1]), complex)
        for row, spectrum in enumerate(spectra):
            weighted = spectrum.conj() * weights
            for column in range(row, len(channels)):
                product = weighted * channels[column]
                correlation = (np.add.reduceat(product, starts) if self.block_size > 1 else product) @ phases
                self._sums[1:, row, column] = correlation.cumsum(0, dtype=complex)
                if row < column < len(spectra):
                    self._sums[:, column, row] = self._sums[:, row, column, ::-1].conj()

    def fit_taps(self, start: int, stop: int, radius: int) -> tuple[float, np.ndarray]:
        """Return the penalised gain and the taps (channel, tap) of the blocks from `start` to `stop`."""
        sums, offsets = self._sums[stop] - self._sums[start], np.arange(-radius, radius + 1)
        rhs = sums[:, -1, self._max_lag + offsets]
        if (stop - start) * self._block_sample_count < CONSTANTS.min_samples_per_coefficient * rhs.size:
            return 0, np.zeros_like(rhs)
        matrix = sums[:, :-1, self._max_lag + offsets[:, None] - offsets].swapaxes(1, 2).reshape(rhs.size, -1)
        matrix += np.diag(CONSTANTS.ridge * matrix.diagonal().real + 1e-30)
        taps = np.linalg.solve(matrix, rhs.ravel()).reshape(rhs.shape)
        return np.vdot(rhs, taps).real - CONSTANTS.min_gain_per_coefficient * rhs.size, taps

    def select_taps(self, start: int, stop: int, radii: list[int]) -> tuple[float, np.ndarray]:
        """Return the best `fit_taps` among `radii`, or zero taps if none has a positive gain."""
        fits = [(0.0, np.zeros((self._sums.shape[1], 1))), *(self.fit_taps(start, stop, radius) for radius in radii)]
        return max(fits, key=lambda fit: fit[0])

    def find_segments(self, radii: list[int], start: int = 0, stop: int | None = None) -> list[int]:
        """Return the block indices that bound the segments, by binary segmentation."""
        stop = len(self._sums) - 1 if stop is None else stop
        if stop - start < 2:
            return [start, stop]
        split = self._find_split(start, stop, radii[min(2, len(radii) - 1)])
        whole, first, second = (
            self.select_taps(*pair, radii)[0] for pair in ((start, stop), (start, split), (split, stop))
        )
        if first + second <= whole:
            return [start, stop]
        return self.find_segments(radii, start, split)[:-1] + self.find_segments(radii, split, stop)

    def _find_split(self, start: int, stop: int, radius: int) -> int:
        low, high = start, stop
        while True:
            step = -(-(high - low) // CONSTANTS.split_candidate_count)
            split = max(
                range(low + step, high, step),
                key=lambda index: self.fit_taps(start, index, radius)[0] + self.fit_taps(index, stop, radius)[0],
            )
            if step == 1:
                return split
            low, high = split - step, min(split + step, stop)
