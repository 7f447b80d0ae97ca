"""Correction of B0 distortion, by resampling the complex image along the readout and scaling it by the Jacobian."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.data.tensors import ArrayT, broadcast_argument, to_tensor
from zsdugp.errors import InputError
from zsdugp.operators.filters import blur_image
from zsdugp.operators.fourier import GRID, crop_or_pad, to_image, to_kspace


@dataclass(frozen=True)
class DistortionConstants:
    """Dimensionless unless a unit is given."""

    upsampling: int = 8  # of the Fourier interpolation; linear interpolation then loses under 2% at the band's edge
    min_displacement: float = 0.05  # pixels; a map in kHz, mT or T stays below it
    max_invalid_fraction: float = 0.05  # of the object, which a map may fold or move out of the FOV
    # The object is where the blurred magnitude exceeds a fraction of its peak and a multiple of its lowest decile.
    object_sigma: float = 1.5  # pixels
    object_fraction: float = 0.15
    background_ratio: float = 2.0


CONSTANTS = DistortionConstants()


def correct_distortion(image: ArrayT, b0_hz: ArrayT, pixel_bandwidth_hz: float) -> ArrayT:
    """Return `image` with the displacement and the intensity error of B0 inhomogeneity removed.

    Args:
        image: (..., y, x), with the readout along x. A complex image is interpolated more accurately than a magnitude.
        b0_hz: the off-resonance at the true position of each pixel, which broadcasts to `image`. A positive value
            has displaced the signal toward higher x.
        pixel_bandwidth_hz: per pixel of `image`, which is 1 / (dwell time * sample count) without interpolation.

    Raises:
        InputError: `b0_hz` has the wrong shape, or values that are implausible in Hz.
    """
    pixels, field_hz = to_tensor("image", image), to_tensor("b0_hz", b0_hz)
    check_field(field_hz, pixel_bandwidth_hz)
    field_hz = broadcast_argument("b0_hz", field_hz, tuple(pixels.shape), "..., y, x")
    corrected = undo_displacement(pixels, field_hz / pixel_bandwidth_hz)
    return corrected.to(image.device) if isinstance(image, Tensor) else corrected.numpy()


def check_field(field_hz: Tensor, pixel_bandwidth_hz: float) -> None:
    """Raise `InputError` unless `field_hz` is real, finite, and either zero or large enough to be in Hz."""
    if not 0 < abs(pixel_bandwidth_hz) < math.inf:
        raise InputError(f"pixel_bandwidth_hz is {pixel_bandwidth_hz}; give the readout's bandwidth per pixel")
    if field_hz.is_complex() or not field_hz.isfinite().all():
        raise InputError("the B0 map has complex or non-finite values; give real ones in Hz, extended past the object")
    if 0 < (peak := float(field_hz.abs().max())) < CONSTANTS.min_displacement * abs(pixel_bandwidth_hz):
        raise InputError(
            f"the B0 map peaks at {peak:.3g}, against a pixel bandwidth of {abs(pixel_bandwidth_hz):.4g} Hz, so it "
            "is probably in T, mT, kHz or radians; convert it to Hz, or omit it"
        )


def find_object(image: Tensor) -> Tensor:
    """Return the boolean mask of the object in `image` (..., z, y, x). It is empty where there is only noise."""
    level = blur_image(image.abs().float(), CONSTANTS.object_sigma)
    values = level.flatten(-3)
    background = values.kthvalue(values.shape[-1] // 10 + 1).values[..., None, None, None]
    peak = level.amax(GRID, keepdim=True)
    return level > torch.maximum(CONSTANTS.object_fraction * peak, CONSTANTS.background_ratio * background)


def undo_displacement(image: Tensor, displacement: Tensor) -> Tensor:
    """Return `image` (..., y, x) resampled at x + `displacement`, which has its shape and is in pixels."""
    if image.ndim < 2 or (width := image.shape[-1]) < 2:
        raise InputError(f"image has shape {tuple(image.shape)}, but needs (..., y, x)")
    planes = image.reshape(-1, 1, *image.shape[-2:]).to(torch.complex64)
    displacement = displacement.reshape(planes.shape).float()
    positions = torch.arange(width) + displacement
    _check_positions(positions, displacement, find_object(planes))
    # A fitted field diverges outside the object. Past a fold, it would copy the object into the background.
    left, right = positions[..., : width // 2 + 1].flip(-1), positions[..., width // 2 :]
    positions = torch.cat([left.cummin(-1).values.flip(-1)[..., :-1], right.cummax(-1).values], -1)
    gain = torch.gradient(positions, dim=-1)[0] * ((positions >= -0.5) & (positions <= width - 0.5))
    corrected = torch.stack(list(map(_interpolate_rows, planes, positions))).mul_(gain).reshape(image.shape)
    return corrected if image.is_complex() else corrected.real


def _check_positions(positions: Tensor, displacement: Tensor, is_object: Tensor) -> None:
    is_invalid = (torch.gradient(positions, dim=-1)[0] <= 0) | (displacement.abs() > positions.shape[-1] / 2)
    if (fraction := float(is_invalid[is_object].float().mean())) > CONSTANTS.max_invalid_fraction:
        raise InputError(
            f"the B0 map displaces the object by up to {displacement[is_object].abs().max():.3g} pixels, which folds "
            f"{fraction:.0%} of it or moves that out of the FOV; give an unwrapped offset from the centre frequency, "
            "in Hz and not rad/s, and check the pixel bandwidth"
        )


def _interpolate_rows(plane: Tensor, positions: Tensor) -> Tensor:
    """Return the band-limited interpolation of `plane` (..., x) at the fractional indices `positions` (..., x)."""
    width, size = plane.shape[-1], CONSTANTS.upsampling * plane.shape[-1]
    fine = to_image(crop_or_pad(to_kspace(plane, (-1,)), (size,)), (-1,)) * math.sqrt(CONSTANTS.upsampling)
    positions = (positions.clamp(-1, width) - width // 2) * CONSTANTS.upsampling + size // 2
    indices, fractions = positions.floor().long(), positions % 1
    return fine.gather(-1, indices % size) * (1 - fractions) + fine.gather(-1, (indices + 1) % size) * fractions
