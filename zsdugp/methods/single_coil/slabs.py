"""Splitting of large volumes into overlapping slabs, which bounds the memory of a solve."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.config.limits import MAX_FITTED_VOXELS
from zsdugp.data.problem import Problem
from zsdugp.operators.sampling import find_full_axes

# Empirical plane counts: solved and discarded on each side of a slab, and the minimum nominal thickness between those.
_MARGIN, _MIN_THICKNESS = 6, 20


def solve_in_slabs(
    solve_slab: Callable[[Problem, SolveContext], Tensor], problem: Problem, context: SolveContext
) -> Tensor:
    """Return the image (slice, contrast, z, y, x) of `problem`, from `solve_slab` on each slab and part of `context`.

    The longest fully sampled axis is split, so each slab is a scan with a smaller FOV. The central slab is solved
    first, since the others reuse the network weights that were fitted to it.
    """
    full_axes, shape = find_full_axes(problem.mask), problem.mask.shape
    axis = max(full_axes, key=lambda axis: shape[axis], default=-1)
    size, slab_count = shape[axis], 1
    if full_axes and shape.numel() > MAX_FITTED_VOXELS:
        slab_count = math.ceil(size / max(_MIN_THICKNESS, MAX_FITTED_VOXELS * size // shape.numel() - 2 * _MARGIN))
    if slab_count == 1:
        return solve_slab(problem, context)

    images = {}
    for step, slab_context in enumerate(context.split_sequential([1] * slab_count)):
        index = (slab_count // 2 + step) % slab_count
        start, stop = size * index // slab_count, size * (index + 1) // slab_count
        planes = torch.arange(start - _MARGIN, stop + _MARGIN, device=problem.kspace.device) % size
        image = solve_slab(problem.select_planes(axis, planes[None]), slab_context)
        images[index] = image.narrow(axis, _MARGIN, stop - start)
    return torch.cat([images[index] for index in range(slab_count)], axis)
