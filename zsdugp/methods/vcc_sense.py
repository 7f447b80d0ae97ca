"""SENSE with virtual conjugate coils: the image is constrained to be real once a smooth phase is removed."""

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.methods.sense import ITERATION_COUNT, compute_tikhonov_weight, unfold_image
from zsdugp.operators.phase import estimate_windowed_phase
from zsdugp.operators.solver import solve_cg


def solve(problem: Problem, settings: Settings, context: SolveContext) -> Solution:
    """Return the VCC-SENSE image of `problem`, with the phase estimated through `settings.phase_window`."""
    phase = estimate_windowed_phase(unfold_image(problem), problem.sampling, settings.phase_window)
    weight = 2 * compute_tikhonov_weight(problem)
    magnitude = solve_real_image(problem, phase, weight, torch.zeros_like(phase.real), ITERATION_COUNT)
    return Solution(phase * magnitude * (1 + weight / 2 * problem.sampling.central_acceleration))


def solve_real_image(
    problem: Problem, phase: Tensor, weight: Tensor | float, prior_mean: Tensor, iteration_count: int
) -> Tensor:
    """Solve the paper's eq. 8 for the real image m (slice, channel, z, y, x).

    With B the encoding times `phase`, the virtual coils' normal operator is the conjugate of B's. So the system is
    `(2 Re(B^H B) + weight) m = 2 Re(B^H y) + weight * prior_mean`, and needs no mirrored k-space.

    Args:
        problem: the data y and their encoding.
        phase: complex, of magnitude 1 and shaped like m.
        weight: the Tikhonov weight, a number or (slice, channel, 1, 1, 1).
        prior_mean: real, shaped like m.
        iteration_count: the number of CG iterations.
    """
    conjugate = phase.conj().resolve_conj()
    penalty = weight + 2 * problem.background_weight

    def apply_system(magnitude: Tensor) -> Tensor:
        return 2 * (conjugate * problem.encoding.normal(phase * magnitude)).real + penalty * magnitude

    rhs = 2 * (conjugate * problem.zero_filled).real + weight * prior_mean
    preconditioner = 1 / (2 * problem.encoding.normal_diagonal + penalty)
    return solve_cg(apply_system, rhs, iteration_count, preconditioner=preconditioner)
