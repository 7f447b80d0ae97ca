"""SENSE encoding with as few virtual coils as the signal requires (Zhang et al., Magn Reson Med 2013; 69:571).

With full readouts the image columns are independent, and few coil combinations have signal in any one of them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.operators.encoding import EncodingOperator, SenseOperator, to_coil_images
from zsdugp.operators.fourier import to_image, to_kspace


@dataclass(frozen=True)
class VirtualCoilConstants:
    """Empirical."""

    max_discarded_power: float = 0.5  # of the signal in all discarded coils, per object pixel, in noise variances
    max_discarded_fraction: float = 3e-3  # of the signal power; it bounds the loss at a low SNR
    background_weight: float = 0.03  # of a background pixel's sensitivities, in the Gram matrix of its column
    row_step: int = 3  # the maps are smooth, so the Gram matrix uses only one row in this many


CONSTANTS = VirtualCoilConstants()


class VirtualCoilOperator:
    """Like `SenseOperator`, but `adjoint` and `normal` ignore the data outside the span of `basis`.

    Args:
        maps: coil sensitivities (slice, set, coil, 1, y, x).
        mask: boolean (contrast, 1, y, x), on the CPU.
        basis: orthonormal or zero rows (slice, x or 1, virtual coil, coil). They may vary only along a full x.
    """

    def __init__(self, maps: Tensor, mask: Tensor, basis: Tensor) -> None:
        self.maps, self._basis, self._rows = maps, basis, mask.any(-1).flatten(0, 1).any(0).nonzero()[:, 0]
        self._operator = SenseOperator(self._mix_columns(maps), mask)
        self.sample_weights, self.normal_diagonal = self._operator.sample_weights, self._operator.normal_diagonal

    def forward(self, image: Tensor) -> Tensor:
        """Return the k-space of `image` in all coils, zero where not acquired."""
        return to_kspace(to_coil_images(image, self.maps)) * self.sample_weights

    def adjoint(self, kspace: Tensor) -> Tensor:
        """Return the zero-filled image of `kspace`, combined from the virtual coils."""
        lines = to_kspace(self._mix_columns(to_image(kspace[..., self._rows, :], (-1,))), (-1,))
        virtual = lines.new_zeros(*lines.shape[:-2], *kspace.shape[-2:])
        virtual[..., self._rows, :] = lines
        return self._operator.adjoint(virtual)

    def normal(self, image: Tensor) -> Tensor:
        """Return `adjoint(forward(image))`."""
        return self._operator.normal(image)

    def _mix_columns(self, array: Tensor) -> Tensor:
        """Return `array` (slice, any, coil, 1, y, x) in the virtual coils."""
        columns = array[:, :, :, 0].permute(0, 1, 4, 2, 3).contiguous()  # slice, any, x, coil, y
        return (self._basis[:, None] @ columns).permute(0, 1, 3, 4, 2)[:, :, :, None]


def build_compressed_encoding(maps: Tensor, mask: Tensor, background_mask: Tensor, energy: Tensor) -> EncodingOperator:
    """Return the SENSE operator of a 2D scan, without the virtual coils whose signal is far below the noise.

    Args:
        maps: coil sensitivities (slice, set, coil, 1, y, x).
        mask: boolean (contrast, 1, y, x), on the CPU.
        background_mask: (slice, set, 1, y, x), from 0 in the object to 1.
        energy: (slice,), of the strongest contrast's samples, in noise variances.
    """
    weights = (1 - background_mask[..., :: CONSTANTS.row_step, :]).clamp_min(CONSTANTS.background_weight)
    columns = (maps[..., :: CONSTANTS.row_step, :] * weights.sqrt()[:, :, None]).permute(0, 5, 2, 1, 3, 4).flatten(3)
    gram = columns @ columns.mH
    if not (mask == mask[..., :1]).all():
        gram = gram.sum(1, keepdim=True)
    values, vectors = torch.linalg.eigh(gram)

    # The eigenvalues ascend, so their cumulative sum is the power that is discarded with each coil and all weaker ones.
    discarded = values.sum(1).cumsum(1) / values.sum((1, 2)).clamp_min(1e-20)[:, None]
    signal_power = energy / (1 - background_mask).flatten(1).sum(1).clamp_min(1)
    max_discarded = (CONSTANTS.max_discarded_power / signal_power).clamp_max(CONSTANTS.max_discarded_fraction)
    is_kept = discarded > max_discarded[:, None]
    if is_kept.all():
        return SenseOperator(maps, mask)
    coil_count = max(int(is_kept.sum(1).max()), 1)
    return VirtualCoilOperator(maps, mask, (vectors.mH * is_kept[:, None, :, None])[:, :, -coil_count:])
