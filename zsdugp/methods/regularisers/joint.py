"""A Gaussian prior on several contrasts, whose covariance is estimated at each pixel from the current images."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.methods.regularisers.local import compute_pixel_weights, compute_variance_floors
from zsdugp.methods.regularisers.patch_dct import PatchDCT
from zsdugp.operators.filters import blur_image


@dataclass(frozen=True)
class JointPriorConstants:
    """All values are empirical and dimensionless."""

    detail_weight: float = 0.35
    value_weight: float = 0.05  # of the penalty on pixel values, which provides part of the phase constraint
    phase_fraction: float = 0.4  # of `LocalPrior`'s weight on the imaginary part
    # Exponents of the inverse variances. Below 1, strong detail is still shrunk slightly.
    component_exponent: float = 0.8
    coefficient_exponent: float = 0.9
    # These fractions are added to a variance: of itself, of the other complex part's, and of the mean coefficient's.
    diagonal_loading: float = 0.06
    real_imag_coupling: float = 0.15
    coefficient_coupling: float = 0.05
    # The cost per pixel is quadratic in the contrast count, so longer series are split into chunks.
    max_chunk_size: int = 8


CONSTANTS = JointPriorConstants()


class JointPrior:
    """The multi-contrast form of `LocalPrior`, with a covariance matrix at each pixel instead of each variance.

    The matrix couples the components: the real and imaginary parts of all contrasts. Correlated detail has a low
    penalty, so one contrast's samples inform the lines that another skipped. For uncorrelated contrasts the matrix is
    diagonal, and no edge leaks between them.

    The arguments are those of `LocalPrior`, and `set_count`, the number of map sets. Each set represents another
    location, and has its own matrices.
    """

    def __init__(
        self,
        real_imag: Tensor,
        background_weight: Tensor,
        annealing_factor: Tensor | float,
        prior_weight: Tensor,
        set_count: int,
    ) -> None:
        self._set_count, self._dct = set_count, PatchDCT(real_imag)
        noise_floor, phase_floor = compute_variance_floors(annealing_factor)
        local_power = blur_image(real_imag.square().sum(2), 1.5)
        pixel_weights = compute_pixel_weights(
            real_imag, local_power, background_weight, annealing_factor, prior_weight, CONSTANTS.phase_fraction
        )
        value_floors = (noise_floor + phase_floor * local_power)[:, :, None].expand_as(real_imag)
        detail_scales = prior_weight * (CONSTANTS.detail_weight / math.prod(self._dct.patch_shape))
        detail_scales = detail_scales[:, :, None].expand(-1, -1, 2, -1, -1, -1)

        self._weights, diagonals = [], []
        chunks = map(self._split_chunks, (real_imag, pixel_weights, value_floors, detail_scales))
        for components, pixel_weight, value_floor, detail_scale in zip(*chunks, strict=True):
            detail = self._dct.forward(components)
            detail_precision = _estimate_precision(detail, noise_floor, detail_scale)
            coefficient_weights = _compute_coefficient_weights(detail, noise_floor)
            value_covariance = _unpack_symmetric(blur_image(_sum_outer_products(components[:, :, None]), 3.0))
            _get_diagonal(value_covariance).add_(value_floor)
            value_precision = _invert_in_place(value_covariance).mul_(CONSTANTS.value_weight)
            _get_diagonal(value_precision).add_(pixel_weight)
            self._weights.append((value_precision[:, :, :, None], detail_precision[:, :, :, None], coefficient_weights))
            diagonal = self._dct.compute_diagonal(_get_diagonal(detail_precision)[:, :, None] * coefficient_weights)
            diagonals.append(_get_diagonal(value_precision) + diagonal)
        self.diagonal = self._merge_chunks(diagonals)

    def __call__(self, real_imag: Tensor) -> Tensor:
        """Return half the penalty's gradient at `real_imag` (slice, channel, 2, z, y, x)."""
        gradients = []
        for components, weights in zip(self._split_chunks(real_imag), self._weights, strict=True):
            value_precision, detail_precision, coefficient_weights = weights
            detail = _apply_matrices(detail_precision, self._dct.forward(components)).mul_(coefficient_weights)
            gradient = self._dct.adjoint(detail)
            gradients.append(gradient.add_(_apply_matrices(value_precision, components[:, :, None])[:, :, 0]))
        return self._merge_chunks(gradients)

    def _split_chunks(self, real_imag: Tensor) -> list[Tensor]:
        """Split (slice, channel, 2, z, y, x) into chunks (slice and set, component, z, y, x)."""
        by_set = real_imag.unflatten(1, (-1, self._set_count)).transpose(1, 2).flatten(0, 1)
        chunk_count = math.ceil(by_set.shape[1] / CONSTANTS.max_chunk_size)
        return [chunk.flatten(1, 2) for chunk in by_set.tensor_split(chunk_count, 1)]

    def _merge_chunks(self, chunks: list[Tensor]) -> Tensor:
        components = chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)
        return components.unflatten(1, (-1, 2)).unflatten(0, (-1, self._set_count)).transpose(1, 2).flatten(1, 2)


# Matrices are (batch, row, column, z, y, x). With the pixels last, every step is one pass over contiguous memory.


def _estimate_precision(detail: Tensor, noise_floor: Tensor | float, scale: Tensor) -> Tensor:
    """Return the regularised inverse covariance matrices of `detail` (batch, component, coefficient, z, y, x)."""
    covariance = _unpack_symmetric(blur_image(_sum_outer_products(detail).div_(detail.shape[2]), 0.5))
    variances = _get_diagonal(covariance)
    swapped = variances.unflatten(1, (-1, 2)).flip(2).flatten(1, 2)  # real and imaginary parts exchanged
    variances.mul_(1 + CONSTANTS.diagonal_loading).add_(swapped, alpha=CONSTANTS.real_imag_coupling).add_(noise_floor)
    factor = variances.log().mul_((1 - CONSTANTS.component_exponent) / 2).exp_().mul_(scale.sqrt())
    return _invert_in_place(covariance).mul_(factor[:, None]).mul_(factor[:, :, None])


def _compute_coefficient_weights(detail: Tensor, noise_floor: Tensor | float) -> Tensor:
    """Return weights (batch, 1, coefficient, z, y, x) of the order of 1: low across an edge, and high along it."""
    variance = blur_image(detail.square().mean(1, keepdim=True), 1.3)
    variance += CONSTANTS.coefficient_coupling * variance.mean(2, keepdim=True) + noise_floor
    return variance.div_(variance.mean(2, keepdim=True)).log_().mul_(-CONSTANTS.coefficient_exponent).exp_()


def _sum_outer_products(vectors: Tensor) -> Tensor:
    """Return the packed lower triangle (batch, entry, z, y, x) for `vectors` (batch, component, vector, z, y, x)."""
    rows = range(vectors.shape[1])
    return torch.cat([(vectors[:, : row + 1] * vectors[:, row, None]).sum(2) for row in rows], 1)


def _unpack_symmetric(triangle: Tensor) -> Tensor:
    index = torch.arange(math.isqrt(2 * triangle.shape[1]), device=triangle.device)
    row, column = torch.maximum(index[:, None], index), torch.minimum(index[:, None], index)
    return triangle.index_select(1, (row * (row + 1) // 2 + column).flatten()).unflatten(1, row.shape)


def _get_diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).movedim(-1, 1)


def _apply_matrices(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Multiply symmetric `matrices` (batch, row, column, 1, z, y, x) by `vectors` (batch, row, vector, z, y, x)."""
    result = matrices[:, 0] * vectors[:, :1]
    for index in range(1, vectors.shape[1]):
        result.addcmul_(matrices[:, index], vectors[:, index, None])
    return result


def _invert_in_place(matrices: Tensor) -> Tensor:
    """Gauss-Jordan elimination. Positive definite `matrices` need no pivoting, so a CUDA graph can record it."""
    for index in range(matrices.shape[1]):
        column, pivot = matrices[:, :, index].clone(), matrices[:, index, index].reciprocal()
        matrices[:, :, index].zero_()
        matrices[:, index, index].fill_(1)
        row = matrices[:, index] * pivot[:, None]
        matrices.addcmul_(column[:, :, None], row[:, None], value=-1)
        matrices[:, index] = row
    return matrices
