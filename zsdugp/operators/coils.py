"""Linear combinations of coils."""

import torch
from torch import Tensor


def mix_coils(matrix: Tensor, array: Tensor) -> Tensor:
    """Return `matrix` (slice, new coil, coil) applied to the coil axis of `array` (slice, ..., coil, z, y, x)."""
    matrix = matrix.reshape(len(matrix), *[1] * (array.ndim - 5), *matrix.shape[1:])
    return (matrix @ array.flatten(-3)).unflatten(-1, array.shape[-3:])


def compute_gram_matrix(array: Tensor) -> Tensor:
    """Return the inner products (slice, coil, coil) between the coils of `array` (slice, contrast, coil, ...)."""
    samples = array.flatten(3)
    return (samples @ samples.mH).sum(1)


def compute_compression_matrix(gram: Tensor, coil_count: int) -> Tensor:
    """Return the `coil_count` leading eigenvectors of `gram` (slice, coil, coil) as rows (slice, new coil, coil)."""
    return torch.linalg.eigh(gram).eigenvectors.flip(-1)[..., :coil_count].mH


def find_principal_coil(gram: Tensor) -> Tensor:
    """Return the weights (slice, 1, coil) of the strongest virtual coil of `gram` (slice, coil, coil)."""
    weights = normalise_global_phase(compute_compression_matrix(gram, 1))
    # Rounding makes the weights independent of the order in which the samples were summed.
    return torch.view_as_complex(torch.view_as_real(weights).round(decimals=3))


def normalise_global_phase(weights: Tensor) -> Tensor:
    """Return coil `weights` (..., coil) with their arbitrary common phase replaced by a continuous function of them."""
    # The phase of the largest weight would jump when two coils tie. These factors are unequal, so that no symmetry
    # of the array cancels their sum.
    factors = 1 / torch.arange(1, weights.shape[-1] + 1, device=weights.device)
    return weights * (-1j * (weights * factors).sum(-1, keepdim=True).angle()).exp()


def sum_coil_power(array: Tensor) -> Tensor:
    """Return the sum of squared magnitudes (..., z, y, x) of complex `array` (..., coil, z, y, x)."""
    squares = torch.view_as_real(array.resolve_conj()).square().sum(-5)  # vectorised, unlike strided real parts
    return squares[..., 0] + squares[..., 1]


def compute_rss(array: Tensor) -> Tensor:
    """Return the root sum of squares (..., z, y, x) of complex `array` (..., coil, z, y, x)."""
    return sum_coil_power(array).sqrt()


def normalise_maps(maps: Tensor) -> Tensor:
    """Return `maps` (..., coil, z, y, x) with norm 1 at each pixel. Zero vectors stay zero."""
    return maps * sum_coil_power(maps).unsqueeze(-4).clamp_min(1e-30).rsqrt()


def compute_inner_product(maps: Tensor, coil_images: Tensor) -> Tensor:
    """Return the component (..., 1, z, y, x) of `coil_images` along `maps`, both (..., coil, z, y, x)."""
    return (maps.conj() * coil_images).sum(-4, keepdim=True)
