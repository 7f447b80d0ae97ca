"""Estimation of B0 from the phase difference of two scans whose readouts are shifted in time.

The phase is measured at distorted positions, so a polynomial is fitted at the positions that it implies itself.
"""

import math
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from zsdugp.data.tensors import ArrayT, to_complex_tensor
from zsdugp.distortion.correction import find_object
from zsdugp.errors import InputError
from zsdugp.operators.fourier import get_offsets


@dataclass(frozen=True)
class EstimationConstants:
    """Dimensionless unless a unit is given."""

    max_degree: int = 4  # the default of MaRGE's B0 mapping
    iteration_count: int = 3  # for each degree
    max_voxel_count: int = 20_000  # larger objects are summed in runs along the readout, which keeps their SNR
    min_voxel_count: int = 64  # a smaller object gives no map
    min_coherence: float = 0.6  # of the phase difference with the fit; noise at an SNR of 2 gives about 0.8


CONSTANTS = EstimationConstants()


def estimate_b0_map(image: ArrayT, shifted_image: ArrayT, shift_us: float, pixel_bandwidth_hz: float) -> ArrayT:
    """Return the smooth off-resonance in Hz, with the shape of `image`, as `correct_distortion` takes it.

    Args:
        image: complex ([z,] y, x), with the readout along x.
        shifted_image: that of the same scan with its readout later by `shift_us`, relative to the spin echo.
        shift_us: negative if it is earlier. The off-resonance must stay below 1 / (2 * shift).
        pixel_bandwidth_hz: as for `correct_distortion`.

    Raises:
        InputError: the images differ in shape, or their phase difference is not smooth.
    """
    first = to_complex_tensor("image", image, allows_real=False)
    second = to_complex_tensor("shifted_image", shifted_image, allows_real=False)
    if first.shape != second.shape or first.squeeze().ndim not in (2, 3):
        raise InputError(
            f"the images have shapes {tuple(first.shape)} and {tuple(second.shape)}; give two of ([z,] y, x)"
        )
    first, second = (each.reshape(1, -1, *each.shape[-2:]) for each in (first, second))
    field_hz = fit_field(first, second, shift_us, pixel_bandwidth_hz).reshape(image.shape)
    return field_hz.to(image.device) if isinstance(image, Tensor) else field_hz.numpy()


def fit_field(first: Tensor, second: Tensor, shift_us: float, pixel_bandwidth_hz: float) -> Tensor:
    """Return the field (z, y, x) in Hz from the coil images `first` and `second` (coil, z, y, x), or 0 for noise."""
    if not 0 < abs(shift_us * pixel_bandwidth_hz) < math.inf:
        raise InputError(f"shift_us is {shift_us} and pixel_bandwidth_hz {pixel_bandwidth_hz}; give both, not as 0")
    cross = (first.to(torch.complex128) * second.conj()).sum(0)  # its phase is 2 pi f shift
    is_object = find_object(cross.abs().sqrt())
    if is_object.sum() < CONSTANTS.min_voxel_count:
        return torch.zeros(cross.shape)
    hz_per_radian, shape = 1e6 / (2 * math.pi * shift_us), cross.shape
    axes = [get_offsets(size).double() / (size / 2) for size in shape]
    values, points = _merge_voxels(cross * is_object, axes)
    shift_per_radian = torch.tensor([0, 0, hz_per_radian / pixel_bandwidth_hz / (shape[-1] / 2)])

    # Each degree starts from the last one's phase, which also unwraps a moderate excess over pi.
    weights, phase, fits = values.abs().sqrt(), values.sum().angle().expand(len(values)), []
    for degree in range(1, CONSTANTS.max_degree + 1):
        ranges = (range(min(degree + 1, size)) for size in shape)
        exponents = torch.tensor([powers for powers in product(*ranges) if sum(powers) <= degree])
        for _ in range(CONSTANTS.iteration_count):
            basis = _evaluate_monomials(points - phase[:, None] * shift_per_radian, exponents)
            unwrapped = phase + (values * torch.exp(-1j * phase)).angle()
            weighted = basis * weights[:, None]
            coefficients = torch.linalg.pinv(weighted.T @ weighted) @ (weighted.T @ (unwrapped * weights))
            phase = basis @ coefficients
        error = ((unwrapped - phase) * weights).square().mean().clamp_min(1e-30)
        criterion = len(values) * math.log(error) + len(exponents) * math.log(len(values))  # Schwarz's
        fits.append((criterion, exponents, coefficients, phase))
    _, exponents, coefficients, phase = min(fits, key=lambda fit: fit[0])
    if (coherence := (values * torch.exp(-1j * phase)).real.sum() / values.abs().sum()) < CONSTANTS.min_coherence:
        raise InputError(
            f"the phase difference of the two scans has a coherence of {coherence:.2f} with a smooth field, so it "
            "wraps or they differ otherwise; give two scans of one object, with a shorter shift"
        )
    z, y, x = (axis[:, None] ** powers for axis, powers in zip(axes, exponents.T, strict=True))
    return ((z[:, None] * y * coefficients) @ x.T * hz_per_radian).float()


def _merge_voxels(cross: Tensor, axes: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the nonzero sums (point,) of runs of `cross` (z, y, x) along x, and their centroids (point, 3)."""
    z, y, x = cross.nonzero().T
    run_length = min(math.ceil(len(x) / CONSTANTS.max_voxel_count), max(1, cross.shape[-1] // 32))
    runs, indices = ((z * cross.shape[1] + y) * cross.shape[2] + x // run_length).unique(return_inverse=True)
    values = cross[z, y, x]
    moments = torch.stack([axes[0][z], axes[1][y], axes[2][x], torch.ones(len(x))], 1) * values.abs()[:, None]
    moments = moments.new_zeros(len(runs), 4).index_add_(0, indices, moments)
    return values.new_zeros(len(runs)).index_add_(0, indices, values), moments[:, :3] / moments[:, 3:]


def _evaluate_monomials(points: Tensor, exponents: Tensor) -> Tensor:
    """Return (point, term) for `points` (point, 3) and `exponents` (term, 3)."""
    z, y, x = torch.linalg.vander(points.T, N=CONSTANTS.max_degree + 1).transpose(1, 2).contiguous()
    return (z[exponents[:, 0]] * y[exponents[:, 1]] * x[exponents[:, 2]]).T
