"""Conversion of multiband slice groups to a `Problem` over the extended FOV of `operators.multiband`."""

import math
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from zsdugp.calibration.output_mapping import OutputMapping
from zsdugp.calibration.preparation import calibrate_batch
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.problem import Problem
from zsdugp.networks.prior import Prior
from zsdugp.operators.multiband import MultibandOperator, concatenate_bands, extend_lines, split_bands


@dataclass(frozen=True)
class MultibandMapping(OutputMapping):
    """Its arrays have one slice for each band, except `noise_std`. Its results have the bands along z."""

    @property
    def band_count(self) -> int:
        return len(self.output_maps) // len(self.noise_std)

    def restore_image(self, solution: Tensor, coil_residual: Tensor | None = None) -> Tensor:
        """Return the images (slice, contrast, band, y, x) of `solution` (slice, channel, 1, band * y, x)."""
        images = super().restore_image(split_bands(solution, self.band_count))
        return self._stack_bands(images) / math.sqrt(self.band_count)

    def restore_maps(self, maps: Tensor) -> Tensor:
        """Return the caller's sensitivities (slice, coil, band, y, x), from the problem's `maps`."""
        return self._stack_bands(super().restore_maps(split_bands(maps, self.band_count)))

    def _stack_bands(self, array: Tensor) -> Tensor:
        return array[:, :, 0].unflatten(0, (-1, self.band_count)).transpose(1, 2)


def calibrate_multiband(
    batch: KSpace, settings: Settings, shape: list[int], prior: Prior | None
) -> tuple[Problem, OutputMapping]:
    """Return the results of `calibrate_batch`, which has the same arguments, for a `batch` with `caipi_shifts`."""
    band_count = len(batch.caipi_shifts)
    assert batch.calibration is not None and batch.calibration_mask is not None
    # Each band becomes a slice with its own reference. Their equal samples give them the same virtual coils.
    bands = replace(
        batch.select_slices(
            [index for index in range(batch.shape[0]) for _ in range(band_count)], batch.samples.device
        ),
        calibration=batch.calibration.flatten(0, 1)[:, None],
        calibration_mask=batch.calibration_mask.all(1, keepdim=True).repeat_interleave(band_count, 0),
    )
    problem, mapping = calibrate_batch(bands, settings, shape, prior)
    problem = Problem(
        kspace=problem.kspace[::band_count],
        mask=problem.mask,
        maps=concatenate_bands(problem.maps, band_count),
        background_mask=concatenate_bands(problem.background_mask, band_count),
        phase_contrasts=problem.phase_contrasts,
        prior=prior,
    )
    mapping = replace(MultibandMapping(**vars(mapping)), noise_std=mapping.noise_std[::band_count])
    return extend_problem(problem, batch.caipi_shifts), mapping


def extend_problem(problem: Problem, caipi_shifts: tuple[float, ...]) -> Problem:
    """Return `problem`, whose maps are concatenated along y, with its k-space encoded as bands with `caipi_shifts`."""
    band_count = len(caipi_shifts)
    return replace(
        problem,
        kspace=extend_lines(problem.kspace, band_count),
        mask=extend_lines(problem.mask, band_count),
        make_encoding=partial(MultibandOperator, caipi_shifts),
        band_count=band_count,
    )
