"""SENSE by conjugate gradients, with a Tikhonov weight set by the scan's SNR."""

from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import GRID
from zsdugp.operators.solver import solve_cg, to_complex, to_real_imag

# Empirical CG iteration counts: the default, and that of the preset `fast`.
ITERATION_COUNT, _FAST_ITERATION_COUNT = 40, 16


def solve(problem: Problem, settings: Settings, context: SolveContext) -> Solution:
    """Return the SENSE image of `problem`, with the iteration count of `settings.preset`."""
    return Solution(unfold_image(problem, _FAST_ITERATION_COUNT if settings.preset == "fast" else ITERATION_COUNT))


def unfold_image(problem: Problem, iteration_count: int = ITERATION_COUNT) -> Tensor:
    """Return the SENSE image (slice, channel, z, y, x) of `problem` after `iteration_count` CG iterations.

    Without acceleration, this is the zero-filled image.
    """
    if not problem.sampling.has_gaps:
        return problem.zero_filled
    weight = compute_tikhonov_weight(problem)
    penalty = weight + problem.background_weight

    def apply_system(real_imag: Tensor) -> Tensor:
        image = to_complex(real_imag)
        return to_real_imag(problem.encoding.normal(image) + penalty * image)

    preconditioner = 1 / (problem.encoding.normal_diagonal + penalty)[:, :, None]
    image = solve_cg(apply_system, to_real_imag(problem.zero_filled), iteration_count, preconditioner=preconditioner)
    return to_complex(image) * (1 + weight * problem.sampling.central_acceleration)


def compute_tikhonov_weight(problem: Problem) -> Tensor:
    """Return noise power over signal power (slice, channel, 1, 1, 1) in `problem`: the weight of a Gaussian prior."""
    acceleration = problem.sampling.central_acceleration
    pixel_count = (1 - problem.background_mask).sum((1, 2, 3, 4), keepdim=True)
    energy = compute_power(problem.kspace).sum(2).sum(GRID, keepdim=True).repeat_interleave(problem.set_count, 1)
    return (pixel_count / (energy * acceleration).clamp_min(1e-12)).clamp(1e-4, 0.05 / acceleration)
