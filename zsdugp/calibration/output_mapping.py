"""Conversion of a solution back to the caller's units and grid."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.operators.coils import compute_rss, mix_coils
from zsdugp.operators.encoding import to_coil_images
from zsdugp.operators.filters import resample_image
from zsdugp.operators.fourier import interpolate_image
from zsdugp.operators.phase import compute_unit_phase


@dataclass(frozen=True)
class OutputMapping:
    """The inverse of the prewhitening, compression and cropping of `calibrate_batch`."""

    output_maps: Tensor  # (slice, set, coil, z, y, x): the root sum of squares of their coil images is the magnitude
    phase_maps: Tensor  # (slice, set, 1, z, y, x): the sensitivity of the virtual coil that defines the image phase
    shape: list[int]  # (z, y, x) of the output
    noise_std: Tensor  # (slice,), in the caller's units
    output_transform: Tensor | None  # (slice, coil, coil): from the problem's coils to those of `output_maps`
    physical_transform: Tensor  # (slice, physical coil, coil): from the problem's coils to the caller's
    input_transform: Tensor  # (slice, coil, physical coil): from the caller's coils to the problem's

    def restore_image(self, solution: Tensor, coil_residual: Tensor | None = None) -> Tensor:
        """Return the complex output image (slice, contrast, z, y, x) of `solution` (slice, channel, z, y, x).

        `coil_residual` (slice, contrast, coil, z, y, x) is added to the coil images before they are combined.
        """
        coil_images = to_coil_images(solution, self.output_maps)
        if coil_residual is not None and self.output_transform is not None:
            coil_images += mix_coils(self.output_transform, coil_residual)
        phase_image = to_coil_images(solution, self.phase_maps)[:, :, 0]
        if list(solution.shape[-3:]) != self.shape:
            # Only coil images are band-limited. Interpolating the combined one would darken its phase singularities.
            coil_images = interpolate_image(coil_images, self.shape)
            phase_image = interpolate_image(phase_image, self.shape)
        peak = torch.view_as_real(coil_images).flatten(1).abs().amax(1).clamp_min(1e-30)[:, None, None, None, None]
        return compute_rss(coil_images / peak[..., None]) * peak * compute_unit_phase(phase_image)

    def restore_maps(self, maps: Tensor) -> Tensor:
        """Return the caller's sensitivities (slice, coil, z, y, x) for the output image, from the problem's `maps`."""
        physical = mix_coils(self.physical_transform, maps[:, 0])
        gain, phase = torch.linalg.vector_norm(self.output_maps[:, 0], dim=1, keepdim=True), self.phase_maps[:, 0]
        physical = physical * torch.where(gain > 0, 1 / gain, 0)
        if list(maps.shape[-3:]) != self.shape:
            physical, phase = resample_image(physical, self.shape), resample_image(phase, self.shape)
        return physical * compute_unit_phase(phase).conj()
