"""The denoised image of a self-tuned method, factored into a smooth phase and a nearly real image."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.networks.prior import Prior
from zsdugp.operators.fourier import GRID
from zsdugp.operators.solver import to_complex


@dataclass(frozen=True)
class Estimate:
    """An image in units of the noise standard deviation, before any noise is restored."""

    phase: Tensor  # complex (slice, channel, z, y, x), of magnitude 1
    real_imag: Tensor  # (slice, channel, 2, z, y, x): the image with `phase` removed
    prior_weight: Tensor  # (slice, channel, 1, 1, 1): the regularisation, relative to that set by the noise level
    prior: Prior | None = None  # the network that solved the batch

    @property
    def image(self) -> Tensor:
        """A new complex tensor (slice, channel, z, y, x)."""
        return self.phase * to_complex(self.real_imag)

    def to_solution(self, problem: Problem, settings: Settings) -> Solution:
        """Return the solution of `problem`, whose tuning `prior_weight` includes `settings.smoothing`."""
        prior_weight = settings.smoothing * self.prior_weight[:, :: problem.set_count].flatten(1)
        return Solution(self.image, {"prior_weight": prior_weight}, self.prior)


Estimator = Callable[[Problem, Settings, SolveContext], Estimate]


def estimate_snr(real_imag: Tensor) -> Tensor:
    """Return the power-weighted RMS magnitude (slice, channel, 1, 1, 1) of `real_imag` (slice, channel, 2, z, y, x).

    For an image in units of the noise standard deviation, this is the SNR of its bright regions.
    """
    power = real_imag.square().sum(2)
    return (power.square().sum(GRID, keepdim=True) / power.sum(GRID, keepdim=True).clamp_min(1e-12)).sqrt()
