"""What a reconstruction returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic

import torch
from torch import Tensor

from zsdugp.config.settings import Settings
from zsdugp.data.tensors import ArrayT
from zsdugp.networks.prior import Prior

if TYPE_CHECKING:
    from zsdugp.calibration.slice_model import SliceModel


@dataclass(frozen=True)
class Result(Generic[ArrayT]):
    """The images of `reconstruct`. Arrays are NumPy if `kspace` was, and otherwise tensors on its device.

    Attributes:
        image: complex64 (..., contrast, z, y, x), in the input's units.
        noise_std: (...,), the noise in one k-space sample, from which the regularisation was set.
        settings: the settings that were used.
        device: the device that solved the last batch.
        shortened: whether `time_budget` truncated the fit.
        tuning: arrays (..., contrast) by name, of what the method chose for each image.
        prior: the network weights that solved the scan, with the method zsdugp, and otherwise None.
        maps: with `return_maps`, complex64 (..., coil, z, y, x): the sensitivities that turn `image` into coil images.
            Where the object wraps around, they are the first of two sets.
    """

    image: ArrayT
    noise_std: ArrayT
    settings: Settings
    device: str
    shortened: bool
    tuning: dict[str, ArrayT] = field(default_factory=dict)
    prior: Prior | None = None
    maps: ArrayT | None = None
    models: tuple[SliceModel | None, ...] = field(default=(), repr=False)  # internal; see `KSpace.models`

    @property
    def fell_back(self) -> bool:
        """Whether SENSE replaced a failed fit. `tuning["fell_back"]` gives the fraction of each image's planes."""
        return "fell_back" in self.tuning


def concatenate_results(results: Sequence[Result[Tensor]]) -> Result[Tensor]:
    """Return the results of consecutive slices as one, with the first prior. Missing tuning values are 0."""
    if len(results) == 1:
        return results[0]
    tuning = {
        name: torch.cat([result.tuning.get(name, torch.zeros(result.image.shape[:2])) for result in results])
        for name in dict.fromkeys(name for result in results for name in result.tuning)
    }
    return replace(
        results[0],
        image=torch.cat([result.image for result in results]),
        noise_std=torch.cat([result.noise_std for result in results]),
        device=results[-1].device,
        shortened=any(result.shortened for result in results),
        tuning=tuning,
        models=tuple(model for result in results for model in result.models),
        maps=None if results[0].maps is None else torch.cat([each.maps for each in results if each.maps is not None]),
    )


def select_result(result: Result[Tensor], index: int) -> Result[Tensor]:
    """Return the slice at `index` of `result`, without its model."""
    return replace(map_arrays(lambda array: array[index, None], result), models=())


def map_arrays(function: Callable[[Tensor], Any], result: Result[Tensor]) -> Result[Any]:
    """Return `result` with `function` applied to each of its arrays."""
    tuning = {name: function(values) for name, values in result.tuning.items()}
    maps = None if result.maps is None else function(result.maps)
    return replace(result, image=function(result.image), noise_std=function(result.noise_std), tuning=tuning, maps=maps)
