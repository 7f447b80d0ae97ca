"""Block matching: the most similar patches within a search window of a periodic image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.operators.filters import pad_periodically
from zsdugp.operators.fourier import GRID


@dataclass(frozen=True)
class BlockSearch:
    """Search parameters. Sequences are pixels along (z, y, x)."""

    patch_shape: Sequence[int]
    stride: Sequence[int]  # between reference patches, each of which gets a group
    radius: Sequence[int]  # of the search window
    group_size: int  # patches
    margin: int = 0  # pixels around a patch that count toward its distance

    def limit_to_grid(self, shape: Sequence[int]) -> BlockSearch:
        """Return these parameters, reduced where an image of `shape` (z, y, x) is too small for them."""
        patch_shape = [min(side, size) for side, size in zip(self.patch_shape, shape, strict=True)]
        stride = [min(step, side) for step, side in zip(self.stride, patch_shape, strict=True)]
        max_radii = [min((size - 1) // 2, size - side + 1) for size, side in zip(shape, patch_shape, strict=True)]
        radii = list(map(min, self.radius, max_radii))
        candidate_count = math.prod(2 * radius + 1 for radius in radii)
        return BlockSearch(patch_shape, stride, radii, min(self.group_size, candidate_count), self.margin)


def match_blocks(images: Tensor, search: BlockSearch) -> Tensor:
    """Return the flat pixel indices (group, member) at which the patches nearest to each reference patch start.

    `images` is real (component, z, y, x), and `search` must be limited to its grid.
    """
    shape, device = images.shape[1:], images.device
    distances = _compute_distances(images, search)
    distances[:, distances.shape[1] // 2] = -1  # a reference patch belongs to its group even if all distances are 0
    nearest = distances.topk(search.group_size, largest=False, sorted=False).indices

    starts = [torch.arange(0, size, step, device=device) for size, step in zip(shape, search.stride, strict=True)]
    offsets = [torch.arange(-radius, radius + 1, device=device) for radius in search.radius]
    start_grid, offset_grid = torch.cartesian_prod(*starts).T, torch.cartesian_prod(*offsets).T
    indices = torch.zeros_like(nearest)
    for start, offset, size in zip(start_grid, offset_grid, shape, strict=True):
        indices = indices * size + (start[:, None] + offset[nearest]) % size
    return indices


def _compute_distances(images: Tensor, search: BlockSearch) -> Tensor:
    """Return the squared distances (reference patch, offset in the search window)."""
    margins = [
        search.margin if size > 2 * (radius + side) else 0
        for size, radius, side in zip(images.shape[1:], search.radius, search.patch_shape, strict=True)
    ]
    end_margins = [side - 1 + margin for side, margin in zip(search.patch_shape, margins, strict=True)]
    reference = pad_periodically(images, margins, end_margins)
    paddings = ([sum(pair) for pair in zip(search.radius, each, strict=True)] for each in (margins, end_margins))
    shifted = pad_periodically(images, *paddings)
    for axis, size in enumerate(reference.shape[1:], 1):
        shifted = shifted.unfold(axis, size, 1)
    sides = [side + 2 * margin for side, margin in zip(search.patch_shape, margins, strict=True)]
    rows = (row for plane in shifted.movedim(0, 3) for row in plane)
    distances = [_sum_windows((row - reference).square_().sum(1), sides, search.stride) for row in rows]
    return torch.cat(distances).flatten(1).T.contiguous()


def _sum_windows(images: Tensor, sides: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Return the sums of `images` (..., z, y, x) over windows of `sides` pixels, `stride` pixels apart."""
    for axis, side, step in zip(GRID, sides, stride, strict=True):
        first, *rest = images.unfold(axis, side, step).unbind(-1)
        images = sum(rest, first)
    return images
