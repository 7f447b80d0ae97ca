"""The reference volume of each slice, and the check of whether its calibration still applies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.calibration.slice_model import SliceModel
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.problem import Problem
from zsdugp.data.result import Result
from zsdugp.execution import Executor
from zsdugp.networks.prior import Prior
from zsdugp.operators.filters import compute_power
from zsdugp.operators.phase import estimate_local_phase
from zsdugp.reconstruction import reconstruct
from zsdugp.series.echo_train import EchoHistory


@dataclass(frozen=True)
class ReuseConstants:
    """Empirical, dimensionless limits."""

    # Coil maps apply while the residual energy is under this multiple of the reference's, plus this fraction of the
    # data's energy. A volume with much more signal than the reference calibrates better.
    max_residual_ratio: float = 1.5
    max_residual_fraction: float = 0.001
    max_energy_ratio: float = 2
    phase_sigma: float = 2.5  # pixels: the Gaussian width of the phase estimate


CONSTANTS = ReuseConstants()


@dataclass(frozen=True)
class Reference:
    """A solved volume of one slice, on the CPU. Energies are in units of the noise variance."""

    model: SliceModel
    phase: Tensor  # (1, channel, z, y, x): the smooth phase factor of its image
    mask: Tensor  # (contrast, z, y, x), on the grid of the caller's k-space
    energy: float
    residual_energy: float

    @classmethod
    def from_model(cls, model: SliceModel, kspace: KSpace) -> Reference:
        """Return the reference for the one slice `kspace`, which `model` solves."""
        problem = model.build_problem(kspace.samples, kspace.mask[0])
        return cls(model, estimate_phase(model), kspace.mask[0], *measure_energies(problem, model.image)[0])

    def fits(self, energy: float, residual_energy: float) -> bool:
        """Return whether a volume with these results of `measure_energies` can use this calibration."""
        limit = CONSTANTS.max_residual_ratio * self.residual_energy + CONSTANTS.max_residual_fraction * energy
        return residual_energy <= limit and energy <= CONSTANTS.max_energy_ratio * self.energy


@dataclass
class SliceState:
    """What the volumes of one slice pass on to each other."""

    reference: Reference | None = None
    shot_count: int = 0
    echo_history: EchoHistory | None = None


@dataclass(frozen=True)
class VolumeSolver:
    """The arguments of `zsdugp.reconstruct` that the slices of one volume share."""

    settings: Settings
    prior: Prior | None
    executor: Executor
    context: SolveContext

    def solve(self, kspace: KSpace, models: Sequence[SliceModel | None]) -> Result[Tensor]:
        """Reconstruct `kspace` with the calibration of `models`, or with a new one if they are None."""
        kspace = replace(kspace, models=tuple(models))
        return reconstruct(
            kspace, settings=self.settings, prior=self.prior, cluster=self.executor, context=self.context
        )

    def calibrate(self, kspace: KSpace) -> SliceModel:
        """Return the calibration of the one slice `kspace`, whose contrasts all have samples."""
        settings, context = self.settings.replace(method="sense", preset="fast"), self.context.select_range(0, 0)
        (model,) = replace(self, settings=settings, prior=None, context=context).solve(kspace, [None]).models
        assert model is not None
        # SENSE ignores `smoothing`, which acts as a factor on the noise level.
        mapping = replace(model.output_mapping, noise_std=model.output_mapping.noise_std / settings.smoothing)
        return replace(model, output_mapping=mapping, scale=model.scale * settings.smoothing)


def measure_energies(problem: Problem, image: Tensor) -> list[list[float]]:
    """Return the energy of the data, and that of the residual of `image`, for each slice of `problem`."""
    energy = compute_power(problem.kspace).flatten(1).sum(1)
    explained = (image.conj() * (2 * problem.zero_filled - problem.encoding.normal(image))).real.flatten(1).sum(1)
    return torch.stack([energy, energy - explained], 1).tolist()


def estimate_phase(model: SliceModel) -> Tensor:
    """Return the smooth phase factor (slice, channel, z, y, x) of the image of `model`."""
    return estimate_local_phase(model.image, model.maps, CONSTANTS.phase_sigma)
