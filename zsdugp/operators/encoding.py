"""The encoding operator: coil maps, Fourier transform, mask."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from zsdugp.backend.device import get_batch_size, upload_tensor
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import GRID, get_spatial_axes, to_image, to_kspace

# Tikhonov weight of a pure background pixel, relative to the data term of a fully sampled scan. Empirical.
_BACKGROUND_WEIGHT = 3


def to_coil_images(image: Tensor, maps: Tensor) -> Tensor:
    """Return coil images (slice, contrast, coil, z, y, x) of `image` (slice, channel, z, y, x).

    `maps` is (slice, set, coil, z, y, x). An image has a channel for each contrast and, within it, for each map set.
    There is one set unless wrap-around puts two positions with different sensitivities in one pixel.
    """
    channels = image.unflatten(1, (-1, maps.shape[1]))[:, :, :, None]
    total = channels[:, :, 0] * maps[:, None, 0]
    for index in range(1, maps.shape[1]):
        total.addcmul_(channels[:, :, index], maps[:, None, index])
    return total


def get_background_weight(background: Tensor, contrast_count: int) -> Tensor:
    """Return the Tikhonov weight (slice, channel, z, y, x) that suppresses aliases in the background.

    `background` (slice, set, z, y, x) runs from 0 to 1, and is repeated for `contrast_count` contrasts.
    """
    return _BACKGROUND_WEIGHT * background.square().repeat(1, contrast_count, 1, 1, 1)


class EncodingOperator(Protocol):
    """A linear map A from images (slice, channel, z, y, x) to k-space (slice, contrast, coil, z, y, x)."""

    maps: Tensor  # (slice, set, coil, z, y, x)
    sample_weights: Tensor  # real (slice or 1, contrast, 1, z, y, x or 1), zero where not acquired
    normal_diagonal: Tensor  # approximates the diagonal of A^H A, for preconditioning; it broadcasts to an image

    def forward(self, image: Tensor) -> Tensor:
        """Return the k-space A `image`."""

    def adjoint(self, kspace: Tensor) -> Tensor:
        """Return the image A^H `kspace`."""

    def normal(self, image: Tensor) -> Tensor:
        """Return `adjoint(forward(image))`."""


# Builds an operator from the arguments of `SenseOperator`: coil maps, mask and optional sample weights.
EncodingFactory = Callable[[Tensor, Tensor, Tensor | None], EncodingOperator]


class SenseOperator:
    """Cartesian SENSE encoding of images (slice, channel, z, y, x) as k-space (slice, contrast, coil, z, y, x).

    Args:
        maps: coil sensitivities (slice, set, coil, z, y, x).
        mask: boolean (contrast, z, y, x), on the CPU.
        sample_weights: real (slice, contrast, z, y, x or 1). They replace `mask` where samples differ in gain.
    """

    def __init__(self, maps: Tensor, mask: Tensor, sample_weights: Tensor | None = None) -> None:
        self.maps = maps
        amplitudes = upload_tensor(mask, maps.device)[None] if sample_weights is None else sample_weights
        self.sample_weights = amplitudes[:, :, None].to(maps.real.dtype)
        weights = self.sample_weights.square()
        self.normal_diagonal = weights[:, :, 0].mean(GRID, keepdim=True).repeat_interleave(maps.shape[1], 1)
        if sample_weights is not None and maps.shape[2] == 1:
            diagonal = self.normal_diagonal.unflatten(1, (-1, maps.shape[1]))
            self.normal_diagonal = (diagonal * compute_power(maps[:, None, :, 0])).flatten(1, 2)

        # With full readouts the transform along x cancels in `normal`. The one along y is then
        # done on transposed arrays, where it runs over contiguous memory.
        if sample_weights is None:
            is_constant_along_x = bool((mask == mask[..., :1]).all())
        else:
            is_constant_along_x = sample_weights.shape[-1] == 1
        self._has_full_readouts = mask.shape[1] == 1 and is_constant_along_x
        self._fft_axes = (-1,) if self._has_full_readouts else get_spatial_axes(mask.shape)
        weights = weights[..., :1].mT if self._has_full_readouts else weights
        self._weights = torch.fft.ifftshift(weights, self._fft_axes).to(maps.dtype)
        arranged = maps.mT if self._has_full_readouts else maps
        # The inverse transform's scaling, which saves a pass over the data.
        self._weights /= math.prod(arranged.shape[axis] for axis in self._fft_axes)
        coils_per_chunk = get_batch_size(maps.device, len(maps) * mask.numel())
        chunks = [chunk.contiguous() for chunk in arranged.split(coils_per_chunk, dim=2)]
        self._chunks = [(chunk, chunk[:, None].conj().resolve_conj()) for chunk in chunks]

    def forward(self, image: Tensor) -> Tensor:
        """Return the weighted k-space of `image`, zero where not acquired."""
        return to_kspace(to_coil_images(image, self.maps)) * self.sample_weights

    def backproject(self, kspace: Tensor) -> Tensor:
        """Return the zero-filled coil images of `kspace`."""
        return to_image(kspace * self.sample_weights)

    def adjoint(self, kspace: Tensor) -> Tensor:
        """Return the zero-filled, coil-combined image of `kspace`."""
        return (self.backproject(kspace)[:, :, None] * self.maps[:, None].conj()).sum(3).flatten(1, 2)

    def normal(self, image: Tensor) -> Tensor:
        """Return `adjoint(forward(image))`. Masking is a circular convolution, so the centring shifts cancel."""
        arranged = (image.mT if self._has_full_readouts else image).contiguous()
        total = None
        for maps, conjugate_maps in self._chunks:
            products = (self._apply_mask(to_coil_images(arranged, maps))[:, :, None] * conjugate_maps).flatten(1, 2)
            chunk_sum = products[:, :, 0] if maps.shape[2] == 1 else products.sum(2)
            total = chunk_sum if total is None else total.add_(chunk_sum)
        assert total is not None
        return total.mT.contiguous() if self._has_full_readouts else total

    def _apply_mask(self, coil_images: Tensor) -> Tensor:
        """Apply the squared sample weights to `coil_images`, which are transposed if the readouts are full."""
        kspace = torch.fft.fftn(coil_images, dim=self._fft_axes).mul_(self._weights)
        return torch.fft.ifftn(kspace, dim=self._fft_axes, norm="forward")
