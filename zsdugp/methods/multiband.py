"""The separation of a multiband data residual into its slices."""

from torch import Tensor

from zsdugp.data.problem import Problem
from zsdugp.operators.solver import solve_cg, to_complex, to_real_imag

_ITERATION_COUNT = 8  # of conjugate gradients; empirical


def unfold_residual(problem: Problem, image: Tensor, weight: float) -> Tensor:
    """Return the change of `image` (slice, channel, z, y, x) that fits the data of `problem`, by SENSE.

    The adjoint alone would put each slice's residual into all of them. The Tikhonov `weight` is relative to the
    acquired fraction of k-space.
    """
    encoding = problem.encoding
    penalty = weight * encoding.normal_diagonal + problem.background_weight

    def apply_system(real_imag: Tensor) -> Tensor:
        change = to_complex(real_imag)
        return to_real_imag(encoding.normal(change) + penalty * change)

    rhs, diagonal = to_real_imag(problem.zero_filled - encoding.normal(image)), encoding.normal_diagonal + penalty
    return to_complex(solve_cg(apply_system, rhs, _ITERATION_COUNT, preconditioner=1 / diagonal[:, :, None]))
