"""Training examples for the zero-shot fit: simulated scans of the first estimate, whose truth is known.

A scan resolves along its readout the detail that it lacks along its phase encoding, so the estimate is transposed.
Downscaling it along y first moves measured detail into the skipped band.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.networks.features import NetworkInput
from zsdugp.operators.encoding import EncodingFactory, SenseOperator, to_coil_images
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import GRID, get_offsets, interpolate_image
from zsdugp.operators.multiband import MultibandOperator, concatenate_bands, split_bands

# Empirical. Above this ratio of gradient power along y to that along x, as with thick partitions, the transposed
# estimate would be too smooth.
_MAX_DETAIL_RATIO = 1.8
# Empirical. The plane and column counts of an example, by axis, where the sampling allows a smaller FOV.
_BAND_SIZES = {-3: 5, -1: 24}


class Anatomy(NamedTuple):
    """The ground truth of one slice, or of the bands of one multiband group, on any grid."""

    image: Tensor  # (band, channel, z, y, x)
    maps: Tensor  # (band, set, coil, z, y, x)
    background_mask: Tensor  # (band, set, z, y, x)


def transform_anatomy(scan: NetworkInput, image: Tensor, downscale_factor: float) -> Anatomy:
    """Return `image` (1, channel, z, y, x) and the maps of `scan`, transposed after `downscale_factor` along y."""
    band_count = len(scan.encoding.shifts) if isinstance(scan.encoding, MultibandOperator) else 1
    image, maps, background_mask = (
        split_bands(array, band_count) for array in (image, scan.encoding.maps, scan.background_mask)
    )
    size = image.shape[-2]
    row_count = max(round(size / downscale_factor), 1)
    rows = _find_nearest_indices(size, row_count, image.device)
    anatomy = Anatomy(image, maps.index_select(-2, rows), background_mask.index_select(-2, rows))
    if row_count < size:
        # Only coil images are band-limited, and each set of maps has its own.
        shape, channels = anatomy.maps.shape[-3:], []
        for index, channel in enumerate(image.unflatten(1, (-1, maps.shape[1])).unbind(2)):
            new_maps = anatomy.maps[:, index, None]
            coil_images = interpolate_image(to_coil_images(channel, maps[:, index, None]), shape)
            channels.append((coil_images * new_maps.conj()).sum(2) / compute_power(new_maps).sum(2).clamp_min(1e-6))
        anatomy = anatomy._replace(image=torch.stack(channels, 2).flatten(1, 2) * math.sqrt(row_count / size))
    y_detail, x_detail = (anatomy.image.abs().diff(dim=axis).square().mean() for axis in (-2, -1))
    if y_detail > _MAX_DETAIL_RATIO * x_detail:
        return anatomy
    # The map of a single coil describes the noise of its columns, which are not transposed with the object.
    transposed = Anatomy(*(array.mT for array in anatomy))
    return transposed if maps.shape[2] > 1 else transposed._replace(maps=torch.ones_like(transposed.maps))


class ExampleSimulator:
    """Simulates small scans with the sampling of `scan`. Only its construction reads tensor values."""

    def __init__(self, scan: NetworkInput) -> None:
        sample_weights, skipped = scan.encoding.sample_weights[:, :, 0].expand_as(scan.skipped), scan.skipped
        for axis, band_size in _BAND_SIZES.items():
            # Where an axis has no aliases, a band across it is a valid smaller scan.
            size, is_measured = sample_weights.shape[axis], sample_weights > 0
            if scan.encoding.maps.shape[2] == 1 or (is_measured.any(axis, True) & (skipped == 0) == is_measured).all():
                samples = _find_nearest_indices(size, min(size, band_size), sample_weights.device)
                sample_weights, skipped = (array.index_select(axis, samples) for array in (sample_weights, skipped))
        self._mask, self._skipped = torch.ones(sample_weights.shape[1:], dtype=torch.bool), skipped
        is_constant_along_x = (sample_weights == sample_weights[..., :1]).all()
        self._sample_weights = sample_weights[..., :1] if is_constant_along_x else sample_weights
        self._make_encoding: EncodingFactory = SenseOperator
        if isinstance(scan.encoding, MultibandOperator):
            self._make_encoding = partial(MultibandOperator, scan.encoding.shifts)

    def simulate_example(self, anatomy: Anatomy, generator: torch.Generator) -> tuple[Tensor, NetworkInput]:
        """Return a random part of `anatomy`, drawn by `generator`, and its simulated scan."""
        band_count = len(anatomy.image)
        for axis in GRID:
            count = self._mask.shape[axis] // (band_count if axis == -2 else 1)
            indices = _draw_indices(anatomy.image, axis, count, generator)
            anatomy = Anatomy(*(array.index_select(axis, indices) for array in anatomy))
        anatomy = Anatomy(*(concatenate_bands(array, band_count) for array in anatomy))
        encoding = self._make_encoding(anatomy.maps, self._mask, self._sample_weights)
        kspace = encoding.forward(anatomy.image)
        noise = upload_tensor(torch.randn(kspace.shape, generator=generator, dtype=kspace.dtype), kspace.device)
        zero_filled = encoding.adjoint(kspace + noise)
        return anatomy.image, NetworkInput(encoding, zero_filled, anatomy.background_mask, self._skipped)


def _find_nearest_indices(size: int, count: int, device: torch.device) -> Tensor:
    """Return the indices (count,) that resample a centred axis of `size` entries."""
    return ((get_offsets(count, device) * (size / count)).round().long() + size // 2).clamp(0, size - 1)


def _draw_indices(image: Tensor, axis: int, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` consecutive indices along `axis` in either direction, around a bright part of `image`."""
    size = image.shape[axis]
    position, direction = torch.rand(2, generator=generator).tolist()
    centre: Tensor | int = size // 2
    if size > count:
        cumulative = compute_power(image).movedim(axis, 0).flatten(1).sum(1).cumsum(0)
        centre = (cumulative < position * cumulative[-1]).sum().clamp(count // 2, size - (count + 1) // 2)
    return (centre + get_offsets(count, image.device) * (1 if direction < 0.5 else -1)) % size
