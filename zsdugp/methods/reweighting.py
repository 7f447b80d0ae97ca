"""Iteratively reweighted least squares with a soft per-pixel phase constraint and an edge-preserving prior."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.backend.context import Deadline, SolveContext
from zsdugp.backend.graphs import run_graphed_loop
from zsdugp.config.presets import SCHEDULES
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem
from zsdugp.methods.estimate import Estimate, estimate_snr
from zsdugp.methods.regularisers.joint import JointPrior
from zsdugp.methods.regularisers.local import LocalPrior
from zsdugp.operators.filters import apply_ramp
from zsdugp.operators.phase import estimate_local_phase
from zsdugp.operators.solver import solve_cg, to_complex, to_real_imag


@dataclass(frozen=True)
class ReweightingConstants:
    """All values are empirical, and dimensionless unless a unit is given."""

    initial_cg_iteration_count: int = 4
    round_cg_iteration_count: int = 6
    final_cg_iteration_count: int = 14
    initial_tikhonov_weight: float = 0.03
    momentum: float = 0.55  # fraction of the previous round's update; it saves a quarter of the iterations
    # The annealing factor, which flattens the weights, decays from this value to 1 over this fraction of the rounds.
    initial_annealing_factor: float = 10
    annealing_fraction: float = 0.6
    # The weights fall as the SNR rises, until a few CG iterations no longer extrapolate the skipped lines. So the
    # pilot is computed at no more than this SNR, and only the final solve uses the true noise level.
    max_pilot_snr: float = 50
    debias_snrs: tuple[float, float] = (10, 30)  # the debias fraction rises from 0 to 1 between these
    prior_weight_reduction: float = 0.4  # fraction, at a debias fraction of 1
    phase_sigma: float = 2.5  # pixels
    round_cost: float = 3  # the duration of a round, in multiples of the initial solve
    min_round_count: int = 3  # regardless of the deadline


CONSTANTS = ReweightingConstants()


def estimate_image(problem: Problem, settings: Settings, context: SolveContext) -> Estimate:
    """Return the debiased estimate of `problem`, after the rounds of `settings.preset` that `context` has time for."""
    return _debias_pilot(problem, estimate_pilot(problem, SCHEDULES[settings.preset].reweighting_count, context))


def estimate_pilot(problem: Problem, round_count: int, context: SolveContext) -> Estimate:
    """Return a smooth estimate of `problem`, by alternating between the image and its phase and prior weights.

    The deadline of `context` may reduce `round_count`, the number of alternations.
    """
    penalty = (CONSTANTS.initial_tikhonov_weight + problem.background_weight)[:, :, None]
    phase = torch.ones_like(problem.zero_filled)
    start_time = time.monotonic()
    real_imag = _solve_regularised(problem, phase, penalty.mul, penalty, None, CONSTANTS.initial_cg_iteration_count)
    if not context.is_optional:
        round_count = _limit_round_count(round_count, time.monotonic() - start_time, context.deadline)
    snr_excess = (estimate_snr(real_imag) / CONSTANTS.max_pilot_snr).clamp_min(1)[..., None]
    prior_weight = torch.ones_like(snr_excess[:, :, 0])
    previous_image = to_complex(real_imag)

    def run_round(annealing_factor: Tensor) -> None:
        latest_image = phase * to_complex(real_imag)
        image = torch.lerp(previous_image, latest_image, 1 + CONSTANTS.momentum)
        previous_image.copy_(latest_image)
        phase.copy_(_estimate_phase(problem, image))
        initial = to_real_imag(image * phase.conj())
        prior = _build_prior(problem, initial / snr_excess, annealing_factor, prior_weight, len(problem.mask) > 1)
        iteration_count = CONSTANTS.round_cg_iteration_count
        real_imag.copy_(_solve_regularised(problem, phase, prior, prior.diagonal, initial, iteration_count))

    annealed = torch.arange(round_count, device=real_imag.device) / (CONSTANTS.annealing_fraction * round_count)
    run_graphed_loop(run_round, [CONSTANTS.initial_annealing_factor ** (1 - annealed).clamp_min(0)], context)
    return Estimate(phase, real_imag, prior_weight)


def compute_debias_fraction(real_imag: Tensor) -> Tensor:
    """Return the fraction (slice, channel, 1, 1, 1) of the prior's shrinkage to undo, from 0 to 1.

    It follows the highest SNR among the channels of each slice of `real_imag` (slice, channel, 2, z, y, x).
    """
    max_snr = estimate_snr(real_imag).amax(1, keepdim=True)
    return apply_ramp(max_snr, *CONSTANTS.debias_snrs).expand(-1, real_imag.shape[1], -1, -1, -1)


def _estimate_phase(problem: Problem, image: Tensor) -> Tensor:
    """Return the smooth phase factor of `image`. With `problem.phase_contrasts`, all contrasts share one."""
    if not problem.phase_contrasts:
        return estimate_local_phase(image, problem.maps, CONSTANTS.phase_sigma)
    contrasts = image.unflatten(1, (-1, problem.set_count)).unbind(1)
    positive_sum = torch.stack([contrasts[index] for index in problem.phase_contrasts]).sum(0)
    return estimate_local_phase(positive_sum, problem.maps, CONSTANTS.phase_sigma).repeat(1, len(contrasts), 1, 1, 1)


def _build_prior(
    problem: Problem, real_imag: Tensor, annealing_factor: Tensor | float, prior_weight: Tensor, is_joint: bool
) -> LocalPrior | JointPrior:
    if is_joint:
        return JointPrior(real_imag, problem.background_weight, annealing_factor, prior_weight, problem.set_count)
    return LocalPrior(real_imag, problem.background_weight, annealing_factor, prior_weight)


def _limit_round_count(round_count: int, solve_seconds: float, deadline: Deadline) -> int:
    """Return the number of rounds that fit before `deadline`. Stopping midway would leave the annealing incomplete."""
    round_seconds = CONSTANTS.round_cost * solve_seconds + 1e-6
    max_count = deadline.remaining_seconds / round_seconds - 1  # one round's time is reserved for `_debias_pilot`
    planned_count = int(min(round_count, max(max_count, CONSTANTS.min_round_count)))
    deadline.was_truncated |= planned_count < round_count
    return planned_count


def _debias_pilot(problem: Problem, pilot: Estimate) -> Estimate:
    """Solve once more, with the prior's mean at an SNR-dependent fraction of the real part of `pilot`.

    A zero-mean prior shrinks small lesions and widens edges. This restores their contrast, and some noise.
    """
    is_single_coil, is_multi_contrast = problem.kspace.shape[2] == 1, len(problem.mask) > 1
    # With one coil and several contrasts, NL-Bayes debiases instead, with less noise.
    debias_fraction = compute_debias_fraction(pilot.real_imag) * (not (is_single_coil and is_multi_contrast))
    prior_mean = to_real_imag((debias_fraction * pilot.real_imag[:, :, 0]).to(pilot.phase.dtype))
    prior_weight = 1 - CONSTANTS.prior_weight_reduction * debias_fraction
    # One coil benefits from the covariance of the real and imaginary parts. That is slow, and matters mainly here.
    is_joint = is_multi_contrast or is_single_coil
    if problem.phase_contrasts:  # parameter maps depend on small contrast differences, which a joint prior shrinks
        prior_weight, is_joint = torch.ones_like(prior_weight), False
    prior = _build_prior(problem, pilot.real_imag, 1.0, prior_weight, is_joint)
    phase, iteration_count, prior_rhs = pilot.phase, CONSTANTS.final_cg_iteration_count, prior(prior_mean)
    result = _solve_regularised(problem, phase, prior, prior.diagonal, pilot.real_imag, iteration_count, prior_rhs)
    return Estimate(phase, result, prior_weight)


def _solve_regularised(
    problem: Problem,
    phase: Tensor,
    apply_prior: Callable[[Tensor], Tensor],
    prior_diagonal: Tensor,
    initial: Tensor | None,
    iteration_count: int,
    prior_rhs: Tensor | float = 0,
) -> Tensor:
    """Minimise the data residual plus a quadratic penalty, whose gradient is `apply_prior(x) - prior_rhs`.

    The unknown x is (slice, channel, 2, z, y, x): the real and imaginary parts of the image with `phase` removed.
    """
    conjugate = phase.conj().resolve_conj()

    def apply_system(real_imag: Tensor) -> Tensor:
        return apply_prior(real_imag).add_(
            to_real_imag(problem.encoding.normal(to_complex(real_imag).mul_(phase)).mul_(conjugate))
        )

    rhs = to_real_imag(conjugate * problem.zero_filled).add_(prior_rhs)
    preconditioner = 1 / (problem.encoding.normal_diagonal[:, :, None] + prior_diagonal)
    return solve_cg(apply_system, rhs, iteration_count, initial, preconditioner)
