"""ZS-DUGP, the default method: an unrolled network that is fitted to each scan without reference data.

1. Solve the scan with the pretrained cascades (`networks.unrolled`).
2. Fit the last cascades to simulated scans of that solution (`zero_shot`), and rerun them.
3. If the preset asks for it, average with the solution of the mirrored scan.
4. For several contrasts from one coil, average with the estimate of a local covariance prior (`reweighting`).
5. Restore part of the measured noise and faint detail (`texture`, or `single_coil` for one coil).
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from zsdugp.backend.context import DeadlineExceeded, SolveContext
from zsdugp.backend.device import get_batch_size
from zsdugp.config.presets import SCHEDULES
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.methods import reweighting, zero_shot
from zsdugp.methods.estimate import Estimate
from zsdugp.methods.network_input import build_central_input, build_input, build_mirrored_input, find_network_axes
from zsdugp.methods.single_coil.solver import solve_single_coil
from zsdugp.methods.texture import restore_texture
from zsdugp.networks.prior import Prior, get_fit_step_count, needs_fit
from zsdugp.networks.unrolled import CASCADE_COUNT, run_cascades, start_solve
from zsdugp.networks.weights import get_network
from zsdugp.operators.fourier import PLANE, mirror_grid
from zsdugp.operators.solver import to_real_imag

# The approximate durations of a training step and of step 4, in multiples of a cascade's. They weight the progress.
_FIT_STEP_COST, _JOINT_PRIOR_COST = 0.8, 8
# Empirical. The errors of the network and of the covariance prior are partly independent. With several coils, the
# covariance prior is too much worse for the mean to gain.
_JOINT_PRIOR_WEIGHT = 0.4


def solve(problem: Problem, settings: Settings, context: SolveContext) -> Solution:
    """Reconstruct `problem` with the preset, smoothing and seed of `settings`, and report progress to `context`."""
    if problem.kspace.shape[2] == 1:
        return solve_single_coil(estimate_image, problem, settings, context, pass_count=2)
    estimate = estimate_image(problem, settings, context)
    solution = estimate.to_solution(problem, settings)
    if problem.phase_contrasts or not problem.is_final:
        return solution
    image, coil_residual = restore_texture(problem, estimate, settings.smoothing)
    return replace(solution, image=image, coil_residual=coil_residual)


def estimate_image(problem: Problem, settings: Settings, context: SolveContext) -> Estimate:
    """Return the denoised estimate of `problem`: steps 1 to 4, of which the deadline of `context` may skip 2 to 4."""
    if problem.phase_contrasts:  # QALAS: the network has more error and more T1 bias than the reweighted solve
        estimate = reweighting.estimate_image(problem, settings, context)
        return replace(estimate, prior=problem.prior or Prior.from_initial_weights())

    axes = find_network_axes(problem)
    problem, device = problem.move_axes(axes, PLANE), problem.kspace.device
    schedule, frozen_count = SCHEDULES[settings.preset], zero_shot.CONSTANTS.frozen_cascade_count
    frozen, trainable = range(frozen_count), range(frozen_count, CASCADE_COUNT)
    shape = problem.kspace.shape
    step_count = get_fit_step_count(settings, shape) * needs_fit(settings, problem.prior, shape)
    averages_mirror = schedule.averages_mirror and problem.band_count == 1  # mirroring would mix the bands
    averages_joint_prior = schedule.averages_joint_prior and shape[1] > 1 and shape[2] == 1
    costs = [_FIT_STEP_COST * step_count, CASCADE_COUNT * averages_mirror, _JOINT_PRIOR_COST * averages_joint_prior]
    contexts = context.split_sequential([len(frozen), len(trainable), *costs])
    frozen_context, trainable_context, fit_context, mirror_context, joint_context = contexts

    # 1. Solve. The state after the frozen cascades is kept for the second solve.
    prior = zero_shot.select_prior(problem, settings.seed)
    # Slices that are solved in batches would share one bounding box, and so depend on each other.
    skips_background = get_batch_size(device, shape[1:].numel()) == 1
    state = start_solve(build_input(problem), schedule.iteration_count, skips_background)
    frozen_state = run_cascades(_iterate_cascades(prior, frozen, device, frozen_context), state)
    state = run_cascades(_iterate_cascades(prior, trainable, device, trainable_context), frozen_state)

    # 2. Fit on the central slice, and solve again unless the fit was rejected.
    if step_count:
        with suppress(DeadlineExceeded):
            scan, image = build_central_input(problem), state.image[len(state.image) // 2, None]
            fit_context = fit_context.as_optional()
            weights = zero_shot.fit_weights(prior.weights, scan, image, step_count, settings.seed, fit_context)
            if weights is not prior.weights:
                prior = Prior(weights, len(problem.mask))
                state = run_cascades(_iterate_cascades(prior, trainable, device, SolveContext()), frozen_state)

    # 3. Average with the mirrored solve.
    image = state.image
    if averages_mirror:
        with suppress(DeadlineExceeded):
            mirrored = start_solve(build_mirrored_input(problem), schedule.iteration_count, skips_background)
            cascades = _iterate_cascades(prior, range(CASCADE_COUNT), device, mirror_context.as_optional())
            image = (image + mirror_grid(run_cascades(cascades, mirrored).image).conj()) / 2

    # 4. Average with the joint prior's estimate.
    if averages_joint_prior:
        with suppress(DeadlineExceeded):
            estimate = reweighting.estimate_image(problem, settings.replace(preset="fast"), joint_context.as_optional())
            image = image.lerp(estimate.image, _JOINT_PRIOR_WEIGHT)

    phase = state.extractor.estimate_phase(image.flatten(0, 2)).view(image.shape)
    image, phase = (array.movedim(PLANE, axes).contiguous() for array in (image, phase))
    prior_weight = torch.ones_like(image.real[..., :1, :1, :1])
    return Estimate(phase, to_real_imag(image * phase.conj()), prior_weight, replace(prior, is_fitted_to_scan=True))


def _iterate_cascades(prior: Prior, indices: range, device: torch.device, context: SolveContext) -> Iterator[nn.Module]:
    """Yield the cascades at `indices`, and complete one step of `context` after each."""
    cascades = get_network(prior.weights, device).cascades
    return (cascades[indices[step]] for step in context.iterate_steps(len(indices)))
