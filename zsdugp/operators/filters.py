"""Pointwise functions, Gaussian filters and resampling of periodic images."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from zsdugp.backend.device import get_batch_size, prefers_few_launches
from zsdugp.operators.fourier import get_spatial_axes

# On a CPU, a blur by matrices is faster than one by shifted sums up to this axis length per sigma. Empirical.
_MAX_MATRIX_SIZE_PER_SIGMA = 70


def compute_power(array: Tensor) -> Tensor:
    """Return the squared magnitude of the complex `array`, without the square root that `abs` would take."""
    return torch.addcmul(array.real.square(), array.imag, array.imag)


def compute_peak_component(array: Tensor) -> Tensor:
    """Return the largest absolute real or imaginary part of `array`, as a positive scalar.

    Dividing by it keeps squares of raw scanner units within the range of float32.
    """
    return torch.view_as_real(array.resolve_conj()).abs().amax().clamp_min(1e-30)


def apply_ramp(values: Tensor, low: float, high: float) -> Tensor:
    """Return `values` mapped linearly from [`low`, `high`] to [0, 1], and clamped to that range."""
    return ((values - low) / (high - low)).clamp(0, 1)


def pad_periodically(image: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Return `image` (..., z, y, x) with circular padding.

    `before` and `after` are margins (z, y, x) in pixels, each no longer than its axis.
    """
    margins = [margin for pair in zip(before[::-1], after[::-1], strict=True) for margin in pair]
    wrapped = pad(image.reshape(1, -1, *image.shape[-3:]), margins, mode="circular")
    return wrapped.view(*image.shape[:-3], *wrapped.shape[-3:])


def get_shifted_views(image: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Return a view (..., z shift, y shift, x shift, z, y, x) of circular shifts of `image` (..., z, y, x).

    The shifts run from -`before` to `after` pixels, which are given for (z, y, x).
    """
    shifted = pad_periodically(image, before, after)
    for axis, size in enumerate(image.shape[-3:], image.ndim - 3):
        shifted = shifted.unfold(axis, size, 1)
    return shifted


def blur_image(image: Tensor, sigma: float) -> Tensor:
    """Return `image` (..., z, y, x) after a periodic Gaussian filter with a standard deviation of `sigma` pixels."""
    if prefers_few_launches(image.device) or max(image.shape[-3:]) <= _MAX_MATRIX_SIZE_PER_SIGMA * sigma:
        return blur_by_matrices(image, sigma)
    grids = image.reshape(-1, *image.shape[-3:])
    if image.is_complex():
        grids = torch.view_as_real(grids)
    blurred = torch.empty_like(grids)
    batch_size = get_batch_size(image.device, grids[0].numel())
    for source, target in zip(grids.split(batch_size), blurred.split(batch_size), strict=True):
        for axis in get_spatial_axes(image.shape):
            source = _blur_axis(source, 4 + axis, sigma, target)
    return (torch.view_as_complex(blurred) if image.is_complex() else blurred).reshape(image.shape)


def blur_by_matrices(image: Tensor, sigma: float) -> Tensor:
    """Return `blur_image(image, sigma)` by matrix products, at a cost that does not grow with `sigma`."""
    matrices = [_make_blur_matrix(image.shape[axis], sigma, image.device) for axis in get_spatial_axes(image.shape)]
    return _apply_separable(matrices, image)


def _blur_axis(source: Tensor, axis: int, sigma: float, target: Tensor) -> Tensor:
    """Write `source`, filtered along `axis`, to `target` and return that. They may be the same tensor."""
    size = source.shape[axis]
    radius = min(math.ceil(3.5 * sigma) - 1, size)
    weights = [math.exp(-0.5 * (shift / sigma) ** 2) for shift in range(-radius, radius + 1)]
    wrapped = torch.cat([source.narrow(axis, size - radius, radius), source, source.narrow(axis, 0, radius)], axis)
    target.zero_()
    for start, weight in enumerate(weights):
        target.add_(wrapped.narrow(axis, start, size), alpha=weight / sum(weights))
    return target


@lru_cache(maxsize=64)
def _make_blur_matrix(size: int, sigma: float, device: torch.device) -> Tensor:
    identity = torch.eye(size, device=device)
    return _blur_axis(identity, 0, sigma, torch.empty_like(identity))


def _apply_separable(matrices: Sequence[Tensor], image: Tensor) -> Tensor:
    """Apply real `matrices` (new size, old size) to `image` along y and x, or along z, y and x."""
    if image.is_complex():
        return torch.complex(*_apply_separable(matrices, torch.stack([image.real, image.imag])))
    *along_z, along_y, along_x = (matrix.to(image.dtype) for matrix in matrices)
    image = along_y @ (image @ along_x.T)
    return (along_z[0] @ image.flatten(-2)).unflatten(-1, image.shape[-2:]) if along_z else image


def resample_image(image: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `image` on a grid of `shape`, (y, x) or (z, y, x), over the same FOV, by periodic cubic interpolation."""
    sizes = zip(image.shape[-len(shape) :], shape, strict=True)
    return _apply_separable(
        [_make_cubic_matrix(old_size, new_size, image.device) for old_size, new_size in sizes], image
    )


def _make_cubic_matrix(old_size: int, new_size: int, device: torch.device) -> Tensor:
    """Return the weights (`new_size`, `old_size`) of the Catmull-Rom interpolation kernel."""
    position = (torch.arange(new_size, device=device) - new_size // 2) * (old_size / new_size) + old_size // 2
    offset = position[:, None] - torch.arange(old_size, device=device)
    distance = ((offset + old_size / 2) % old_size - old_size / 2).abs()
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    weights = torch.where(distance < 1, near, torch.where(distance < 2, far, 0))
    return weights / weights.sum(1, keepdim=True)
