"""The calibration and solution of a slice, retained for the later volumes of its series."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.calibration.multiband import extend_problem
from zsdugp.calibration.output_mapping import OutputMapping
from zsdugp.data.problem import Problem
from zsdugp.networks.prior import Prior
from zsdugp.operators.coils import mix_coils
from zsdugp.operators.fourier import crop_or_pad


@dataclass(frozen=True)
class SliceModel:
    """Every tensor has the slices as its first axis."""

    maps: Tensor  # as in `Problem`
    background_mask: Tensor
    output_mapping: OutputMapping
    scale: Tensor  # (slice,): the divisor of the samples that were calibrated
    image: Tensor  # (slice, channel, z, y, x): the solution, in units of the noise
    caipi_shifts: tuple[float, ...] = ()  # of a multiband scan, whose bands are concatenated along y

    @classmethod
    def from_models(cls, models: Sequence[SliceModel], device: torch.device) -> SliceModel:
        """Return `models`, which have equal shapes, as one batch on `device`."""
        return _map_tensors(lambda *arrays: upload_tensor(torch.cat(arrays), device), *models)

    def select_slice(self, index: int) -> SliceModel:
        """Return a copy of the slice at `index`, on the CPU."""
        return _map_tensors(lambda array: array.chunk(len(self.scale))[index].to("cpu", copy=True), self)

    def build_problem(self, samples: Tensor, mask: Tensor, prior: Prior | None = None) -> Problem:
        """Return the problem of `samples` (slice, contrast, coil, z, y, x), in the caller's units, and their `mask`."""
        band_count, shape = len(self.caipi_shifts) or 1, self.output_mapping.output_maps.shape[-3:]
        mask = crop_or_pad(mask, shape)
        weights = upload_tensor(mask, samples.device)[:, None] / self.scale[:, None, None, None, None, None]
        kspace = mix_coils(self.output_mapping.input_transform[::band_count], crop_or_pad(samples, shape) * weights)
        problem = Problem(kspace, mask, self.maps, self.background_mask, prior=prior, is_final=False)
        return extend_problem(problem, self.caipi_shifts) if self.caipi_shifts else problem

    def restore_image(self, image: Tensor, grid: Sequence[int]) -> Tensor:
        """Return `image` (slice, channel, z, y, x) as `solve_batch` does for k-space on `grid` (..., y, x)."""
        gain = math.sqrt(math.prod(self.output_mapping.shape[-2:]) / math.prod(grid[-2:]))
        return self.output_mapping.restore_image(image) * (gain * self.scale[:, None, None, None, None])


def _map_tensors(function: Callable[..., Tensor], *records: Any) -> Any:
    """Return the first of `records`, with `function` applied to each tensor field of all of them."""
    changes = {}
    for name, value in vars(records[0]).items():
        values = [getattr(record, name) for record in records]
        if isinstance(value, Tensor | OutputMapping):
            changes[name] = function(*values) if isinstance(value, Tensor) else _map_tensors(function, *values)
    return replace(records[0], **changes)
