"""Checks for scans that would otherwise reconstruct into a wrong image without an error."""

import logging

from torch import Tensor

from zsdugp.config.limits import MIN_MATRIX
from zsdugp.data.kspace import KSpace
from zsdugp.errors import InputError
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import get_offsets
from zsdugp.operators.sampling import Sampling

logger = logging.getLogger(__name__)

# Noise is as strong at the edge of k-space as at its centre. Nothing that is centred is this much stronger.
_MAX_EDGE_POWER_RATIO = 5
# The k-space peak is off centre at this fraction of the lines, if it has this many times the median line energy.
_MAX_PEAK_OFFSET, _MIN_PEAK_RATIO, _MIN_LINE_COUNT = 0.15, 8, 24


def check_plausible(kspace: KSpace, coil_count: int) -> None:
    """Check slices with equal masks. `coil_count` is the number of coils after compression."""
    masks = kspace.mask[0]
    for mask, energy in zip(masks, compute_power(kspace.samples).sum((0, 2)).cpu(), strict=True):
        for name, other_axes in (("z", (1, 2)), ("y", (0, 2)), ("x", (0, 1))):
            if len(acquired := mask.any(other_axes)) == 1:
                continue
            lines = get_offsets(len(acquired))[acquired]
            profile = (energy.sum(other_axes) / mask.sum(other_axes))[acquired]
            _check_centre_was_acquired(lines, name)
            _check_centred(lines, profile, len(acquired), name)
            if acquired.all() and len(lines) >= _MIN_LINE_COUNT:
                _warn_if_unpadded(lines, profile, name)
    sampling = Sampling(masks).within_band
    if (width := min(sampling.band[1:])) < MIN_MATRIX:
        raise InputError(f"the acquired samples span only {width} lines, and {MIN_MATRIX} are needed; check the scan")
    if sampling.is_accelerated and sampling.covered.sum() > 1.3 * coil_count * sampling.mask.sum():
        logger.warning(
            "the acceleration is higher than the number of coils, %d, so some detail is inferred and may be wrong",
            coil_count,
        )


def _check_centre_was_acquired(lines: Tensor, axis: str) -> None:
    """`lines` are the offsets of the acquired ones from the centre."""
    before, after = lines[lines <= 0], lines[lines >= 0]
    if not (len(before) and len(after)) or after[0] - before[-1] > 4 + 2 * lines.diff().median():
        raise InputError(
            f"the image data lack the centre of k-space along {axis}; check that the scan is complete, "
            "that it is centred, as fftshift does, and that central lines are not marked as calibration only"
        )


def _check_centred(lines: Tensor, energy: Tensor, size: int, axis: str) -> None:
    inner, outer = energy[lines.abs() <= size / 16], energy[lines.abs() >= size * 7 / 16]
    if len(inner) and len(outer) and outer.median() > _MAX_EDGE_POWER_RATIO * inner.median():
        raise InputError(
            f"the signal lies at the edge of k-space along {axis}; centre it first, as fftshift or roll do"
        )


def _warn_if_unpadded(lines: Tensor, energy: Tensor, axis: str) -> None:
    """A partial Fourier scan stored without its skipped lines resembles a full one with an off-centre peak."""
    smoothed = energy.unfold(0, 5, 1).median(1).values  # a spike has no strong neighbours
    peak_offset = lines[2:-2][smoothed == smoothed.max()].float().mean()
    if abs(peak_offset) > _MAX_PEAK_OFFSET * len(lines) and smoothed.max() > _MIN_PEAK_RATIO * energy.median():
        logger.warning(
            "the echo lies far from the middle along %s; for a partial Fourier scan, add the skipped lines as zeros, "
            "or state the full matrix, so that they are restored",
            axis,
        )
