"""Signal decay along the echo train, modelled as an exponential envelope across k-space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.methods.single_coil.echo import Echo
from zsdugp.operators.filters import apply_ramp, blur_image, compute_power
from zsdugp.operators.fourier import GRID, get_offsets, orient_vector, to_image
from zsdugp.operators.phase import compute_unit_phase


@dataclass(frozen=True)
class DecayConstants:
    """All values are empirical. A slope is the change of the log signal from the k-space centre to its high edge."""

    iteration_count: int = 4  # of Gauss-Newton
    phase_sigma: float = 3.0  # pixels
    # Radians per pixel. A phase gradient shifts the local echo, which resembles decay, so this one halves the weight.
    half_weight_phase_gradient: float = 0.04
    debias_fraction: float = 0.5  # of the bias toward zero slope that noise causes
    half_weight_radius: int = 3  # lines; a symmetric band this narrow halves the slope, since phase resembles decay
    # Echo trains have slopes of up to about 1. A larger one is a failed fit, and is faded to 0 between these.
    max_plausible_slope: float = 1.5
    max_slope: float = 2.0
    # Fraction of the slope that applies outside the symmetric band, where the short-T2 tissues have already decayed.
    outer_slope_fraction: float = 0.5


CONSTANTS = DecayConstants()


def estimate_decay_slopes(kspace: Tensor, echo: Echo, noise_variance: Tensor, axes: Sequence[int]) -> dict[int, Tensor]:
    """Return the slope (slice, contrast, 1, 1, 1) by axis that minimises the imaginary part of the symmetric band.

    Args:
        kspace: (slice, contrast, z, y, x), centred on `echo`, and zero where the conjugate sample is missing.
        echo: gives the radius of the symmetric band.
        noise_variance: (slice, 1, 1, 1, x), of each image column.
        axes: the axes along which the signal may decay.
    """
    positions, window = {}, (kspace != 0).float()
    for axis, radius in echo.symmetric_radii.items():
        offsets = orient_vector(axis, get_offsets(kspace.shape[axis], kspace.device))
        if axis in axes:
            positions[axis] = offsets / (kspace.shape[axis] / 2)
        window = window * torch.cos(math.pi / 2 * (offsets.abs() / (radius + 1)).clamp_max(1) ** 8)
    band_variance = window.square().mean(GRID, keepdim=True) * noise_variance / 2
    slopes = {axis: torch.zeros_like(band_variance[..., :1]) for axis in positions}

    for _ in range(CONSTANTS.iteration_count):
        corrected = kspace * window * sum((-slopes[axis] * positions[axis] for axis in slopes), window * 0).exp()
        image = to_image(corrected)
        blurred = blur_image(image, CONSTANTS.phase_sigma)
        conjugate = compute_unit_phase(blurred).conj()
        image = image * conjugate
        # Pixels with a low signal or a rapidly varying phase get a low weight.
        signal_fraction = compute_power(blurred) / (compute_power(blurred) + 4 * band_variance)
        precision = signal_fraction / (blur_image(image.imag.square(), 2.0) + band_variance)
        for axis, position in positions.items():
            gradient_power = compute_power(conjugate - conjugate.roll(1, axis))
            weights = precision / (1 + gradient_power / CONSTANTS.half_weight_phase_gradient**2)
            # The derivative of the imaginary part by the slope, less the part that the phase estimate absorbs.
            derivative = to_image(corrected * position)
            phase_derivative = (blur_image(derivative, CONSTANTS.phase_sigma) * conjugate).imag
            phase_derivative = phase_derivative / blurred.abs().clamp_min(1e-6)
            derivative = (derivative * conjugate).imag - image.real * phase_derivative
            noise_gain = (window * position).square().mean(GRID, keepdim=True)
            bias = CONSTANTS.debias_fraction * slopes[axis] * noise_gain * noise_variance
            step = (weights * (image.imag * derivative + bias)).sum(GRID, keepdim=True)
            step /= (weights * derivative.square()).sum(GRID, keepdim=True).clamp_min(1e-6)
            slopes[axis] = (slopes[axis] + step).clamp(-CONSTANTS.max_slope, CONSTANTS.max_slope)
    return {axis: _shrink_slope(slope, echo.symmetric_radii[axis]) for axis, slope in slopes.items()}


def compute_envelope(slopes: dict[int, Tensor], echo: Echo, kspace: Tensor) -> Tensor:
    """Return the relative signal that `slopes` give, on the uncentred grid of `kspace`. It is 1 at `echo`."""
    exponent = torch.zeros_like(kspace.real)
    for axis, slope in slopes.items():
        size, radius = kspace.shape[axis], echo.symmetric_radii[axis]
        offsets = orient_vector(axis, get_offsets(size, kspace.device)) - echo.shifts[axis]
        inner = offsets.clamp(-radius, radius)
        exponent += slope * (inner + CONSTANTS.outer_slope_fraction * (offsets - inner)) / (size / 2)
    return exponent.exp()


def _shrink_slope(slope: Tensor, symmetric_radius: Tensor) -> Tensor:
    plausibility = apply_ramp(slope.abs(), CONSTANTS.max_slope, CONSTANTS.max_plausible_slope)
    return slope * plausibility / (1 + CONSTANTS.half_weight_radius**2 / symmetric_radius**2)
