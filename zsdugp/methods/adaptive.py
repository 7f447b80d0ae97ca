"""The method `adaptive`: an iteratively reweighted solve with a soft phase constraint, and no network."""

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.methods.reweighting import estimate_image
from zsdugp.methods.single_coil.solver import solve_single_coil


def solve(problem: Problem, settings: Settings, context: SolveContext) -> Solution:
    """Reconstruct `problem` with `settings.preset` and `settings.smoothing`, and report progress to `context`."""
    if problem.kspace.shape[2] == 1:
        return solve_single_coil(estimate_image, problem, settings, context, pass_count=3)
    return estimate_image(problem, settings, context).to_solution(problem, settings)
