"""The linear, phase-constrained update that fits an estimate to a volume's data without shrinking any change."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.data.problem import Problem
from zsdugp.operators.filters import apply_ramp, blur_by_matrices
from zsdugp.operators.solver import solve_cg, to_complex, to_real_imag


@dataclass(frozen=True)
class UpdateConstants:
    """Empirical values. Weights are Tikhonov weights, relative to the acquired fraction of k-space."""

    real_weight: float = 0.005
    imaginary_weight: float = 1  # the phase constraint
    # The constraint is released where the local power of the imaginary residual is between these multiples of the
    # noise power. The window is a Gaussian with this width in pixels.
    rough_phase_powers: tuple[float, float] = (3, 12)
    rough_phase_sigma: float = 1.5
    iterations_per_acceleration: int = 4  # of conjugate gradients
    max_iteration_count: int = 16


CONSTANTS = UpdateConstants()


def solve_update(problem: Problem, residual: Tensor, phase: Tensor) -> Tensor:
    """Return the change of an image that removes its `residual` A^H (y - A x), with the unit `phase` removed.

    All three are complex (slice, channel, z, y, x). The first map set has no background penalty, so an object that
    has moved out of the calibrated region keeps its signal.
    """
    encoding, conjugate = problem.encoding, phase.conj().resolve_conj()
    density, rhs = encoding.normal_diagonal, residual * conjugate
    imaginary_power = blur_by_matrices(rhs.imag.square(), CONSTANTS.rough_phase_sigma) * (2 / density)
    constraint = CONSTANTS.imaginary_weight * (1 - apply_ramp(imaginary_power, *CONSTANTS.rough_phase_powers))
    is_second_set = torch.arange(rhs.shape[1], device=rhs.device)[:, None, None, None] % problem.set_count
    real_weight = CONSTANTS.real_weight * density + problem.background_weight * is_second_set
    weight = torch.stack([real_weight, real_weight + constraint * density], 2)

    def apply_system(real_imag: Tensor) -> Tensor:
        projected = to_real_imag(encoding.normal(to_complex(real_imag) * phase) * conjugate)
        return projected.addcmul_(weight, real_imag)

    acceleration = int(problem.sampling.covered.sum()) / int(problem.mask.sum())
    iteration_count = min(round(CONSTANTS.iterations_per_acceleration * acceleration), CONSTANTS.max_iteration_count)
    change = solve_cg(apply_system, to_real_imag(rhs), iteration_count, None, 1 / (density[:, :, None] + weight))
    # A gradient step restores the imaginary part that the constraint shrank, so that phase changes are kept too.
    return torch.complex(change[:, :, 0], change[:, :, 1] * (1 + constraint))
