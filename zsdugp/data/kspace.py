"""The measured data of a reconstruction."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zsdugp.backend.device import CPU, upload_tensor
from zsdugp.data.lines import Lines
from zsdugp.data.pooled import PooledEstimates

if TYPE_CHECKING:
    from zsdugp.calibration.slice_model import SliceModel


@dataclass(frozen=True)
class KSpace:
    """Centred complex64 k-space of independent slices or volumes, with its mask and its calibration inputs.

    `zsdugp.data.validation` builds one from arrays or from lines. Masks stay on the CPU, where reading them does not
    synchronise with a GPU.
    """

    samples: Tensor  # (slice, contrast, coil, z, y, x); a meta tensor, which has only a shape, if `lines` holds them
    mask: Tensor  # boolean (slice, contrast, z, y, x)
    calibration: Tensor | None = None  # (slice, reference contrast, coil, z, y, x); its grid may be smaller
    calibration_mask: Tensor | None = None  # (slice, reference contrast, z, y, x); by default, its nonzero samples
    maps: Tensor | None = None  # (slice, coil, z, y, x)
    noise: Tensor | None = None  # (slice, coil, sample)
    noise_realisation: Tensor | None = None  # like `samples`, with noise of the same distribution and no signal
    phase_coil: Tensor | None = None  # (slice, 1, coil): the virtual coil whose phase the image takes
    lines: Lines | None = None  # the acquired readouts of one volume that is too large to hold densely
    max_dense_sample_count: float = math.inf  # the most samples of `lines` to place on the grid at a time
    pooled: PooledEstimates | None = None  # over all slices of a single-coil scan
    returns_maps: bool = False  # whether its `Result` includes the coil maps
    # In FOVs, for each band of a multiband scan. The reference contrasts of `calibration` are then the bands.
    caipi_shifts: tuple[float, ...] = ()
    # For 2D slices of a series: the calibration that each reuses, or None for all. `Result.models` is then filled.
    models: tuple[SliceModel | None, ...] = ()

    @property
    def shape(self) -> torch.Size:
        """(slice, contrast, coil, z, y, x)"""
        return self.samples.shape

    def select_slices(self, indices: slice | list[int], device: torch.device = CPU) -> KSpace:
        """Return the slices at `indices`, on `device`."""
        arrays: dict[str, Any] = {name: array[indices] for name, array in self.get_tensors().items()}
        for name, array in arrays.items():
            if array.dtype != torch.bool and not array.is_meta:
                arrays[name] = upload_tensor(array, device)
        if self.models:
            arrays["models"] = tuple(self.models[index] for index in torch.arange(len(self.models))[indices])
        return replace(self, **arrays)

    def select_contrasts(self, is_selected: Tensor) -> KSpace:
        """Return the contrasts where the boolean `is_selected` (contrast,) is true."""
        noise = None if self.noise_realisation is None else self.noise_realisation[:, is_selected]
        samples, mask = self.samples[:, is_selected], self.mask[:, is_selected]
        return replace(self, samples=samples, mask=mask, noise_realisation=noise)

    def group_slices_by_mask(self) -> list[list[int]]:
        """Return the indices of slices that have equal masks, and so can be solved together."""
        groups: dict[bytes, list[int]] = {}
        masks = [mask for mask in (self.mask, self.calibration_mask) if mask is not None]
        for index in range(len(self.samples)):
            groups.setdefault(b"".join(mask[index].numpy().tobytes() for mask in masks), []).append(index)
        return list(groups.values())

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensor fields that are set, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
