"""The odd/even phase and the resonance frequency, from echoes without phase encoding."""

from typing import NamedTuple

import numpy as np

from gadget.preprocessing.epi.regridding import to_lines, to_projections

_SLOPE_SEARCH_OVERSAMPLING = 8
_NEWTON_STEP_COUNT = 3
# A frequency change is removed if it is this many standard errors from 0.
_MIN_DRIFT_SIGNIFICANCE = 3
# One orientation of the reversed echoes must leave less than this fraction of the other's mismatch.
_MAX_MISMATCH_RATIO = 0.25
# Exponents (x, kx) of the phase that the linear fit leaves. A term with the first power of x is a shift along kx.
_READOUT_ERROR_EXPONENTS = (*((x, kx) for x in range(2) for kx in range(5)), (2, 0), (3, 0))
_READOUT_ERROR_STD_RAD = 0.3  # of the prior of each coefficient, at the edges of the FOV and of k-space
# Of the largest kx. Beyond it, a delay leaves one polarity without samples.
_MAX_FITTED_KX = 0.95
_MAX_FITTED_ECHO_COUNT = 32  # bounds the time of the fit to a reference train


class NavigatorFit(NamedTuple):
    """What one train of navigators measures."""

    odd_even_phase: np.ndarray  # (x,) in rad: of forward echoes minus reversed ones
    evolution: np.ndarray | None  # (coil, x): the product of echoes two apart; None with fewer than three echoes


def fit_navigators(projections: np.ndarray, polarities: np.ndarray) -> NavigatorFit:
    """Fit navigator `projections` (echo, coil, x), in time order, with both `polarities` (echo,) of 1 and -1."""
    is_forward = polarities > 0
    if not _is_alternating(polarities):
        product = projections[is_forward].mean(0) * projections[~is_forward].mean(0).conj()
        return NavigatorFit(_fit_linear_phase(product.sum(0)), None)
    # Off-resonance adds the same phase from each echo to the next, so it cancels in the mean of an echo's neighbours.
    products = (projections[1:-1] * (projections[:-2] + projections[2:]).conj()).sum(1)
    product = np.where(is_forward[1:-1, None], products, products.conj()).sum(0)
    return NavigatorFit(_fit_linear_phase(product), (projections[2:] * projections[:-2].conj()).sum(0))


def fit_readout_error(projections: np.ndarray, polarities: np.ndarray) -> np.ndarray | None:
    """Return the matrix (x, x) that maps a projection to its remaining difference between forward and reversed echoes.

    Off-resonance during a readout gives a phase that varies with kx, and a gradient that lags on its ramps gives a
    shift that does. Both leave ghosts of edges. Eddy currents add higher orders in x.

    Args:
        projections: (echo, coil, x) of navigators in time order, without their linear odd/even phase.
        polarities: (echo,). The result is None unless there are three or more that alternate.
    """
    if not _is_alternating(polarities):
        return None
    polarities = polarities[:_MAX_FITTED_ECHO_COUNT]
    projections = projections[: len(polarities)].astype(complex) / abs(projections).max()
    inner, outer = projections[1:-1], (projections[:-2] + projections[2:]) / 2
    size = projections.shape[2]
    coordinates = (np.arange(size) - size // 2) * 2 / size  # from -1 to 1, along x and along kx
    x_exponents, kx_exponents = np.transpose(_READOUT_ERROR_EXPONENTS)
    kx_terms, is_fitted = coordinates ** kx_exponents[:, None], abs(coordinates) < _MAX_FITTED_KX

    def compute_derivatives(rows: np.ndarray) -> np.ndarray:
        """Return the change (term, row, kx) of the lines of `rows` (row, x) with each coefficient."""
        lines = to_lines(rows * coordinates ** np.arange(x_exponents.max() + 1)[:, None, None])
        return 1j * lines[x_exponents] * kx_terms[:, None]

    # Decay and dephasing scale the mean of an echo's neighbours.
    outer *= np.linalg.norm(inner, axis=(1, 2), keepdims=True) / np.linalg.norm(outer, axis=(1, 2), keepdims=True)
    difference = (to_lines(inner - outer) * polarities[1:-1, None, None])[..., is_fitted].ravel()
    design = compute_derivatives((inner + outer).reshape(-1, size) / 2)[..., is_fitted].reshape(len(kx_terms), -1)
    ridge = (np.mean(abs(difference) ** 2) + 1e-12) / _READOUT_ERROR_STD_RAD**2 * np.eye(len(design))
    coefficients = np.linalg.solve((design.conj() @ design.T).real + ridge, (design.conj() @ difference).real)
    return to_projections(np.tensordot(coefficients, compute_derivatives(np.eye(size)), 1)).astype(np.complex64)


def _is_alternating(polarities: np.ndarray) -> bool:
    return len(polarities) > 2 and bool(np.diff(polarities).all())


def detect_mirroring(projections: np.ndarray, polarities: np.ndarray) -> bool | None:
    """Return whether the reversed echoes among `projections` (echo, coil, x) are mirrored, or None if it is unclear.

    They are if a converter has already flipped their samples. `polarities` (echo,) has both 1 and -1.
    """
    forward, reverse = (abs(projections[polarities == polarity]).mean(0, dtype=float) for polarity in (1, -1))
    mirrored = np.roll(reverse[:, ::-1], 1 - reverse.shape[1] % 2, 1)
    mismatches = [np.square(forward - candidate).sum() for candidate in (reverse, mirrored)]
    is_clear = min(mismatches) < _MAX_MISMATCH_RATIO * max(mismatches)
    return bool(mismatches[1] < mismatches[0]) if is_clear else None


def _fit_linear_phase(product: np.ndarray) -> np.ndarray:
    """Return the constant plus linear phase (x,) that correlates best with `product` (x,), without unwrapping."""
    size = len(product)
    if not product.any():
        return np.zeros(size)
    product = product.astype(complex)
    x = np.arange(size) - np.average(np.arange(size), weights=abs(product))
    search_size = _SLOPE_SEARCH_OVERSAMPLING * size
    slope = 2 * np.pi * np.fft.fftfreq(search_size)[abs(np.fft.fft(product, search_size)).argmax()]
    for _ in range(_NEWTON_STEP_COUNT):
        residual = product * np.exp(-1j * slope * x)
        residual *= np.exp(-1j * np.angle(residual.sum()))
        if (curvature := residual.real @ x**2) > 0:
            slope += residual.imag @ x / curvature
    return np.angle(product @ np.exp(-1j * slope * x)) + slope * x


def measure_drift(fit: NavigatorFit, baseline: NavigatorFit) -> float:
    """Return the change of frequency from `baseline` to `fit` in rad per echo, or 0 if noise can explain it."""
    if fit.evolution is None or baseline.evolution is None:
        return 0
    # The product at each position does not depend on how the two scans weight the slice's static off-resonance.
    products = (fit.evolution.astype(complex) * baseline.evolution.conj()).sum(0)
    if not (total := products.sum()):
        return 0
    standard_error = np.linalg.norm((products / total).imag)
    return float(np.angle(total)) / 2 if abs(np.angle(total)) > _MIN_DRIFT_SIGNIFICANCE * standard_error else 0
