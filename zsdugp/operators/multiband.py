"""Simultaneous multi-slice encoding, as SENSE over an extended FOV.

The slices of a group (its bands) are concatenated along y to one image. Their sum is what every Nth line of that
image's k-space measures, for N bands. So methods see one slice with N times the acceleration, and need no change.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.operators.encoding import SenseOperator, to_coil_images
from zsdugp.operators.fourier import PLANE, get_offsets, to_image, to_kspace


def concatenate_bands(array: Tensor, band_count: int) -> Tensor:
    """Rearrange `array` (slice * `band_count`, ..., y, x) to (slice, ..., `band_count` * y, x)."""
    return array.unflatten(0, (-1, band_count)).movedim(1, -3).flatten(-3, -2)


def split_bands(array: Tensor, band_count: int) -> Tensor:
    """Rearrange `array` (slice, ..., `band_count` * y, x) to (slice * `band_count`, ..., y, x)."""
    return array.unflatten(-2, (band_count, -1)).movedim(-3, 1).flatten(0, 1)


def extend_lines(lines: Tensor, band_count: int) -> Tensor:
    """Return k-space or a mask `lines` (..., y, x) on the extended grid (..., `band_count` * y, x)."""
    extended = lines.new_zeros(*lines.shape[:-2], band_count * lines.shape[-2], lines.shape[-1])
    _select_lines(extended, band_count).copy_(lines)
    return extended


def _select_lines(extended: Tensor, band_count: int) -> Tensor:
    return extended[..., extended.shape[-2] // 2 % band_count :: band_count, :]


class MultibandOperator(SenseOperator):
    """Encoding of bands that are concatenated along y as the sum of their shifted k-spaces, over sqrt(band count).

    Args:
        shifts: the CAIPI shift of each band toward higher y, in FOVs.
        maps: coil sensitivities (slice, set, coil, 1, band * y, x).
        mask: boolean (contrast, 1, band * y, x) from `extend_lines`, on the CPU.
        sample_weights: as in `SenseOperator`, and zero between the lines of `extend_lines`.
    """

    def __init__(
        self, shifts: Sequence[float], maps: Tensor, mask: Tensor, sample_weights: Tensor | None = None
    ) -> None:
        super().__init__(maps, mask, sample_weights)
        self.shifts, band_count = shifts, len(shifts)
        cycles = torch.tensor(shifts, dtype=torch.float64)[:, None] * get_offsets(mask.shape[-2] // band_count)
        phases = torch.exp(-2j * torch.pi * cycles)[..., None] / math.sqrt(band_count)
        self._phases = upload_tensor(phases.to(maps.dtype), maps.device)  # (band, y, 1)

        # For `normal`: in FFT order, with a band axis, and transposed like the maps.
        weights = _select_lines(self.sample_weights, band_count).square()[..., None, :, :]
        weights = weights[..., :1] if self._has_full_readouts else weights
        phases, weights = (torch.fft.ifftshift(array, PLANE) for array in (self._phases, weights))
        if self._has_full_readouts:
            phases, weights = phases.movedim(-1, -3), weights.movedim(-1, -3)
        self._fft_phases, self._band_weights = phases, weights * phases.conj()

    def forward(self, image: Tensor) -> Tensor:
        """Return the weighted k-space of `image` on the extended grid, zero where not acquired."""
        bands = to_coil_images(image, self.maps).unflatten(-2, (len(self.shifts), -1))
        return extend_lines((to_kspace(bands, PLANE) * self._phases).sum(-3), len(self.shifts)) * self.sample_weights

    def backproject(self, kspace: Tensor) -> Tensor:
        """Return the zero-filled coil images of `kspace`, with each band's own shift removed."""
        lines = _select_lines(kspace * self.sample_weights, len(self.shifts))
        return to_image(lines[..., None, :, :] * self._phases.conj(), PLANE).flatten(-3, -2)

    def _apply_mask(self, coil_images: Tensor) -> Tensor:
        axis = self._fft_axes[0]  # y
        kspace = torch.fft.fftn(coil_images.unflatten(axis, (len(self.shifts), -1)), dim=self._fft_axes)
        collapsed = kspace.mul_(self._fft_phases).sum(axis - 1, keepdim=True)
        return torch.fft.ifftn(collapsed * self._band_weights, dim=self._fft_axes).flatten(axis - 1, axis)
