"""The CAIPI shifts of a multiband scan, from the match between its central k-space and the single-band references.

Headers do not state the sign of the shift, nor whether the reference has it. The collapsed lines are modelled as the
sum of the shifted references, each convolved with a small kernel that absorbs differences of contrast and phase.
"""

from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zsdugp.errors import InputError


@dataclass(frozen=True)
class CaipiConstants:
    """Residuals are fractions of the collapsed energy. The limits are empirical, from sums of real slices."""

    kernel_radius: int = 2  # samples along ky and kx
    ridge_weight: float = 1e-5  # relative to the mean diagonal of the normal equations
    max_period: int = 6  # of the CAIPI phase, in acquired lines: shifts of FOV/2 to FOV/6
    sweep_count: int = 50  # of the coordinate ascent of the blip phases
    max_blip_residual_ratio: float = 0.7  # blip phases must lower the residual by this factor
    max_residual: float = 0.25  # a reference of another contrast leaves up to 0.06, and other coils over 0.3
    # The residual may exceed that of a free phase for each line and band by this factor, plus this tolerance, which
    # admits a reference that is displaced by about 2% of the FOV.
    max_excess_ratio: float = 1.25
    residual_tolerance: float = 0.035
    free_iteration_count: int = 6
    min_group_energy: float = 0.05  # of the strongest group's; weaker groups may hold only noise, and are not checked
    # The shift within a reference. Its periods are fewer, since only the anatomy tells them apart.
    max_reference_period: int = 4
    row_count: int = 144  # of its images: a multiple of all periods, and of their products with 2, 3 and 4
    max_mismatch_ratio: float = 0.85  # of the best shift to the next best
    edge_row_count: int = 4  # at each edge of the FOV
    min_edge_ratio: float = 2  # the first slice counts as unshifted unless that leaves this much more edge signal


CONSTANTS = CaipiConstants()


class CaipiMatch(NamedTuple):
    """Band b of group g has the factor `blip_phases[g, m % period] * exp(-2 pi i b step m)` on acquired line m."""

    step: Fraction
    blip_phases: np.ndarray  # (group, period)
    residual: float
    is_consistent: bool


class _NormalEquations:
    """The least-squares fit of one group's kernels, line by line, so that any phases can be tried quickly."""

    def __init__(self, collapsed: np.ndarray, references: np.ndarray, rows: np.ndarray) -> None:
        radius = CONSTANTS.kernel_radius
        patches = sliding_window_view(references, (2 * radius + 1,) * 2, (2, 3))[:, :, rows - radius]
        design = patches.transpose(2, 1, 3, 0, 4, 5).reshape(len(rows), -1, len(references), (2 * radius + 1) ** 2)
        self._design = design.astype(complex)  # (line, sample, band, kernel)
        self._targets = collapsed[..., radius:-radius].swapaxes(0, 1).reshape(len(rows), -1).astype(complex)
        flat = self._design.reshape(*design.shape[:2], -1)
        self._grams = (flat.conj().swapaxes(1, 2) @ flat).reshape(len(rows), *design.shape[2:] * 2)
        self._products = np.einsum("lsbk,ls->lbk", self._design.conj(), self._targets)
        self.energy = float(np.vdot(self._targets, self._targets).real)

    def solve_lines(self, phases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each line's term (line, band * kernel) of the right-hand side and of the solution, for `phases`."""
        rhs = (phases.conj()[..., None] * self._products).reshape(len(phases), -1)
        pairs = phases.conj()[:, :, None] * phases[:, None]
        gram = np.einsum("lbc,lbkcj->bkcj", pairs, self._grams).reshape(rhs.shape[1], -1)
        gram += (CONSTANTS.ridge_weight * gram.diagonal().real.mean() + 1e-30) * np.eye(len(gram))
        return rhs, np.linalg.solve(gram, rhs.T).T

    def compute_residuals(self, phases: np.ndarray) -> tuple[float, float]:
        """Return the residual energy with `phases` (line, band), and that after fitting each of them freely."""
        residuals = []
        for _ in range(CONSTANTS.free_iteration_count):
            kernels = self.solve_lines(phases)[1].sum(0).reshape(phases.shape[1], -1)
            bands = np.einsum("lsbk,bk->lsb", self._design, kernels)
            residuals.append(float(np.linalg.norm((bands @ phases[..., None])[..., 0] - self._targets) ** 2))
            phases = np.exp(1j * np.angle(np.linalg.pinv(bands) @ self._targets[..., None]))[..., 0]
        return residuals[0], min(residuals)


def match_references(
    collapsed: np.ndarray, references: np.ndarray, rows: np.ndarray, line_indices: np.ndarray
) -> CaipiMatch:
    """Return the shifts, relative to the references, that best explain the collapsed lines.

    Args:
        collapsed: (group, coil, line, x).
        references: (group, band, coil, y, x), fully sampled.
        rows: the y index (line,) of each collapsed line, at least `kernel_radius` from both ends.
        line_indices: the index m (line,) of each among the acquired lines.
    """
    systems = [_NormalEquations(*arrays, rows) for arrays in zip(collapsed, references, strict=True)]
    energies, cycles = (
        np.array([system.energy for system in systems]),
        np.outer(line_indices, range(references.shape[1])),
    )
    shifted, blipped = [], []
    for step in _list_fractions(CONSTANTS.max_period):
        # A group explains the energy u^H Q u if its lines are multiplied by the unit factors u.
        terms = (system.solve_lines(np.exp(-2j * np.pi * float(step) * cycles)) for system in systems)
        forms = np.stack([rhs.conj() @ solution.T for rhs, solution in terms])
        # Any band, or the middle between two, may be the unshifted one.
        period = 2 * step.denominator
        for factors in np.exp(2j * np.pi * np.outer(range(period), range(period)) / period):
            shifted.append(_make_match(step, np.tile(factors, (len(systems), 1)), forms, line_indices, energies))
        # Some sequences leave the phase that the blips give a group away from the isocentre.
        factors = _maximise_forms(forms, line_indices % step.denominator, step.denominator)
        blipped.append(_make_match(step, factors, forms, line_indices, energies))
    match, blipped_match = (min(matches, key=lambda each: each.residual) for matches in (shifted, blipped))
    if blipped_match.residual < CONSTANTS.max_blip_residual_ratio * match.residual:
        match = blipped_match

    blip_phases = match.blip_phases[:, line_indices % match.blip_phases.shape[1], None]
    phases = blip_phases * np.exp(-2j * np.pi * float(match.step) * cycles)
    residuals, free_residuals = np.transpose([*map(_NormalEquations.compute_residuals, systems, phases)])
    limits = CONSTANTS.max_excess_ratio * free_residuals + CONSTANTS.residual_tolerance * energies
    is_matched = residuals < np.minimum(limits, CONSTANTS.max_residual * energies)
    return match._replace(is_consistent=bool(is_matched[energies >= CONSTANTS.min_group_energy * energies.max()].all()))


def find_reference_shifts(references: np.ndarray, acceleration: int) -> np.ndarray:
    """Return the shifts (band,) in FOVs that the `references` (group, band, coil, y, x) already have.

    Without the shifts, the anatomy continues from the last slice of each band to the first of the next. The in-plane
    `acceleration` adds candidates, since sequences may define the shift on the reduced FOV.

    Raises:
        InputError: two shifts align the slices about equally well.
    """
    band_count, _, line_count, _ = references.shape[1:]
    windowed = references * np.hanning(line_count + 2)[1:-1, None]
    images = np.linalg.norm(np.fft.ifft2(windowed, (CONSTANTS.row_count, references.shape[-1])), axis=2)

    def remove_shifts(shifts: list[Fraction]) -> np.ndarray:
        rolls = (-round(shift * CONSTANTS.row_count) for shift in shifts)
        return np.stack([np.roll(images[:, band], roll, -2) for band, roll in enumerate(rolls)], 1)

    def compute_mismatch(step: Fraction) -> float:
        aligned = remove_shifts([step * band for band in range(band_count)])
        last, first = aligned[-1, :-1], aligned[0, 1:]
        norms = np.linalg.norm(last, axis=(1, 2)) @ np.linalg.norm(first, axis=(1, 2))
        return float(1 - np.vdot(last, first) / norms) if norms else 1

    def compute_edge_signal(shifts: list[Fraction]) -> float:
        profile = remove_shifts(shifts).mean((0, 1, 3))  # with the FOV centre at index 0
        edge = np.roll(profile, CONSTANTS.edge_row_count - len(profile) // 2)[: 2 * CONSTANTS.edge_row_count]
        return float(edge.mean())

    fractions = _list_fractions(CONSTANTS.max_reference_period)
    steps = {*fractions, *(sign * step / acceleration % 1 for step in fractions if 2 * step <= 1 for sign in (1, -1))}
    step, other_step, *_ = sorted(steps, key=compute_mismatch)
    if compute_mismatch(step) >= CONSTANTS.max_mismatch_ratio * compute_mismatch(other_step):
        raise InputError(
            f"the slices of this multiband scan cannot be positioned: their single-band references may be shifted by "
            f"{step} or by {other_step} of the FOV; give references without the CAIPI shift"
        )
    default, *others = ([step * (band - origin) for band in range(band_count)] for origin in range(band_count))
    best = min(others, key=compute_edge_signal)
    is_wrapped = compute_edge_signal(default) > CONSTANTS.min_edge_ratio * compute_edge_signal(best)
    return np.array(best if is_wrapped else default, float)


def _list_fractions(max_denominator: int) -> list[Fraction]:
    return sorted({Fraction(*pair) % 1 for pair in product(range(1, max_denominator + 1), repeat=2)})


def _make_match(
    step: Fraction, factors: np.ndarray, forms: np.ndarray, line_indices: np.ndarray, energies: np.ndarray
) -> CaipiMatch:
    """`factors` (group, period) remove the blip phases, and `forms` is (group, line, line)."""
    line_factors = factors[:, line_indices % factors.shape[1]]
    explained = np.einsum("gl,glm,gm", line_factors.conj(), forms, line_factors).real
    return CaipiMatch(step, factors.conj(), float(1 - explained / energies.sum()), False)


def _maximise_forms(forms: np.ndarray, classes: np.ndarray, class_count: int) -> np.ndarray:
    """Return the unit factors (group, class) of the line `classes` (line,) that maximise the quadratic `forms`."""
    membership = np.eye(class_count)[classes]
    forms = membership.T @ forms @ membership * (1 - np.eye(class_count))
    factors = np.exp(1j * np.angle(np.linalg.eigh(forms)[1][..., -1]))
    for _, index in product(range(CONSTANTS.sweep_count), range(class_count)):
        factors[:, index] = np.exp(1j * np.angle((forms[:, index] * factors).sum(1)))
    return factors * factors[:, :1].conj()
