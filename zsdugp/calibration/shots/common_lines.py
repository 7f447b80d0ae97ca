"""The constant phase of each shot, from the lines that several shots acquired."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class CommonLineConstants:
    """Empirical."""

    # The minimum of n |correlation|^2 over the n common samples of two shots. Independent noise gives 1 on average.
    min_overlap_significance: float = 25
    min_standard_errors: float = 4  # shots keep their phases unless some pair differs by this much
    power_iteration_count: int = 8


CONSTANTS = CommonLineConstants()


def align_common_lines(samples: np.ndarray, is_acquired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a phase factor (shot,) for each shot, and the label (shot,) of its connected component of shots.

    `samples` are (shot, line, sample), zero where `is_acquired` (shot, line) is false. Common signal connects shots.
    """
    from scipy.sparse.csgraph import breadth_first_order, connected_components, minimum_spanning_tree

    flat = samples.reshape(len(samples), -1)
    products, counts = flat @ flat.conj().T, is_acquired.astype(float) @ is_acquired.T * samples.shape[2]
    energies = np.square(abs(samples)).sum(2) @ is_acquired.T.astype(float)
    coherences = np.square(abs(products)) / np.maximum(energies * energies.T, np.finfo(float).tiny)
    products = np.where(counts * coherences > CONSTANTS.min_overlap_significance, products, 0)
    tree = minimum_spanning_tree(-abs(products))
    _, groups = connected_components(tree, directed=False)
    phases = np.ones(len(samples), complex)
    weighted_differences = 2 * counts * coherences * np.angle(products) ** 2
    if (weighted_differences <= CONSTANTS.min_standard_errors**2 * abs(1 - coherences)).all():
        return phases, groups
    for root in np.unique(groups, return_index=True)[1]:
        order, parents = breadth_first_order(tree, root, directed=False)
        for shot in order[1:]:
            phases[shot] = phases[parents[shot]] * to_phase_factors(products[shot, parents[shot]])
    for _ in range(CONSTANTS.power_iteration_count):
        phases = to_phase_factors(products @ phases)
    return phases.conj(), groups


def to_phase_factors(values: np.ndarray) -> np.ndarray:
    """Return the complex `values` with their magnitudes set to 1."""
    return np.exp(1j * np.angle(values))
