"""The constant phase of each shot, from the consistency of adjacent lines.

A wrong phase between interleaved lines adds ghosts, and so raises the rank of the covariance of k-space patches. The
estimate minimises its log-determinant, which needs no calibration and works with any number of coils.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zsdugp.calibration.shots.common_lines import to_phase_factors


@dataclass(frozen=True)
class AdjacentLineConstants:
    """Empirical."""

    patch_lengths: tuple[int, ...] = (10, 6, 5, 4)  # adjacent lines in a patch, for 1, 2, 3, and more coils
    columns_per_group: int = 8  # adjacent positions along x that share one covariance
    diagonal_loading: float = 1e-4  # of the mean eigenvalue
    # The required gain in log-likelihood for each estimated phase and each line of a patch. Noise gives about 1, and
    # the object's phase up to 4 for blocks of lines. Over the many boundaries of interleaved shots that averages out.
    min_gain: float = 15
    min_gain_interleaved: float = 3
    max_iteration_count: int = 60  # of L-BFGS
    # With fewer coils, blocks of lines are aligned only if the FOV edge has under this fraction of the mean power.
    min_block_coil_count: int = 4
    max_background_power: float = 0.1
    profile_line_count: int = 48  # central lines of the profile that gives the object's position
    edge_width: float = 0.06  # FOVs: the outer band of that profile
    empty_edge_power: float = 0.02  # of the mean power; below it the band counts as empty
    # Small phase errors are the most likely, so a position's score gains -0.5 log(1 - |mean of its phase factors|).
    # Above the first mean it counts as the acquired position. Above the second it is kept, unless its FOV edge
    # crosses the object and there are too few positions for another to coincide with a gap in the anatomy.
    near_unshifted_mean: float = 0.8
    unshifted_mean: float = 0.99
    max_position_count: int = 4
    # The reference gives the position if the correlations of its adjacent lines match the image's with this cosine.
    min_reference_similarity: float = 0.3
    # The phase of a shot is not constant if it differs by more than this between the two halves of the FOV along x.
    max_half_difference_rad: float = 0.3


CONSTANTS = AdjacentLineConstants()

CostFunction = Callable[[np.ndarray], tuple[float, np.ndarray]]


class ShotOffsets(NamedTuple):
    """The constant phase corrections of shots, and the limits of their validity."""

    factors: np.ndarray  # unit complex (shot,), to multiply the lines by
    is_constant: bool = True  # false if the phases also vary over the image
    is_position_inferred: bool = False  # whether only the object's outline gives its position along the shots' axis


def align_adjacent_lines(
    hybrid: np.ndarray, positions: np.ndarray, shots: np.ndarray, reference: np.ndarray | None
) -> ShotOffsets:
    """Return a phase factor for each shot, which is 1 if the lines are consistent without it.

    Args:
        hybrid: distinct lines (line, coil, x), transformed along the readout.
        positions: their offsets (line, 2) from the k-space centre along z and y.
        shots: the shot index (line,) of each, from 0.
        reference: calibration data (coil, z, y, x), transformed along the readout.
    """
    shot_count = shots.max() + 1
    patch_length = CONSTANTS.patch_lengths[min(hybrid.shape[1], len(CONSTANTS.patch_lengths)) - 1]
    candidates = [(axis, *_find_patches(positions, axis, patch_length)) for axis in (1, 0)]
    axis, patches, step = max(candidates, key=lambda candidate: np.count_nonzero(np.diff(shots[candidate[1]])))
    has_too_few_patches = len(patches) * CONSTANTS.columns_per_group < 2 * patch_length * hybrid.shape[1]
    if has_too_few_patches or not np.diff(shots[patches]).any():
        return ShotOffsets(np.ones(shot_count, complex))

    pairs = np.unique(np.concatenate([patches[:, :2], patches[:, -2:]]), axis=0)
    pair_shots, ramps = shots[pairs], _find_ambiguous_ramps(shots[pairs], shot_count)
    correlations = hybrid[pairs[:, 1]] * hybrid[pairs[:, 0]].conj()  # (pair, coil, x)
    expected = _correlate_reference(reference, axis, step)
    weights = (correlations if expected is None else correlations * expected.conj()).sum((1, 2))

    def measure_edge_power(factors: np.ndarray) -> float:
        return _measure_edge_power(hybrid * factors[shots, None, None], positions, axis, step)

    compute_cost = _make_cost_function(hybrid[patches], shots[patches], shot_count)
    # Equal phases can be a saddle point, so the first start is perturbed. The second suits a centred object.
    starts = 0.05 * np.cos(np.arange(shot_count)), _match_adjacent_lines(weights, pair_shots, shot_count)
    cost, angles = min((_minimise_cost(compute_cost, start) for start in starts), key=lambda fit: fit[0])
    gain_unit = patch_length * (shot_count - 1)
    min_gain = gain_unit * (CONSTANTS.min_gain if len(ramps) == 1 else CONSTANTS.min_gain_interleaved)
    angles = angles * (compute_cost(np.zeros(shot_count))[0] - cost > min_gain)
    factors = _minimise_rotation(np.exp(1j * angles), pair_shots)
    if len(ramps) == 1:
        # Blocks of lines have too few boundaries for statistics. They need the exact relations of coils or background.
        is_determined = (
            hybrid.shape[1] >= CONSTANTS.min_block_coil_count
            or measure_edge_power(factors) < CONSTANTS.max_background_power
        )
        return ShotOffsets(factors if is_determined else np.ones_like(factors))

    halves = np.array_split(hybrid, 2, axis=2)
    half_costs = [_make_cost_function(half[patches], shots[patches], shot_count) for half in halves]
    is_constant = _is_constant_along_x(half_costs, angles, gain_unit * CONSTANTS.min_gain)
    # A phase ramp over periodically interleaved shots shifts the image, and leaves the cost unchanged.
    options = factors * ramps
    pair_factors = options[:, pair_shots[:, 1]] * options[:, pair_shots[:, 0]].conj()
    totals = np.tensordot(pair_factors, correlations, 1)  # (option, coil, x)
    means, magnitudes = abs(options.mean(1)), abs(correlations).sum(0)
    if expected is not None:
        products = (totals * expected.conj()).real.sum((1, 2))
        similarities = products / np.linalg.norm(magnitudes) / np.linalg.norm(expected)
        if similarities.max() > CONSTANTS.min_reference_similarity:
            # Contrast and motion move the centroid slightly, so the acquired position need not be the best match.
            is_kept = (means > CONSTANTS.unshifted_mean) & (similarities > 0)
            return ShotOffsets(options[np.where(is_kept, np.inf, similarities).argmax()], is_constant)
    edge_powers = np.array([measure_edge_power(option) for option in options])
    index = _choose_centred_option(edge_powers, totals.real.sum((1, 2)) / magnitudes.sum(), means)
    return ShotOffsets(options[index], is_constant, means[index] < CONSTANTS.near_unshifted_mean)


def _choose_centred_option(edge_powers: np.ndarray, centring: np.ndarray, means: np.ndarray) -> int:
    """Return the index of the position with an empty FOV edge, a central centroid and little phase correction."""
    is_kept = (means > CONSTANTS.unshifted_mean) & ((edge_powers < 1) | (len(means) > CONSTANTS.max_position_count))
    bonuses = np.where(is_kept, np.inf, -0.5 * np.log1p(-np.minimum(means, CONSTANTS.unshifted_mean)))
    return int((centring - np.log(edge_powers + CONSTANTS.empty_edge_power) + bonuses).argmax())


def _minimise_cost(compute_cost: CostFunction, start: np.ndarray) -> tuple[float, np.ndarray]:
    from scipy.optimize import minimize

    options = {"maxiter": CONSTANTS.max_iteration_count, "ftol": 1e-7}
    fit = minimize(compute_cost, start, jac=True, method="L-BFGS-B", options=options)
    return fit.fun, fit.x


def _is_constant_along_x(half_costs: list[CostFunction], angles: np.ndarray, min_gain: float) -> bool:
    """Return whether the two halves of the FOV agree on the shot phases, starting from the joint fit `angles`."""
    (left_cost, left), (right_cost, right) = (_minimise_cost(compute_cost, angles) for compute_cost in half_costs)
    gain = sum(compute_cost(angles)[0] for compute_cost in half_costs) - left_cost - right_cost
    return bool(gain < min_gain or np.ptp(left - right) < CONSTANTS.max_half_difference_rad)


def _measure_edge_power(hybrid: np.ndarray, positions: np.ndarray, axis: int, step: int) -> float:
    """Return the image power at the FOV edge along `axis` over its mean, from central lines `step` apart."""
    centre = positions[np.square(positions).sum(1).argmin()]
    offsets, remainders = np.divmod(positions[:, axis] - centre[axis], step)
    is_coplanar = positions[:, 1 - axis] == centre[1 - axis]
    is_used = is_coplanar & (remainders == 0) & (2 * abs(offsets) < CONSTANTS.profile_line_count)
    offsets = offsets[is_used]
    window = np.cos(np.pi * offsets / CONSTANTS.profile_line_count)
    windowed = hybrid[is_used].reshape(len(offsets), -1) * window[:, None]
    edge_positions = 0.5 + CONSTANTS.edge_width * np.linspace(-0.5, 0.5, 5)
    edge = np.exp(2j * np.pi * np.outer(edge_positions, offsets)) @ windowed
    return float(np.square(abs(edge)).sum(1).mean() / np.square(abs(windowed)).sum())


def _minimise_rotation(phases: np.ndarray, pair_shots: np.ndarray) -> np.ndarray:
    """Remove the mean phase of each group of shots with adjacent lines, which the cost does not determine."""
    from scipy.sparse.csgraph import connected_components

    is_adjacent = np.zeros((len(phases), len(phases)), bool)
    is_adjacent[tuple(pair_shots.T)] = True
    _, groups = connected_components(is_adjacent, directed=False)
    return phases * to_phase_factors((groups[:, None] == groups) @ phases).conj()


def _find_patches(positions: np.ndarray, axis: int, length: int) -> tuple[np.ndarray, int]:
    """Return the line indices (patch, length) of all runs along `axis` with the most common step, and that step."""
    indices = {(position[1 - axis], position[axis]): index for index, position in enumerate(positions.tolist())}
    ordered = np.array(sorted(indices))
    steps = np.diff(ordered[:, 1])[np.diff(ordered[:, 0]) == 0]
    ((step, _),) = Counter(steps.tolist() or [1]).most_common(1)
    runs = ([indices.get((row, start + step * offset), -1) for offset in range(length)] for row, start in indices)
    return np.array([run for run in runs if min(run) >= 0], int).reshape(-1, length), step


def _make_cost_function(patches: np.ndarray, patch_shots: np.ndarray, shot_count: int) -> CostFunction:
    """Return the negative log-likelihood of `patches` (patch, line, coil, x) and its gradient, by shot phase."""
    patch_count, patch_length, coil_count, column_count = patches.shape
    group_size = min(CONSTANTS.columns_per_group, column_count)
    patches = patches[..., : column_count - column_count % group_size]
    vectors = patches.reshape(patch_count, patch_length * coil_count, -1, group_size)
    vectors = vectors.transpose(2, 1, 0, 3)  # (group, entry, patch, column)
    # With equal norms, neither the k-space centre nor a spike dominates.
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=(1, 3), keepdims=True), np.finfo(float).tiny)
    patterns, pattern_indices = np.unique(patch_shots, axis=0, return_inverse=True)
    selections = (vectors[:, :, pattern_indices.ravel() == index] for index in range(len(patterns)))
    matrices = (selection.reshape(*selection.shape[:2], -1) for selection in selections)
    grams = np.stack([matrix @ matrix.conj().swapaxes(1, 2) for matrix in matrices])  # (pattern, group, entry, entry)
    entry_shots = patterns.repeat(coil_count, 1)
    loading = CONSTANTS.diagonal_loading * patch_count / entry_shots.shape[1] * np.eye(entry_shots.shape[1])
    sample_count = patch_count * group_size

    def compute_cost(angles: np.ndarray) -> tuple[float, np.ndarray]:
        factors = np.exp(1j * angles)[entry_shots]
        rotations = factors[:, :, None] * factors[:, None].conj()
        covariance = np.einsum("pgij,pij->gij", grams, rotations) + loading
        terms = np.einsum("pgij,gji->pij", grams, np.linalg.inv(covariance)) * rotations
        gradient = np.bincount(entry_shots.ravel(), -2 * terms.imag.sum(2).ravel(), shot_count)
        return sample_count * np.linalg.slogdet(covariance)[1].sum(), sample_count * gradient

    return compute_cost


def _correlate_reference(reference: np.ndarray | None, axis: int, step: int) -> np.ndarray | None:
    """Return the correlation (coil, x) of lines `step` apart. Its phase gives the centroid of each coil's image."""
    if reference is None:
        return None
    lines = np.moveaxis(reference, 1 + axis, 0)
    correlation = (lines[step:] * lines[:-step].conj()).sum((0, 2))
    return correlation if correlation.any() else None


def _match_adjacent_lines(weights: np.ndarray, pair_shots: np.ndarray, shot_count: int) -> np.ndarray:
    """Return the shot phases in rad that make the correlations `weights` (pair,) of adjacent lines most nearly real."""
    matrix = np.zeros((shot_count, shot_count), complex)
    np.add.at(matrix, tuple(pair_shots.T), weights)
    np.fill_diagonal(matrix, 0)
    matrix = matrix + matrix.conj().T
    scales = np.maximum(abs(matrix).sum(1), np.finfo(float).tiny) ** -0.5
    return np.angle(np.linalg.eigh(matrix * scales * scales[:, None])[1][:, -1])


def _find_ambiguous_ramps(pair_shots: np.ndarray, shot_count: int) -> np.ndarray:
    """Return the phase factors (ramp, shot) that advance by one common angle from each line to the next."""
    transitions = np.unique(pair_shots, axis=0)
    successors = dict(transitions.tolist())
    order = [int(transitions[0, 0])]
    while (successor := successors.get(order[-1])) is not None and successor not in order:
        order.append(successor)
    if successor != order[0] or not len(order) == len(transitions) == shot_count:
        return np.ones((1, shot_count))
    return np.exp(2j * np.pi * np.outer(np.arange(shot_count), np.argsort(order)) / shot_count)
