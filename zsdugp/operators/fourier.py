"""The centred orthonormal Fourier transform, with its origin at `n // 2`."""

from collections.abc import Callable, Sequence
from functools import cache, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

PLANE = (-2, -1)
GRID = (-3, -2, -1)


def get_spatial_axes(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the axes to transform or filter in an array of `shape` (..., z, y, x). A z of size 1 is omitted."""
    return PLANE if shape[-3] == 1 else GRID


def to_kspace(image: Tensor, dim: Sequence[int] | None = None) -> Tensor:
    """Return the Fourier transform of `image` along the axes `dim`, by default (z, y, x)."""
    return _transform_centred(torch.fft.fftn, image, dim or get_spatial_axes(image.shape))


def to_image(kspace: Tensor, dim: Sequence[int] | None = None) -> Tensor:
    """Return the inverse Fourier transform of `kspace` along the axes `dim`, by default (z, y, x)."""
    return _transform_centred(torch.fft.ifftn, kspace, dim or get_spatial_axes(kspace.shape))


def _transform_centred(transform: Callable[..., Tensor], array: Tensor, axes: Sequence[int]) -> Tensor:
    """Along an even axis, the centring shifts equal alternating signs, which take one pass for all axes together."""
    if any(array.shape[axis] % 2 for axis in axes):
        return torch.fft.fftshift(transform(torch.fft.ifftshift(array, axes), dim=axes, norm="ortho"), axes)
    axes = [axis % array.ndim - array.ndim for axis in axes]
    signs = reduce(torch.mul, (orient_vector(axis, _get_signs(array.shape[axis], array.device)) for axis in axes))
    total_sign = (-1) ** sum(array.shape[axis] // 2 for axis in axes)
    return transform(array * signs, dim=axes, norm="ortho").mul_(signs if total_sign > 0 else -signs)


@cache
@torch.inference_mode(False)
def _get_signs(size: int, device: torch.device) -> Tensor:
    return torch.tensor([1, -1] * (size // 2), dtype=torch.complex64, device=device)


def get_offsets(size: int, device: torch.device | None = None) -> Tensor:
    """Return the signed distance (`size`,) of each index from the origin at `size // 2`."""
    return torch.arange(size, device=device) - size // 2


def orient_vector(axis: int, vector: Tensor) -> Tensor:
    """Return `vector` reshaped to broadcast along the negative `axis` of an array."""
    return vector.reshape(-1, *[1] * (-1 - axis))


def compute_outer_product(vectors: Sequence[Tensor]) -> Tensor:
    """Return the outer product (z, y, x) of three `vectors`, one for each axis."""
    along_z, along_y, along_x = vectors
    return along_z[:, None, None] * along_y[:, None] * along_x


def take_planes(array: Tensor, axis: int, planes: Tensor) -> Tensor:
    """Return `array` (slice, ..., z, y, x) at the indices `planes` (slice or 1, plane) along the negative `axis`."""
    index = planes.reshape(len(planes), *[1] * (array.ndim + axis - 1), -1, *[1] * (-1 - axis))
    return array.take_along_dim(index, axis)


def mirror_grid(array: Tensor) -> Tensor:
    """Return `array` (..., z, y, x) reflected through the origin. On an even axis, index 0 maps to itself."""
    return array.flip(GRID).roll([1 - size % 2 for size in array.shape[-3:]], GRID)


def crop_or_pad(array: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `array` with its last axes cropped or zero-padded to `shape`, about the origin."""
    margins = []
    for old_size, new_size in zip(reversed(array.shape), reversed(shape), strict=False):
        before = new_size // 2 - old_size // 2
        margins += [before, new_size - old_size - before]
    return pad(array, margins) if any(margins) else array


def interpolate_image(image: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `image` (..., z, y, x) on a grid of `shape` (z, y, x), by zero-padding or cropping its k-space."""
    axes = [axis for axis in GRID if image.shape[axis] != shape[axis]]
    return to_image(crop_or_pad(to_kspace(image, axes), shape), axes) if axes else image


def crop_readout_fov(kspace: Tensor, size: int) -> Tensor:
    """Return `kspace` (..., x) with its readout FOV cropped to the central `size` pixels.

    The centring shifts are applied as one phase ramp, which saves copies.
    """
    old_size, pixel_offsets = kspace.shape[-1], torch.fft.ifftshift(get_offsets(size, kspace.device))
    if size == old_size:
        return kspace
    phase_cycles = pixel_offsets.double() * (size // 2 / size - old_size // 2 / old_size)
    image = torch.fft.ifft(kspace, norm="ortho")
    image = torch.cat([image[..., : (size + 1) // 2], image[..., old_size - size // 2 :]], -1)
    return torch.fft.fft(image.mul_(torch.exp(2j * torch.pi * phase_cycles).to(kspace.dtype)), norm="ortho")
