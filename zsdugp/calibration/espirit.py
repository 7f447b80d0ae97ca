"""Coil sensitivities by ESPIRiT (Uecker et al., Magn Reson Med 2014; 71:990)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.calibration.phase_reference import compute_low_resolution_images
from zsdugp.operators.coils import compute_inner_product, normalise_maps
from zsdugp.operators.filters import apply_ramp, compute_power
from zsdugp.operators.fourier import crop_or_pad, get_offsets


@dataclass(frozen=True)
class EspiritConstants:
    """Empirical, except where a comment derives the value."""

    min_kernel_size: int = 3  # samples
    max_kernel_size: int = 6
    # The singular value threshold, relative to the largest singular value of noise. It allows for prewhitening errors.
    noise_margin: float = 1.7
    # Its bounds, relative to the largest singular value. The lower one is the precision of a float32 Gram matrix.
    min_threshold: float = 1e-3
    max_threshold: float = 0.03
    # Over this range of the second eigenvalue, the first two eigenvectors become interchangeable.
    degenerate_eigenvalues: tuple[float, float] = (0.9, 0.99)
    # Applications of the fourth power in a projection. They attenuate an eigenvalue of 0.8 to 7%.
    projection_count: int = 3


CONSTANTS = EspiritConstants()


@dataclass(frozen=True)
class EspiritMaps:
    """The two largest eigenpairs of the image-space ESPIRiT operator."""

    vectors: Tensor  # (slice, 2, coil, 1, y, x): orthonormal, with an arbitrary phase at each pixel
    eigenvalues: Tensor  # (slice, 2, 1, y, x)
    fourth_power: Tensor  # (slice, y, x, coil, coil): of the operator, scaled to a trace of 1

    @property
    def overlap(self) -> Tensor:
        """(slice, 1, 1, y, x), rising from 0 to 1 where the two eigenvalues are degenerate."""
        return apply_ramp(self.eigenvalues[:, 1:], *CONSTANTS.degenerate_eigenvalues)

    def project(self, maps: Tensor) -> Tensor:
        """Return the normalised component of `maps` (slice, coil, 1, y, x) along the eigenvalues near 1."""
        vectors = maps[:, :, 0].movedim(1, -1)[..., None]
        for _ in range(CONSTANTS.projection_count):
            vectors = self.fourth_power @ vectors
        return normalise_maps(vectors[..., 0].movedim(-1, 1).unsqueeze(-3))


def compute_espirit_maps(blocks: Sequence[Tensor], grid: Sequence[int]) -> EspiritMaps:
    """Calibrate two map sets on a grid of size `grid` (y, x).

    `blocks` are fully sampled, prewhitened k-space regions (slice, coil, y, x) of the same slices.
    """
    coil_count = blocks[0].shape[1]
    # A wrapped object has twice the rank, which shows only if the block has room for enough kernel positions.
    block_shape = [min(block.shape[axis] for block in blocks) for axis in (-2, -1)]
    kernel = [min(max((size + 2) // 3, CONSTANTS.min_kernel_size), CONSTANTS.max_kernel_size) for size in block_shape]
    patches = [block.unfold(2, kernel[0], 1).unfold(3, kernel[1], 1) for block in blocks]
    matrix = torch.cat([patch.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3) for patch in patches], dim=-1)
    projector = _compute_signal_projector(matrix).reshape(-1, coil_count, *kernel, coil_count, *kernel)

    # In image space the projector is one coil-by-coil matrix at each pixel.
    along_y, along_x = (_compute_shift_phases(*sizes, matrix) for sizes in zip(grid, kernel, strict=True))
    operator = torch.einsum("scabdef,yae->sycbdf", projector, along_y)
    operator = torch.einsum("sycbdf,xbf->syxcd", operator, along_x / math.prod(kernel)).contiguous()
    # The first vector gets the operator's power of 48, which separates eigenvalues that differ by 10%. Between closer
    # ones, any mix of the vectors is valid.
    fourth_power = _raise_to_fourth(operator)
    # The shift exceeds the rounding errors of the deflation, which would otherwise set the second vector at rank 1.
    shifted = fourth_power + 1e-5 * torch.eye(coil_count, dtype=operator.dtype, device=operator.device)
    first = _compute_dominant_vector(shifted)
    deflated = shifted - first * (first.mH @ shifted)  # its range is orthogonal to `first`
    # In the corners of a filled FOV, four eigenvalues are near 1, and a lower power underestimates the second.
    second = _compute_dominant_vector(_raise_to_fourth(deflated))
    vectors = torch.cat([first, second], -1)
    values = (vectors.conj() * (operator @ vectors)).real.sum(-2).movedim(-1, 1).unsqueeze(-3)
    first, second = vectors.permute(4, 0, 3, 1, 2).unsqueeze(-3).contiguous()

    # Degenerate eigenvectors rotate from pixel to pixel. Aligning the first with the calibration image makes both
    # smooth, and leaves the least signal to the second.
    overlap = apply_ramp(values[:, 1:], *CONSTANTS.degenerate_eigenvalues)
    image = compute_low_resolution_images(stack_blocks(blocks), (1, *grid))
    along_first = torch.where(overlap > 0, compute_inner_product(first, image), 1)
    along_second = overlap * compute_inner_product(second, image)
    rotated = along_first * first + along_second * second, along_first.conj() * second - along_second.conj() * first
    return EspiritMaps(normalise_maps(torch.stack(rotated, 1)), values, fourth_power)


def stack_blocks(blocks: Sequence[Tensor]) -> Tensor:
    """Return `blocks` (slice, coil, y, x) as (slice, block, coil, 1, y, x), cropped to the size of the smallest."""
    shape = [min(block.shape[axis] for block in blocks) for axis in (-2, -1)]
    return torch.stack([crop_or_pad(block, shape) for block in blocks], 1).unsqueeze(-3)


def _raise_to_fourth(matrix: Tensor) -> Tensor:
    """Return the fourth power of Hermitian `matrix` (..., n, n), scaled to a trace of 1."""
    power = torch.linalg.matrix_power(matrix, 4)
    trace = power.diagonal(dim1=-2, dim2=-1).real.sum(-1)
    torch.view_as_real(power).flatten(-3).div_(trace[..., None].clamp_min(1e-30))
    return power


def _compute_dominant_vector(matrix: Tensor) -> Tensor:
    """Return the normalised dominant column (..., n, 1) of the twelfth power of `matrix` (..., n, n).

    It replaces `eigh`, which on a GPU takes over half a megabyte of memory for each small matrix.
    """
    power = _raise_to_fourth(matrix)
    column = power.diagonal(dim1=-2, dim2=-1).real.argmax(-1)
    vector = power @ (power @ power.take_along_dim(column[..., None, None], -1))
    return vector * compute_power(vector).sum(-2, keepdim=True).clamp_min(1e-30).rsqrt()


def _compute_signal_projector(matrix: Tensor) -> Tensor:
    """Return the projector (slice, entry, entry) onto the signal subspace of `matrix` (slice, entry, patch)."""
    # The eigenvectors of the smaller Gram matrix take a sixth of the time of an SVD on a GPU.
    is_tall = matrix.shape[1] > matrix.shape[2]
    squares, vectors = torch.linalg.eigh(matrix.mH @ matrix if is_tall else matrix @ matrix.mH)
    singular_values, vectors = squares.flip(1).clamp_min(1e-20).sqrt(), vectors.flip(2)
    # The singular values of pure noise spread over (long_root +- short_root) times its standard deviation. A separate
    # reference has its own noise level, so that is measured at the lower quartile.
    short_root, long_root = (math.sqrt(size) for size in sorted(matrix.shape[1:]))
    noise_std = singular_values[:, 3 * singular_values.shape[1] // 4] / (long_root - short_root / 2)
    # With few coils the quartile can be signal. The upper bound is then the noise of the image data, which is 1.
    max_threshold = (CONSTANTS.max_threshold * singular_values[:, 0]).clamp_min(long_root + short_root)
    threshold = (CONSTANTS.noise_margin * noise_std * (long_root + short_root)).minimum(max_threshold)
    is_kept = singular_values >= threshold.maximum(CONSTANTS.min_threshold * singular_values[:, 0])[:, None]
    rank = max(1, int(is_kept.sum(1).max()))
    singular_values, vectors, is_kept = singular_values[:, :rank], vectors[..., :rank], is_kept[:, :rank]
    basis = matrix @ (vectors * (is_kept / singular_values)[:, None]) if is_tall else vectors * is_kept[:, None]
    return basis @ basis.mH


def _compute_shift_phases(size: int, kernel_size: int, like: Tensor) -> Tensor:
    """Return the image phase (pixel, a, b) of a k-space shift from kernel position a to b."""
    position = torch.arange(kernel_size, device=like.device)
    angle = (2 * math.pi / size) * get_offsets(size, like.device)[:, None, None] * (position[:, None] - position)
    return torch.exp(1j * angle).to(like.dtype)
