"""Interpolation of isolated missing samples in calibration data, by GRAPPA (Griswold et al., MRM 2002; 47:1202).

A line that no frame of a time-averaged reference acquired, or that was rejected, would otherwise end the fully sampled
region next to the echo.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from zsdugp.calibration.prewhitening import compute_mean_variance
from zsdugp.operators.fourier import crop_or_pad


@dataclass(frozen=True)
class GapConstants:
    """Empirical. Sizes and radii are in k-space samples."""

    region_size: int = 32  # of the central region in which gaps are filled
    # A gap is isolated if two adjacent samples lie within this distance on each side. Regular undersampling has none.
    search_radius: int = 4
    # Radii (y, x) of the interpolation kernel, in order of preference. A smaller one needs fewer consecutive lines.
    kernel_radii: tuple[tuple[int, int], ...] = ((2, 2), (1, 2), (1, 1))
    ridge_weight: float = 1e-6  # relative to the mean power of the sources
    min_example_count: int = 64  # training positions for one kernel
    # Each distinct neighbourhood costs one solve. This bounds the time for a random mask.
    max_kernel_count: int = 32


CONSTANTS = GapConstants()


def fill_isolated_gaps(kspace: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return `kspace` (slice, coil, y, x) and its CPU `mask` (y, x), with isolated gaps near the centre filled."""
    is_central = crop_or_pad(mask.new_ones(CONSTANTS.region_size, CONSTANTS.region_size), mask.shape)
    is_gap = is_central & (_find_isolated_gaps(mask) | _find_isolated_gaps(mask.T).T)
    if not is_gap.any():
        return kspace, mask
    filled, filled_mask = kspace.clone(), mask.clone()
    for radii in CONSTANTS.kernel_radii:
        padding = [radius for radius in reversed(radii) for _ in range(2)]
        sizes = [2 * radius + 1 for radius in radii]
        neighbourhoods = pad(mask, padding).unfold(0, sizes[0], 1).unfold(1, sizes[1], 1)
        patches = pad(kspace, padding).unfold(2, sizes[0], 1).unfold(3, sizes[1], 1)
        is_missing = is_gap & ~filled_mask
        if not is_missing.any():
            break
        patterns, counts = neighbourhoods[is_missing].unique(dim=0, return_counts=True)
        for pattern in patterns[counts.argsort(descending=True, stable=True)[: CONSTANTS.max_kernel_count]]:
            is_example = is_central & mask & (neighbourhoods | ~pattern).all((2, 3))
            if is_example.sum() < CONSTANTS.min_example_count or not pattern.any():
                continue
            is_target = is_missing & (neighbourhoods == pattern).all((2, 3))
            examples, sources = (
                patches[:, :, positions][..., pattern].transpose(1, 2).flatten(2)
                for positions in (is_example, is_target)
            )
            filled[:, :, is_target] = _predict_samples(examples, kspace[:, :, is_example].mT, sources).mT
            filled_mask |= is_target
    return filled, filled_mask


def _find_isolated_gaps(mask: Tensor) -> Tensor:
    """Return the missing samples of `mask` (y, x) that have two adjacent acquired samples on each side along y."""
    radius = CONSTANTS.search_radius
    padded = pad(mask, (0, 0, radius, radius))
    has_pair = (padded[:-1] & padded[1:]).unfold(0, radius - 1, 1).any(-1)
    return ~mask & has_pair[: len(mask)] & has_pair[radius + 1 :]


def _predict_samples(examples: Tensor, targets: Tensor, sources: Tensor) -> Tensor:
    """Fit `targets` (slice, example, coil) to `examples` (slice, example, source), and apply the fit to `sources`."""
    examples, targets = examples.to(torch.complex128), targets.to(torch.complex128)
    gram = examples.mH @ examples
    ridge = (CONSTANTS.ridge_weight * compute_mean_variance(gram)).clamp_min(1e-30)[:, None, None]
    gram = gram + ridge * torch.eye(gram.shape[-1], device=gram.device)
    return sources @ torch.linalg.solve_ex(gram, examples.mH @ targets).result.to(sources.dtype)
