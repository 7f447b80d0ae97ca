"""Conjugate gradients for a batch of images."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import threshold


def solve_cg(
    operator: Callable[[Tensor], Tensor],
    rhs: Tensor,
    iteration_count: int,
    initial_guess: Tensor | None = None,
    preconditioner: Tensor | float = 1.0,
) -> Tensor:
    """Return the solution of `operator(x) = rhs`, with independent step sizes for each slice.

    Args:
        operator: a symmetric positive definite map of real arrays (slice, ...).
        rhs: the real right-hand side (slice, ...).
        iteration_count: fixed, because a convergence test would synchronise a GPU with the host.
        initial_guess: like `rhs`; zero by default.
        preconditioner: approximates the inverse of the operator's diagonal, and broadcasts to `rhs`.
    """
    if initial_guess is None:
        return solve_cg_with_residual(operator, rhs, iteration_count, preconditioner)[0]
    residual = rhs - operator(initial_guess)
    return initial_guess + solve_cg_with_residual(operator, residual, iteration_count, preconditioner)[0]


def solve_cg_with_residual(
    operator: Callable[[Tensor], Tensor], rhs: Tensor, iteration_count: int, preconditioner: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Return the solution and `rhs - operator(solution)`, differentiably, from an initial guess of zero.

    The arguments are those of `solve_cg`.
    """
    solution, residual = torch.zeros_like(rhs), rhs
    direction = residual * preconditioner
    residual_dot = _compute_dot(residual, direction)
    for index in range(iteration_count):
        operator_direction = operator(direction)
        step = _divide_or_zero(residual_dot, _compute_dot(direction, operator_direction))
        solution = torch.addcmul(solution, direction, step)
        residual = torch.addcmul(residual, operator_direction, -step)
        if index + 1 < iteration_count:
            preconditioned = residual * preconditioner
            previous_dot, residual_dot = residual_dot, _compute_dot(residual, preconditioned)
            direction = torch.addcmul(preconditioned, direction, _divide_or_zero(residual_dot, previous_dot))
    return solution, residual


def _compute_dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(tuple(range(1, left.ndim)), keepdim=True)


def _divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return the quotient, or zero if `denominator` has vanished, as it does after one step with one coil."""
    return numerator / threshold(denominator, 1e-20, math.inf)


def to_real_imag(image: Tensor) -> Tensor:
    """Return the complex `image` (slice, channel, z, y, x) as real (slice, channel, 2, z, y, x)."""
    return torch.view_as_real(image.resolve_conj()).movedim(-1, 2).contiguous()


def to_complex(real_imag: Tensor) -> Tensor:
    """Return the real `real_imag` (slice, channel, 2, z, y, x) as complex (slice, channel, z, y, x)."""
    return torch.complex(real_imag[:, :, 0], real_imag[:, :, 1])
