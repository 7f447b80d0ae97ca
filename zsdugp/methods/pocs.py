"""Projection onto convex sets (Haacke et al., J Magn Reson 1991; 92:126), after SENSE has unfolded the image."""

import torch

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.methods.sense import unfold_image
from zsdugp.operators.fourier import to_image, to_kspace
from zsdugp.operators.phase import estimate_windowed_phase

_ITERATION_COUNT = 6  # empirical


def solve(problem: Problem, settings: Settings, context: SolveContext) -> Solution:
    """Return the POCS image of `problem`, with the phase estimated through `settings.phase_window`."""
    image = unfold_image(problem)
    phase = estimate_windowed_phase(image, problem.sampling, settings.phase_window)
    measured, covered = to_kspace(image), problem.sampling.covered.to(image.device)
    for _ in range(_ITERATION_COUNT):
        constrained = phase * (image * phase.conj()).real
        image = to_image(torch.where(covered, measured, to_kspace(constrained)))
    return Solution(image)
