"""The DCT of the patch around every pixel. Its non-constant coefficients are the detail that the priors penalise."""

import math
from collections.abc import Sequence
from functools import cache, reduce
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv3d

from zsdugp.operators.filters import get_shifted_views, pad_periodically
from zsdugp.operators.fourier import GRID

# Pixels (z, y, x). With a side of 3, the stencil of a volume would have 125 taps.
_SLICE_PATCH_SHAPE = (1, 3, 3)
_VOLUME_PATCH_SHAPE = (2, 2, 2)


class PatchDCT:
    """A sliding-window DCT without its DC term, for periodic images with the depth and device of `template`."""

    def __init__(self, template: Tensor) -> None:
        self.patch_shape = _SLICE_PATCH_SHAPE if template.shape[-3] == 1 else _VOLUME_PATCH_SHAPE
        self._basis, self._stencil_kernels = _build_kernels(self.patch_shape, template.device)
        self._before = [(side - 1) // 2 for side in self.patch_shape]
        self._after = [side // 2 for side in self.patch_shape]

    def forward(self, images: Tensor) -> Tensor:
        """Return the coefficients (..., coefficient, z, y, x) of `images` (..., z, y, x)."""
        patches = get_shifted_views(images, self._before, self._after).flatten(-6, -4)
        return (self._basis @ patches.flatten(-3)).unflatten(-1, images.shape[-3:])

    def adjoint(self, coefficients: Tensor) -> Tensor:
        """Return images (..., z, y, x) from `coefficients` (..., coefficient, z, y, x)."""
        return self._overlap_add(self._basis, coefficients)

    def compute_diagonal(self, weights: Tensor) -> Tensor:
        """Return the diagonal (..., z, y, x) of the operator `adjoint(weights * forward(images))`."""
        return self._overlap_add(self._basis.square(), weights)

    def compute_stencil(self, weights: Tensor) -> list[Tensor]:
        """Return `adjoint(weights * forward(images))` as a stencil: one tap (..., z, y, x) for each neighbour.

        The operator is symmetric, so the first half of the taps are shifted views of the second.
        """
        radii, shape = [side - 1 for side in self.patch_shape], weights.shape[-3:]
        margins = ([sum(pair) for pair in zip(radii, each, strict=True)] for each in (self._after, self._before))
        padded, kernels = pad_periodically(weights.flatten(0, -5), *margins), self._stencil_kernels
        is_planar = padded.shape[2] == 1
        taps = conv2d(padded[:, :, 0], kernels[:, :, 0])[:, :, None] if is_planar else conv3d(padded, kernels)
        taps = taps.unflatten(0, weights.shape[:-4])

        def crop_tap(index: int, corner: Sequence[int]) -> Tensor:
            return taps[(..., index, *(slice(start, start + size) for start, size in zip(corner, shape, strict=True)))]

        corners, centre = list(product(*(range(2 * radius + 1) for radius in radii))), len(kernels) - 1
        first_half = [crop_tap(centre - index, corner) for index, corner in enumerate(corners[:centre])]
        return first_half + [crop_tap(index, radii) for index in range(centre + 1)]

    def _overlap_add(self, basis: Tensor, coefficients: Tensor) -> Tensor:
        """A matrix product and shifted sums take a third of the time of a convolution with one output."""
        depth, height, width = coefficients.shape[-3:]
        padded = pad_periodically(coefficients, self._after, self._before)
        entries = (basis.T @ padded.flatten(-3)).unflatten(-1, padded.shape[-3:]).unbind(-4)
        first, second, *rest = (
            entry[..., z : z + depth, y : y + height, x : x + width]
            for entry, (z, y, x) in zip(entries[::-1], product(*map(range, self.patch_shape)), strict=True)
        )
        return reduce(Tensor.add_, rest, first + second)


@cache
def _build_kernels(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the basis (coefficient, entry), and the kernels (tap, coefficient, *shape) from the central tap on."""
    cosines = [torch.cos(math.pi * torch.arange(side)[:, None] * (torch.arange(side) + 0.5) / side) for side in shape]
    cosines = [vectors / vectors.norm(dim=1, keepdim=True) for vectors in cosines]
    basis = torch.einsum("az,by,cx->abczyx", *cosines).flatten(0, 2)[1:]
    kernels = torch.zeros(*(2 * side - 1 for side in shape), *basis.shape)
    depth, height, width = shape
    for z, y, x in product(*map(range, shape)):
        # This neighbour's patch contains the central pixel at the mirrored offset.
        products = basis.flip(GRID)[:, z, y, x, None, None, None] * basis
        kernels[z : z + depth, y : y + height, x : x + width, :, z, y, x] = products.movedim(0, -1)
    kernels = kernels.flatten(0, 2)
    return basis.flatten(1).to(device), kernels[len(kernels) // 2 :].to(device)
