"""The part of the FOV that the cascades process. The rest is background, and keeps only its zero-mean prior."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.networks.cascade import TOTAL_STRIDE
from zsdugp.operators.filters import compute_power

Region = tuple[slice, slice]  # index ranges along y and x
WHOLE_PLANE: Region = slice(None), slice(None)


@dataclass(frozen=True)
class RegionConstants:
    """Empirical."""

    min_background: float = 0.99  # of the background mask, for a pixel to be excluded
    # The calibration can miss a very small object. It shows in the residual, above this multiple of the noise power.
    max_residual_power: float = 20
    margin: int = 4  # pixels
    size_step: int = 16  # pixels; each new size needs new convolution kernels


CONSTANTS = RegionConstants()


def find_signal_region(background_mask: Tensor, residual: Tensor, noise_power: Tensor) -> Region:
    """Return the bounding box of all pixels that may hold signal. It reads tensor values, so it synchronises a GPU.

    Args:
        background_mask: (slice, set, z, y, x), from 0 in the object to 1.
        residual: the data residual (slice, channel, z, y, x) of a solve that suppressed the background.
        noise_power: of `residual`, to whose shape it broadcasts.
    """
    has_residual = compute_power(residual) > CONSTANTS.max_residual_power * noise_power
    has_signal = torch.cat([has_residual, background_mask < CONSTANTS.min_background], 1).flatten(0, 2)
    return _find_range(has_signal.any(2).any(0)), _find_range(has_signal.any(1).any(0))


def _find_range(has_signal: Tensor) -> slice:
    indices = has_signal.nonzero()[:, 0].tolist() or [0]
    # The cascades are invariant only to shifts by their stride.
    start = max(indices[0] - CONSTANTS.margin, 0) // TOTAL_STRIDE * TOTAL_STRIDE
    stop = indices[-1] + 1 + CONSTANTS.margin
    return slice(start, min(stop + (start - stop) % CONSTANTS.size_step, len(has_signal)))
