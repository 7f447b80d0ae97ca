"""A low-resolution SENSE image, which checks coil maps against the image data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.operators.coils import compute_inner_product, mix_coils
from zsdugp.operators.encoding import EncodingFactory, SenseOperator
from zsdugp.operators.filters import apply_ramp, blur_by_matrices, compute_power
from zsdugp.operators.fourier import GRID, crop_or_pad, to_image, to_kspace
from zsdugp.operators.multiband import MultibandOperator, concatenate_bands, extend_lines, split_bands
from zsdugp.operators.solver import solve_cg, to_complex, to_real_imag


@dataclass(frozen=True)
class PilotConstants:
    """Empirical."""

    # The encoding is periodic in k-space, and a crop is not. So this many samples at each cropped edge are omitted.
    margin: int = 3
    iteration_count: int = 16  # of conjugate gradients
    # Tikhonov weights, everywhere and in the background, relative to a fully sampled data term. The second keeps
    # aliases out of the background, so that what remains there is signal that the data require.
    tikhonov_weight: float = 0.003
    background_weight: float = 1
    window_sigma: float = 1.0  # pixels: the window that local power is averaged over
    alias_level: float = 0.002  # the fraction of the tissue magnitude that map errors alias into the background
    # Over this range of local power, relative to that of noise and aliases, a pixel changes from background to signal.
    signal_power_ratios: tuple[float, float] = (6, 12)
    # A wider window averages more noise, and so detects extended signal at a lower ratio.
    diffuse_sigma: float = 2.0  # pixels
    diffuse_power_ratios: tuple[float, float] = (1.3, 2.2)
    max_noise_power: float = 4  # the upper bound of the local power of noise, relative to its mean


CONSTANTS = PilotConstants()


@dataclass(frozen=True)
class Pilot:
    """The one-set SENSE solution for the centre of k-space. The noise has variance 1 in each sample."""

    kspace: Tensor  # (slice, contrast, coil, 1, y, x)
    mask: Tensor  # boolean (contrast, 1, y, x), on the CPU
    image: Tensor  # (slice, contrast, 1, y, x)
    residual: Tensor  # (slice, contrast, coil, 1, y, x): coil images of the data residual
    density: Tensor  # (1, contrast, 1, 1, 1): the fraction of samples acquired
    penalty: Tensor  # (slice, 1, 1, y, x): the Tikhonov weight

    @classmethod
    def solve(
        cls,
        kspace: Tensor,
        mask: Tensor,
        maps: Tensor,
        background: Tensor,
        make_encoding: EncodingFactory = SenseOperator,
    ) -> Pilot:
        """Return the solution for `kspace` and `mask`, which have the shapes of those fields.

        `maps` is (slice, coil, 1, y, x), and `background` (slice, 1, 1, y, x) runs from 0 to 1.
        """
        encoding = make_encoding(maps[:, None], mask, None)
        penalty = CONSTANTS.tikhonov_weight + CONSTANTS.background_weight * background.square()

        def apply_operator(real_imag: Tensor) -> Tensor:
            image = to_complex(real_imag)
            return to_real_imag(encoding.normal(image) + penalty * image)

        rhs = to_real_imag(encoding.adjoint(kspace))
        preconditioner = 1 / (encoding.normal_diagonal + penalty)[:, :, None]
        image = to_complex(solve_cg(apply_operator, rhs, CONSTANTS.iteration_count, preconditioner=preconditioner))
        residual = to_image(kspace - encoding.forward(image))
        return cls(kspace, mask, image, residual, encoding.normal_diagonal.clamp_min(1e-3), penalty)

    @classmethod
    def solve_multiband(
        cls, kspace: Tensor, mask: Tensor, maps: Tensor, background: Tensor, shifts: Sequence[float]
    ) -> Pilot:
        """Like `solve`, but consecutive slices are the bands of a group, with CAIPI `shifts` and equal `kspace`."""
        band_count, make_encoding = len(shifts), partial(MultibandOperator, shifts)
        maps, background = concatenate_bands(maps, band_count), concatenate_bands(background, band_count)
        extended = extend_lines(kspace[::band_count], band_count), extend_lines(mask, band_count)
        joint = cls.solve(*extended, maps, background, make_encoding)
        residual = make_encoding(maps[:, None], joint.mask).backproject(to_kspace(joint.residual))
        image, residual, penalty = (split_bands(array, band_count) for array in (joint.image, residual, joint.penalty))
        return cls(kspace, mask, image, residual, joint.density, penalty)

    @property
    def tissue_power(self) -> Tensor:
        """The power (slice, contrast, 1, 1, 1) of the bright tissue."""
        return estimate_tissue_power(compute_local_power(self.image))

    @property
    def unexplained_fraction(self) -> Tensor:
        """The energy (slice,) of the residual beyond that of the noise, relative to the energy of the data."""
        # The image absorbs one degree of freedom per pixel.
        noise_energy = max(self.kspace.shape[2] * int(self.mask.sum()) - self.image[0].numel(), 0)
        excess = compute_power(self.residual).flatten(1).sum(1) - noise_energy
        return excess / compute_power(self.kspace).flatten(1).sum(1).clamp_min(1)

    def detect_signal(self) -> Tensor:
        """Return (slice, 1, 1, y, x), rising from 0 to 1 where any contrast has more than noise and aliases."""
        gain = self.density / (self.density + self.penalty)
        artefact_power = gain.square() * (1 / self.density + CONSTANTS.alias_level**2 * self.tissue_power)
        ratio = compute_power(self.image) / artefact_power
        focal = apply_ramp(blur_by_matrices(ratio, CONSTANTS.window_sigma), *CONSTANTS.signal_power_ratios)
        # The cap keeps the wide window from dilating bright tissue.
        capped_ratio = ratio.clamp_max(CONSTANTS.signal_power_ratios[0])
        diffuse = apply_ramp(blur_by_matrices(capped_ratio, CONSTANTS.diffuse_sigma), *CONSTANTS.diffuse_power_ratios)
        return torch.maximum(focal, diffuse).amax(1, keepdim=True)

    def measure_residual(self, maps: Tensor) -> Tensor:
        """Return the magnitude (slice, 1, 1, y, x) of the unexplained signal along `maps` (slice, coil, 1, y, x).

        It is relative to the tissue magnitude, and excludes noise.
        """
        local_power = compute_local_power(compute_inner_product(maps[:, None], self.residual)[:, :, 0])
        excess = (local_power / self.density - CONSTANTS.max_noise_power).clamp_min(0) / self.density
        return (excess.sum(1, keepdim=True) / self.tissue_power.sum(1, keepdim=True).clamp_min(1e-12)).sqrt()


def crop_kspace(kspace: Tensor, mask: Tensor, transform: Tensor, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the samples, in the coils of `transform`, and the mask of a pilot solve on `grid` (y, x).

    `kspace` is (slice, contrast, coil, 1, y, x), `mask` (contrast, 1, y, x) and `transform` (slice, new coil, coil).
    """
    sizes = zip(grid, mask.shape[-2:], strict=True)
    inner_shape = [size if size == full_size else size - 2 * CONSTANTS.margin for size, full_size in sizes]
    mask = crop_or_pad(crop_or_pad(mask, inner_shape), grid)
    return mix_coils(transform, crop_or_pad(kspace, grid)) * upload_tensor(mask, kspace.device)[:, None], mask


def estimate_tissue_power(local_power: Tensor) -> Tensor:
    """Return the power (..., 1, 1, 1) of bright tissue: the mean of `local_power` (..., z, y, x) weighted by itself."""
    return local_power.square().sum(GRID, keepdim=True) / local_power.sum(GRID, keepdim=True).clamp_min(1e-12)


def compute_local_power(image: Tensor) -> Tensor:
    """Return the local mean of the power of `image` (..., z, y, x)."""
    return blur_by_matrices(compute_power(image), CONSTANTS.window_sigma)
