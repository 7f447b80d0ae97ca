"""A self-tuned method on one coil: fit the signal model, estimate and denoise the image, and assemble its k-space."""

from dataclasses import replace

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.methods.estimate import Estimator
from zsdugp.methods.single_coil.denoising import denoise_estimate
from zsdugp.methods.single_coil.extrapolation import weight_extrapolation
from zsdugp.methods.single_coil.model import SignalModel
from zsdugp.methods.single_coil.noise_retention import compute_noise_kept
from zsdugp.methods.single_coil.slabs import solve_in_slabs
from zsdugp.methods.single_coil.symmetry import estimate_symmetry_confidence
from zsdugp.operators.fourier import GRID, to_image, to_kspace

_AXIS_NAMES = dict(zip(GRID, "zyx", strict=True))


def solve_single_coil(
    estimate_image: Estimator, problem: Problem, settings: Settings, context: SolveContext, pass_count: int
) -> Solution:
    """Return the image and the tuning values of a single-coil scan.

    Args:
        estimate_image: the method's regularised solve, which is called once for each slab.
        problem: a scan with one coil.
        settings: gives the preset and `smoothing`.
        context: receives the progress.
        pass_count: the number of NL-Bayes passes. A more accurate `estimate_image` needs fewer.
    """
    model = SignalModel.from_problem(problem)
    validation_context, slabs_context = context.split_sequential([1, 8])
    confidence = estimate_symmetry_confidence(model, settings, validation_context)
    prior_weights: list[Tensor] = []
    prior = problem.prior

    def solve_slab(slab: Problem, slab_context: SolveContext) -> Tensor:
        nonlocal prior
        estimation_context, denoising_context = slab_context.split_sequential([3, 1])
        estimate = estimate_image(replace(slab, prior=prior), settings, estimation_context)
        prior = estimate.prior
        prior_weights.append(estimate.prior_weight)
        return denoise_estimate(slab, estimate, pass_count, denoising_context)

    image = solve_in_slabs(solve_slab, model.problem, slabs_context)
    noise_kept = compute_noise_kept(image, model.problem, settings.smoothing)

    # The decay is reapplied, since the image of a fully sampled scan has it too.
    predicted = to_kspace(image) * model.envelope
    # Every column loses the same absolute amount of noise, since smoothed interference would resemble tissue.
    residual = to_image((model.kspace - predicted) * model.measured_mask, (-1,))
    residual = to_kspace(residual * (1 - (1 - noise_kept) * model.noise_variance.rsqrt()), (-1,))
    kspace = model.echo.centre_kspace(weight_extrapolation(predicted, model, confidence) + residual, -1)

    max_noise_std = model.noise_variance.amax(GRID, keepdim=True).sqrt()
    tuning = {
        "prior_weight": settings.smoothing * torch.stack(prior_weights).mean(0),
        "noise_kept": noise_kept,
        "noisiest_column": settings.smoothing * max_noise_std.expand_as(noise_kept),
        "n_outliers": model.outlier_count,
        "symmetry_trust": confidence.global_factor,
        **{f"decay_{_AXIS_NAMES[axis]}": slope for axis, slope in model.decay_slopes.items()},
        **{f"echo_shift_{_AXIS_NAMES[axis]}": shift for axis, shift in model.echo.shifts.items()},
    }
    image = to_image(kspace) * problem.maps[:, :, 0].conj()
    return Solution(image, {name: values.flatten(1) for name, values in tuning.items()}, prior)
