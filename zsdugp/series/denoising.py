"""Joint denoising of the diffusion volumes of a slice, in the principal components of each small patch.

The mean of each volume in each patch is kept, so no volume takes on the contrast of another.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import fold, pad, unfold

from zsdugp.operators.filters import blur_by_matrices, compute_power
from zsdugp.operators.fourier import GRID, PLANE, interpolate_image
from zsdugp.series.shots import RealImages


@dataclass(frozen=True)
class DenoisingConstants:
    """Empirical values, in pixels unless stated otherwise."""

    patch_size: int = 5
    patch_stride: int = 2
    noise_sigma: float = 3  # the Gaussian width of the noise map
    min_band_power: float = 0.2  # of the noise at an acquired frequency, relative to its mean over all
    debias_sigma: float = 0.75  # the Gaussian width of the restored part of what the filters remove
    # The weight of a component's mean power in the Wiener filter of each of its DCT coefficients.
    power_pooling: float = 0.1


CONSTANTS = DenoisingConstants()
# From patches (patch, volume, pixel) of the data and of a pilot, with means of 0 and noise of variance 1, to the
# filtered patches and their remaining noise variance (patch,).
_PatchFilter = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def denoise_volumes(images: RealImages) -> Tensor:
    """Return the complex, denoised `images` (volume, 1, y, x) of one slice."""
    peak = images.noise.abs().amax().clamp_min(1e-30)  # squares of raw scanner units can leave the range of float32
    resolution = [1, *(_measure_bandwidth(images.noise / peak, axis) for axis in PLANE)]
    estimate, measured, noise = (
        interpolate_image((array / peak).to(torch.complex64), resolution)
        for array in (images.estimate, images.measured, images.noise)
    )
    power = compute_power(noise)
    # Volumes differ in their number of averages, and pixels in their g-factor.
    volume_variance = power.mean(GRID, keepdim=True).clamp_min(1e-12)
    noise_map = blur_by_matrices((power / volume_variance).mean(0), CONSTANTS.noise_sigma).clamp_min(1e-6)
    noise_std = (volume_variance * noise_map).sqrt()
    estimate, measured = estimate.real / noise_std, measured.real / noise_std

    low_rank = _filter_patches(_shrink_singular_values, measured, measured)
    denoised = _filter_patches(_apply_wiener_filter, measured, (low_rank + estimate) / 2)
    denoised += blur_by_matrices(measured - denoised, CONSTANTS.debias_sigma)  # shrinkage would lower FA by about 3%
    removed = interpolate_image(
        ((measured - denoised) * noise_std).to(torch.complex64), images.measured.shape[-3:]
    ).real
    return images.compose_image(images.measured - peak * removed)


def _measure_bandwidth(noise: Tensor, axis: int) -> int:
    """Return the size along `axis` at which `noise` is nearly white: that of an interpolated image's acquisition."""
    spectrum = compute_power(torch.fft.fft(noise, dim=axis)).movedim(axis, 0).flatten(1).mean(1)
    return max(int((spectrum > CONSTANTS.min_band_power * spectrum.mean()).sum()), CONSTANTS.patch_size)


def _filter_patches(patch_filter: _PatchFilter, images: Tensor, pilot: Tensor) -> Tensor:
    """Return the weighted mean of the overlapping, filtered patches of `images` (volume, 1, y, x)."""
    size, stride, margin = CONSTANTS.patch_size, CONSTANTS.patch_stride, CONSTANTS.patch_size // 2
    padded = pad(torch.stack([images[:, 0], pilot[:, 0]]), [margin] * 4, mode="circular")
    patches = unfold(padded, size, stride=stride).mT.unflatten(2, (len(images), -1))
    means = patches.mean(-1, keepdim=True)
    filtered, variance = patch_filter(*(patches - means))
    weighted = torch.cat([filtered + means[0], torch.ones_like(filtered[:, :1])], 1) / (1 + variance[:, None, None])
    sums = fold(weighted.flatten(1).T, padded.shape[-2:], size, stride=stride)[:, None, margin:-margin, margin:-margin]
    return sums[:-1] / sums[-1]


def _shrink_singular_values(patches: Tensor, pilot: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the optimal shrinker for known noise (Gavish and Donoho, IEEE Trans Inf Theory 2017; 63:2137)."""
    eigenvalues, vectors = torch.linalg.eigh(pilot @ pilot.mT)
    short_side, long_side = sorted((patches.shape[1], patches.shape[2] - 1))
    aspect = short_side / long_side
    # The gain is 0 up to the upper edge of the Marchenko-Pastur distribution.
    power = (eigenvalues / long_side).clamp_min((1 + math.sqrt(aspect)) ** 2)
    gain = ((power - aspect - 1).square() - 4 * aspect).clamp_min(0).sqrt() / power
    return vectors @ (gain[..., None] * (vectors.mT @ patches)), gain.square().sum(1)


def _apply_wiener_filter(patches: Tensor, pilot: Tensor) -> tuple[Tensor, Tensor]:
    """Filter the 2D DCT of each principal component of `pilot`. This restores most of what the shrinker removed."""
    vectors, size = torch.linalg.eigh(pilot @ pilot.mT).eigenvectors, CONSTANTS.patch_size
    index = torch.arange(size, device=patches.device)
    cosines = torch.nn.functional.normalize(torch.cos(math.pi / size * index[:, None] * (index + 0.5)))
    dct = torch.kron(cosines, cosines)
    power = (vectors.mT @ pilot @ dct.T).square()
    power = power.lerp(power.mean(-1, keepdim=True), CONSTANTS.power_pooling)
    gain = power / (power + 1)
    return vectors @ (gain * (vectors.mT @ patches @ dct.T)) @ dct, gain.square().mean(2).sum(1)
