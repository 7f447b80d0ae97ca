"""NL-Bayes: a Gaussian prior per group of similar patches (after Lebrun et al., SIAM J Imaging Sci 2013; 6:1665)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from zsdugp.backend.device import get_batch_size
from zsdugp.methods.regularisers.block_matching import BlockSearch, match_blocks
from zsdugp.operators.filters import pad_periodically
from zsdugp.operators.fourier import GRID, compute_outer_product


@dataclass(frozen=True)
class NLBayesConstants:
    """The first two values follow from the arithmetic, and the third is empirical."""

    # Integer steps per noise standard deviation. Sums are in fixed point, since a GPU adds floats in any order.
    fixed_point_scale: float = 2.0**20
    diagonal_loading: float = 1e-5  # fraction of the trace; it keeps a high-SNR covariance invertible in float32
    outlier_weight: float = 0.15  # an outlier patch's added variance, per unit of excess squared Mahalanobis distance


CONSTANTS = NLBayesConstants()


class PatchGroups:
    """Groups of similar patches, for joint denoising of real images (component, z, y, x).

    Args:
        reference: real (any component count, z, y, x), the images in which blocks are matched.
        noise_spectra: (component, z, y, x), the noise variance of the images to denoise, in centred k-space.
        search: the block matching parameters.
        threshold: an eigenvector is halved if its variance in the guide is this multiple of the noise variance.
    """

    def __init__(self, reference: Tensor, noise_spectra: Tensor, search: BlockSearch, threshold: float) -> None:
        search = search.limit_to_grid(reference.shape[1:])
        self._patch_shape, self._members = search.patch_shape, match_blocks(reference, search)
        covariances = (_compute_patch_covariance(spectrum, search.patch_shape) for spectrum in noise_spectra)
        self._noise_covariance = threshold * torch.block_diag(*covariances)

    def denoise_images(self, noisy: Tensor, guide: Tensor, outlier_distance: float | None) -> Tensor:
        """Return `noisy` minus the noise that the groups estimate. No patch is copied to another position.

        Args:
            noisy: (component, z, y, x), in units of the noise standard deviation.
            guide: a less noisy estimate of `noisy`, which gives the covariance of each group.
            outlier_distance: the squared Mahalanobis distance per entry beyond which a patch gets additional variance.
                This preserves small lesions, which have no similar patches. None disables it.
        """
        patch_shape, scale = self._patch_shape, CONSTANTS.fixed_point_scale
        tables = _extract_patches(noisy, patch_shape), _extract_patches(guide, patch_shape)
        noise_sums = torch.zeros_like(tables[0], dtype=torch.int64)
        weight_sums = torch.zeros_like(noise_sums[:, 0])
        chunk_size = 4 * get_batch_size(noisy.device, self._members.shape[1] * len(self._noise_covariance))
        for chunk in self._members.split(chunk_size):
            members = chunk.flatten()
            patches = [_subtract_mean(table.index_select(0, members).unflatten(0, chunk.shape)) for table in tables]
            noise, weight = _estimate_noise(patches[0], patches[1], self._noise_covariance, outlier_distance)
            noise_sums.index_add_(0, members, noise.mul_(scale * weight).flatten(0, 1).long())
            weight_sums.index_add_(0, members, (scale * weight[:, 0]).long().expand_as(chunk).flatten())
        noise = _aggregate_patches(noise_sums.T.float().unflatten(0, (len(noisy), -1)), patch_shape, noisy.shape[1:])
        return noisy - noise / _aggregate_patches(weight_sums.float()[None, None], patch_shape, noisy.shape[1:])


def _subtract_mean(patches: Tensor) -> Tensor:
    return patches.sub_(patches.mean(1, keepdim=True))


def _estimate_noise(
    noisy: Tensor, guide: Tensor, noise_covariance: Tensor, outlier_distance: float | None
) -> tuple[Tensor, Tensor]:
    """Return the noise in zero-mean patches (group, member, entry), and aggregation weights (group, 1, 1).

    A group's weight is high if little noise remains in it.
    """
    entry_count = len(noise_covariance)
    covariance = torch.baddbmm(noise_covariance, guide.mT, guide, alpha=1 / guide.shape[1])
    variances = covariance.diagonal(dim1=1, dim2=2)
    variances += CONSTANTS.diagonal_loading * (variances.sum(1, keepdim=True) + 1)
    precision = torch.linalg.inv_ex(covariance).inverse
    weighted = noisy @ precision
    if outlier_distance is not None:
        # Adding variance along a patch's own direction is a rank-one update of the precision (Sherman-Morrison).
        direction = guide @ precision
        distance = (direction * guide).sum(2, keepdim=True)
        variance = CONSTANTS.outlier_weight * (distance - outlier_distance * entry_count).clamp_min(0)
        projection = (direction * noisy).sum(2, keepdim=True)
        weighted.addcmul_(direction, projection * variance / (1 + variance * distance), value=-1)
    # A Wiener filter would remove the fraction w of each eigenvector. The steeper 10 w^3 - 15 w^4 + 6 w^5 also removes
    # the guide's residual noise, and leaves strong eigenvectors unattenuated.
    wiener = precision @ noise_covariance
    squared = wiener @ wiener
    steepening = torch.baddbmm(squared, squared, squared.add(wiener, alpha=-2.5), beta=10, alpha=6)
    retained_rank = entry_count - (wiener.mT * steepening).sum((1, 2), keepdim=True)
    return weighted @ (noise_covariance @ steepening), 1 / (1 + retained_rank.clamp_min(0))


def _extract_patches(images: Tensor, patch_shape: Sequence[int]) -> Tensor:
    """Return (pixel, entry): the patch of `images` (component, z, y, x) that starts at each pixel."""
    patches = pad_periodically(images, (0, 0, 0), [side - 1 for side in patch_shape])
    for axis, side in enumerate(patch_shape, 1):
        patches = patches.unfold(axis, side, 1)
    return patches.movedim(0, 3).reshape(images[0].numel(), -1)


def _aggregate_patches(patches: Tensor, patch_shape: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Overlap-add `patches` (component, entry or 1, pixel) into images, with a window against block artefacts."""
    windows = [torch.kaiser_window(side + 2, False, 3.0, device=patches.device)[1:-1] for side in patch_shape]
    entries = (patches * compute_outer_product(windows).reshape(-1, 1)).unflatten(2, tuple(shape)).unbind(1)
    images = torch.zeros_like(entries[0], memory_format=torch.contiguous_format)
    for entry, offset in zip(entries, product(*map(range, patch_shape)), strict=True):
        images += entry.roll(offset, GRID)
    return images


def _compute_patch_covariance(spectrum: Tensor, patch_shape: Sequence[int]) -> Tensor:
    """Return the covariance (entry, entry) of a patch of noise with the centred power `spectrum` (z, y, x)."""
    correlation = torch.fft.ifftn(torch.fft.ifftshift(spectrum)).real
    offsets = torch.cartesian_prod(*(torch.arange(side, device=spectrum.device) for side in patch_shape)).T
    return correlation[tuple(offsets[:, :, None] - offsets[:, None])]
