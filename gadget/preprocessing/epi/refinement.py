"""The odd/even phase that navigators miss, estimated from the ghost that it leaves in an echo train's own image.

Within a small block of a ghost-free image, the coil vectors span one dimension for each aliased position with signal,
and none in the background. A ghost adds dimensions. The fit minimises their number, so it needs neither coil maps
nor a reference. Half of the phase belongs to the even echoes, and minus half to the odd ones.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class RefinementConstants:
    """Empirical."""

    # Exponents (x, y) of the phase polynomial. Eddy currents give the terms in x, and oblique slices those in y.
    exponents: tuple[tuple[int, int], ...] = ((0, 0), (1, 0), (2, 0), (3, 0), (0, 1), (1, 1), (0, 2))
    coefficient_std_rad: float = 0.2  # of the prior, at the edge of the FOV
    coil_count: int = 8  # virtual coils
    block_size: int = 6  # pixels a side: enough for a coil covariance, and small against the sensitivities
    min_matrix_size: int = 16
    padding_echo_count: int = 4  # keeps a shift along ky from wrapping between the ends of the train
    # A dimension counts half at this multiple of the power of the outer lines, which bounds that of the noise.
    threshold_factor: float = 2
    min_threshold: float = 1e-4  # of the mean power, for data without noise
    max_step_count: int = 16
    # In dimensions per block: what the fit and each further step must remove. Without a ghost, it removes under 0.003.
    min_rank_reduction: float = 0.01
    min_step_reduction: float = 5e-4
    max_pair_difference_rad: float = 1.0  # between a pixel and its ghost; it limits the noise gain to 14%


CONSTANTS = RefinementConstants()


def remove_residual_phase(projections: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Return `projections` (echo, coil, x), in the order of rising ky, without the phase of `coefficients` (term,)."""
    image = _transform_echoes(projections)
    phase = _make_basis(len(image), image.shape[2]) @ coefficients.astype(np.float32)
    return np.fft.fft(_unmix_ghost(image, phase), axis=0, norm="ortho")[: len(projections)]


def fit_residual_phase(projections: np.ndarray, initial: np.ndarray | None, is_aliased: bool) -> np.ndarray | None:
    """Return the coefficients for `remove_residual_phase`, or `initial` if that leaves no ghost above the noise.

    Args:
        projections: (echo, coil, x) of evenly spaced lines with alternating polarity, in the order of rising ky.
        initial: coefficients to start from. None stands for zeros.
        is_aliased: positions along y overlap, as with acceleration, so only the terms in x are fitted.
    """
    if min(projections.shape[::2]) < CONSTANTS.min_matrix_size or not projections.any():
        return initial
    image = _transform_echoes(_normalise_projections(projections))
    shift, basis = len(image) // 2, _make_basis(len(image), image.shape[2])
    is_fitted = np.array([not (is_aliased and y_exponent) for _, y_exponent in CONSTANTS.exponents])
    source_basis = _split_blocks(np.roll(basis, shift, 0).swapaxes(1, 2))[:, is_fitted]
    coefficients = np.zeros(len(is_fitted)) if initial is None else initial.copy()
    prior_precision, ranks = CONSTANTS.coefficient_std_rad**-2, []
    for _ in range(CONSTANTS.max_step_count):
        corrected = _unmix_ghost(image, basis @ coefficients.astype(np.float32))
        rank, scores, precisions = _linearise_rank(corrected, np.roll(corrected, shift, 0))
        ranks.append(rank)
        hessian = ((source_basis * precisions[:, None]) @ source_basis.swapaxes(1, 2)).sum(0, dtype=float)
        gradient = (source_basis * scores[:, None]).sum((0, 2)) - prior_precision * coefficients[is_fitted]
        step = np.linalg.solve(hessian + prior_precision * np.eye(len(hessian)), gradient)
        coefficients[is_fitted] += step
        if gradient @ step < CONSTANTS.min_step_reduction * scores.size:
            break
    return coefficients if ranks[0] - ranks[-1] > CONSTANTS.min_rank_reduction else initial


def _linearise_rank(image: np.ndarray, sources: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the mean soft rank of the blocks of `image` (y, coil, x), and its quadratic bound for each (block, pixel).

    A small phase p adds the ghost i * p / 2 * `sources`. Removing it lowers the rank by at least the mean of
    2 * p * score - p**2 * precision.
    """
    blocks, sources = _split_blocks(image), _split_blocks(sources)
    _, coil_count, pixel_count = blocks.shape
    covariance = blocks @ blocks.conj().swapaxes(1, 2) / pixel_count
    inverse = np.linalg.inv(covariance + np.eye(coil_count, dtype=np.float32))
    weighted = (inverse @ inverse @ sources).conj()
    rank = coil_count - float(np.trace(inverse, axis1=1, axis2=2).real.mean())
    return rank, (weighted * blocks).sum(1).imag / 2, (weighted * sources).sum(1).real / 4


def _normalise_projections(projections: np.ndarray) -> np.ndarray:
    """Return `projections` (echo, coil, x) in virtual coils, and in units of the threshold for signal."""
    projections = projections / abs(projections).max()
    rows = projections.swapaxes(0, 1).reshape(projections.shape[1], -1)
    projections = np.linalg.eigh(rows @ rows.conj().T)[1][:, -CONSTANTS.coil_count :].conj().T @ projections
    powers = np.square(abs(projections))
    outer_powers = powers[np.argsort(powers.sum((1, 2)))[: len(powers) // 4]]
    variance = np.median(outer_powers, (0, 2)).mean() / np.log(2)  # the power of Gaussian noise is exponential
    threshold = max(CONSTANTS.threshold_factor * variance, CONSTANTS.min_threshold * powers.mean())
    return projections / float(threshold) ** 0.5


def _transform_echoes(projections: np.ndarray) -> np.ndarray:
    """Return the image (y, coil, x) of `projections`, with y in FFT order and whole blocks in each half of the FOV."""
    period = 2 * CONSTANTS.block_size
    row_count = -(-(len(projections) + CONSTANTS.padding_echo_count) // period) * period
    return np.fft.ifft(projections, row_count, axis=0, norm="ortho").astype(np.complex64, copy=False)


@lru_cache(maxsize=8)
def _make_basis(row_count: int, column_count: int) -> np.ndarray:
    """Return the monomials (y, x, term), with y in FFT order and both coordinates from -1 to 1."""
    y, x = 2 * np.fft.fftfreq(row_count)[:, None], 2 * np.fft.fftshift(np.fft.fftfreq(column_count))
    return np.stack([x**x_power * y**y_power for x_power, y_power in CONSTANTS.exponents], -1).astype(np.float32)


def _unmix_ghost(image: np.ndarray, phase: np.ndarray) -> np.ndarray:
    """Invert the mixing of each pixel of `image` (y, coil, x) with the one half a FOV away, by `phase` (y, x)."""
    shift, limit = len(image) // 2, CONSTANTS.max_pair_difference_rad
    source_phase = np.roll(phase, shift, 0)
    difference = (source_phase - phase).clip(-limit, limit)
    half_angle = ((source_phase + phase + difference) / 4)[:, None]
    gain = 1 / np.cos(difference / 2)[:, None]
    return gain * np.cos(half_angle) * image - 1j * gain * np.sin(half_angle) * np.roll(image, shift, 0)


def _split_blocks(image: np.ndarray) -> np.ndarray:
    """Rearrange (y, channel, x) to (block, channel, pixel), without the outer columns that do not fill a block."""
    size, (row_count, channel_count, column_count) = CONSTANTS.block_size, image.shape
    start = column_count % size // 2
    columns = image[..., start : start + column_count // size * size]
    blocks = columns.reshape(row_count // size, size, channel_count, -1, size)
    return blocks.transpose(0, 3, 2, 1, 4).reshape(-1, channel_count, size * size)
