"""Zero filling: the coil-combined inverse Fourier transform of the measured samples. Aliases are not unfolded."""

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution


def solve(problem: Problem, settings: Settings, context: SolveContext) -> Solution:
    """Return the adjoint of the encoding of `problem`, applied to its data."""
    return Solution(problem.zero_filled)
