"""The input features of the cascades: the current image, its data residual and a description of the sampling."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zsdugp.networks.cascade import TOTAL_STRIDE, gather_planes
from zsdugp.networks.neighbours import find_neighbours, predict_detail
from zsdugp.networks.region import WHOLE_PLANE, Region
from zsdugp.operators.encoding import EncodingOperator, get_background_weight
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import GRID, PLANE, get_offsets


@dataclass(frozen=True)
class FeatureConstants:
    """Empirical values, with which the shipped weights were trained. Sigmas are Gaussian widths in pixels."""

    coil_phase_sigma: float = 3.0  # of the coil images, for the initial phase estimate
    phase_sigma: float = 2.5  # of the phase update in each cascade
    detail_sigma: float = 1.5  # of the high-pass filter
    level_sigma: float = 8.0  # of the local intensity
    relative_error: float = 0.05  # a pixel's expected error is the noise plus this fraction of the local intensity
    min_plane_size: int = 24  # pixels; smaller planes are tiled, so that zero padding does not dominate


CONSTANTS = FeatureConstants()


@dataclass(frozen=True)
class NetworkInput:
    """A whitened scan whose most undersampled axis is y. Images are (slice, channel, z, y, x)."""

    encoding: EncodingOperator
    zero_filled: Tensor  # complex image: the adjoint applied to the samples
    background_mask: Tensor  # (slice, set, z, y, x): 0 in the object, 1 where calibration found no signal
    skipped: Tensor  # (slice or 1, contrast, z, y, x or 1): 1 outside the partial Fourier window, else 0

    @cached_property
    def background_weight(self) -> Tensor:
        return get_background_weight(self.background_mask, self.skipped.shape[1])


class FeatureExtractor:
    """The scales and features that all cascades share, as (plane, y, x) with a plane for each slice, channel and z."""

    def __init__(self, scan: NetworkInput, image: Tensor, region: Region = WHOLE_PLANE) -> None:
        """`image` (slice, channel, z, y, x) is an initial estimate of `scan`, which sets the intensity scale and phase.

        The features cover only `region`.
        """
        maps = scan.encoding.maps
        channels = image.unflatten(1, (-1, maps.shape[1]))
        self._shape, self._skipped = channels.shape, torch.fft.ifftshift(scan.skipped, GRID)[:, :, None]
        self._region = region
        self.neighbours = find_neighbours(channels.shape[:4], image.device)

        # Coil images are smooth even where the phase of the maps is not.
        coil_images = blur_planes(maps[:, None] * channels[:, :, :, None], CONSTANTS.coil_phase_sigma)
        self._base_phase = compute_phase_factor((coil_images * maps[:, None].conj()).sum(3)).flatten(0, 3)

        energy = compute_power(channels).sum(2, keepdim=True)
        snr = energy.sum(GRID, keepdim=True) / energy.sqrt().sum(GRID, keepdim=True).clamp_min(1e-6)
        level = (blur_planes(energy, CONSTANTS.level_sigma).real.clamp_min(0) + 0.02 * snr.square() + 4).sqrt()
        self.error_scale = 1 + CONSTANTS.relative_error * self._to_planes(level)
        self._level, self._inverse_error = map(self._select_region, (self._to_planes(level), 1 / self.error_scale))
        weights = self._pad_planes(self._level)[:, None, ::2, ::2].square()
        self.pooling_weights = weights / weights.sum(PLANE, keepdim=True)

        # Conjugation mirrors k-space, so with this sign on imaginary parts the same side always appears skipped.
        row_moment = _measure_moment(scan.skipped, -2)
        sign = torch.where(row_moment < 0, -1.0, 1.0)
        self.imaginary_sign = self._to_scalars(sign)[:, None, None]
        self.condition = self._describe_sampling(scan, sign, snr)
        coil_norm = compute_power(maps).sum(2).sqrt()
        constants = (scan.background_mask[:, None], 2 - 2 * coil_norm[:, None], 0.5 * level.log() - 1.5)
        self._static_features = [self._select_region(self._to_planes(constant)) for constant in constants]

    def estimate_phase(self, image: Tensor) -> Tensor:
        """Return the smooth phase factor of the complex `image` (plane, y, x)."""
        blurred = blur_planes(image.detach() * self._base_phase.conj(), CONSTANTS.phase_sigma)
        return self._base_phase * compute_phase_factor(blurred)

    def extract_features(self, image: Tensor, residual: Tensor, phase: Tensor) -> Tensor:
        """Return (plane, FEATURE_COUNT, padded y, padded x) for `image`, its `residual` A^H (y - A x) and `phase`."""
        axes = GRID if self._shape[3] > 1 else PLANE
        kspace = torch.fft.fftn(image.reshape(self._shape), dim=axes) * self._skipped
        extrapolated = torch.fft.ifftn(kspace, dim=axes).flatten(0, 3)
        image, residual, phase, extrapolated = map(self._select_region, (image, residual, phase, extrapolated))
        conjugate, inverse_error = phase.conj().resolve_conj(), self._inverse_error
        demodulated = image * conjugate
        detail = (demodulated - blur_planes(demodulated, CONSTANTS.detail_sigma)) * (0.5 * inverse_error)
        if self.neighbours.shape[1]:
            predicted = predict_detail(self._pad_planes(detail), self.neighbours)
            innovation = 2 * (self._crop_planes(predicted) - detail)
        else:
            innovation = torch.zeros_like(detail)
        signals = [
            demodulated * (2 / self._level),
            detail,
            extrapolated * conjugate * inverse_error,
            residual * conjugate,
            innovation,
        ]
        # A phase slope shifts the local echo, toward the skipped side or away from it.
        slopes = [3 * (phase.roll(-1, axis) * conjugate).imag for axis in PLANE]
        imaginary = [*(signal.imag for signal in signals), demodulated.imag * inverse_error, *slopes]
        real = [*(signal.real for signal in signals), *self._static_features]
        features = torch.cat([torch.stack(real, 1), torch.stack(imaginary, 1) * self.imaginary_sign[:, None]], 1)
        # Large values grow only as their square root, which keeps unusual scans within the range of the training.
        features = features * (1 + features.square()).sqrt().rsqrt()
        return self._pad_planes(features).contiguous(memory_format=torch.channels_last)

    def expand_output(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return a cascade's `output` (plane, 4, padded y, padded x) on the image grid, and the region mask (y, x)."""
        expanded, mask = output.new_zeros(*output.shape[:2], *self._shape[-2:]), output.new_zeros(self._shape[-2:])
        self._select_region(expanded).copy_(self._crop_planes(output))
        self._select_region(mask).fill_(1)
        return expanded, mask

    def _select_region(self, planes: Tensor) -> Tensor:
        return planes[(..., *self._region)]

    def _pad_planes(self, planes: Tensor) -> Tensor:
        """Extend `planes` (..., y, x) periodically to the size that the cascades need."""
        for axis in PLANE:
            size = planes.shape[axis]
            padded_size = max(size + -size % TOTAL_STRIDE, CONSTANTS.min_plane_size)
            if padded_size > size:
                tile_count, remainder = divmod(padded_size, size)
                planes = torch.cat([planes] * tile_count + [planes.narrow(axis, 0, remainder)], axis)
        return planes

    def _crop_planes(self, planes: Tensor) -> Tensor:
        """Crop padded `planes` (..., y, x) to the size of the region."""
        return planes[..., : self._level.shape[-2], : self._level.shape[-1]]

    def _to_planes(self, array: Tensor) -> Tensor:
        return array.expand(self._shape).flatten(0, 3)

    def _to_scalars(self, values: Tensor) -> Tensor:
        """Return (plane,) from values (slice or 1, contrast or 1, ...) that hold for whole contrasts."""
        return values.reshape(*values.shape[:2], 1, 1).expand(self._shape[:4]).flatten()

    def _describe_sampling(self, scan: NetworkInput, sign: Tensor, snr: Tensor) -> Tensor:
        """Return (plane, CONDITION_COUNT), with each value of the order of 1."""
        sample_weights, skipped = scan.encoding.sample_weights[:, :, 0], scan.skipped
        measured, skipped_fraction = (sample_weights > 0).float(), skipped.mean(GRID)
        density = measured.mean(GRID).clamp_min(1e-3)
        y, x = (torch.exp(-0.5 * (get_offsets(size, skipped.device) / 4) ** 2) for size in measured.shape[-2:])
        window = y[:, None] * x
        ones = torch.ones_like(density)
        values = [
            snr.clamp(1, 300).log() - 3,
            6 * skipped_fraction - 1.5,
            sign * _measure_moment(skipped, -2),
            sign * _measure_moment(skipped, -1),
            ((1 - skipped_fraction) / density).log(),
            2 * (measured * window).mean(GRID) / window.mean() - 1,
            4 * (measured - measured.roll(1, -1)).abs().mean(GRID),
            (sample_weights.square().mean(GRID).clamp_min(1e-4) / density).log(),
            ones * (scan.encoding.maps.shape[2] == 1),
            ones * math.sqrt(self.neighbours.shape[1] / 2),
        ]
        set_index = torch.arange(self._shape[2], device=skipped.device)[:, None].expand(self._shape[:4]).flatten()
        return torch.stack([*map(self._to_scalars, values), set_index.float(), self._measure_overlap(skipped)], 1)

    def _measure_overlap(self, skipped: Tensor) -> Tensor:
        """Return (plane,): the fraction of each plane's skipped samples that its neighbours measured, times 2."""
        masks = skipped.mean(2)[:, :, None, None, ::4, ::4].flatten(-2).expand(*self._shape[:4], -1).flatten(0, 3)
        neighbour_masks = gather_planes(masks, self.neighbours).mean(1) if self.neighbours.shape[1] else masks
        return 2 * (masks * (masks - neighbour_masks)).sum(1) / masks.sum(1).clamp_min(1)


def blur_planes(planes: Tensor, sigma: float) -> Tensor:
    """Return the complex periodic Gaussian blur of `planes` (..., y, x), with `sigma` in pixels."""
    rows, columns = (
        torch.exp(-2 * (math.pi * sigma * torch.fft.fftfreq(size, device=planes.device)) ** 2)
        for size in planes.shape[-2:]
    )
    return torch.fft.ifft2(torch.fft.fft2(planes) * (rows[:, None] * columns))


def compute_phase_factor(image: Tensor) -> Tensor:
    """Return `image / |image|` for an image in units of the noise, and 1 where it is zero."""
    shifted = image + 1e-9
    return shifted * compute_power(shifted).clamp_min(1e-30).rsqrt()


def _measure_moment(skipped: Tensor, axis: int) -> Tensor:
    """Return (slice, contrast): the signed extent of the skipped region along `axis`, about 1 for 5/8."""
    size = skipped.shape[axis]
    position = torch.linspace(-4, 4, size, device=skipped.device) * (size > 1)
    return (skipped.movedim(axis, -1) * position).mean(GRID)
