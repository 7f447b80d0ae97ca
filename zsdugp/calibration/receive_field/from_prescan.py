"""A receive field from a prescan that both the array and the body coil received."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import max_pool3d

from zsdugp.calibration.receive_field.voxels import Volume
from zsdugp.errors import InputError
from zsdugp.operators.filters import blur_by_matrices
from zsdugp.operators.fourier import crop_or_pad, get_offsets, to_image


@dataclass(frozen=True)
class PrescanConstants:
    """Empirical, from simulated prescans."""

    # The object exceeds this multiple of the 10th percentile of the body coil's image, within these fractions of
    # its 99th percentile.
    background_ratio: float = 3
    threshold_limits: tuple[float, float] = (0.08, 0.3)
    # Gaussian filters of the ratio, in voxels. Each fills in where the one before has less than the weight fraction.
    sigmas: tuple[float, ...] = (0.7, 2, 6)
    weight_fraction: float = 0.01
    max_field: float = 20  # relative to the median in the object, and likewise its inverse


CONSTANTS = PrescanConstants()


def reconstruct_prescan(kspace: Tensor) -> Tensor:
    """Return the magnitude (z, y, x) of centred `kspace` (coil, z, y, x), apodised and on a grid twice as fine."""
    shape = kspace.shape[1:]
    offsets = torch.meshgrid([get_offsets(size) / ((size + 1) // 2) for size in shape], indexing="ij")
    window = torch.cos(torch.pi / 2 * torch.stack(offsets).norm(dim=0).clamp_max(1))
    fine_shape = [2 * size if size > 1 else 1 for size in shape]
    scale = kspace.abs().max().clamp_min(1e-30)  # squares of raw units can leave the range of float32
    powers = (to_image(crop_or_pad(coil * (window / scale), fine_shape)).abs().square() for coil in kspace)
    return sum(powers, torch.zeros(fine_shape)).sqrt() * scale


def estimate_prescan_fields(
    array_images: Sequence[Volume], body_images: Sequence[Volume]
) -> tuple[list[Volume], list[Volume]]:
    """Return the logarithm of each slice's receive field, with a median of 0 in the object, and its dilated masks.

    `array_images` and `body_images` hold the magnitudes from `reconstruct_prescan`, one for each slice.

    Raises:
        InputError: they have no signal.
    """
    values = torch.cat([image.values.flatten() for image in body_images])
    background, peak = (values.kthvalue(math.ceil(fraction * len(values))).values for fraction in (0.1, 0.99))
    low, high = CONSTANTS.threshold_limits
    threshold = torch.clamp(CONSTANTS.background_ratio * background, low * peak, high * peak)
    pairs = list(zip(array_images, body_images, strict=True))
    masks = [(body.values > threshold) & (array.values > 0) for array, body in pairs]
    ratios = [array.values.log() - body.values.log() for array, body in pairs]
    if not len(object_ratios := torch.cat([ratio[mask] for ratio, mask in zip(ratios, masks, strict=True)])):
        raise InputError("it has no signal")
    fields, objects, median = [], [], object_ratios.median()
    for body, ratio, mask in zip(body_images, ratios, masks, strict=True):
        weights = mask * (body.values / peak).clamp_max(1).square()
        fields.append(replace(body, values=_smooth_ratio(torch.where(mask, ratio - median, 0), weights)))
        objects.append(replace(body, values=max_pool3d(mask[None].float(), 3, stride=1, padding=1)[0]))
    return fields, objects


def _smooth_ratio(ratio: Tensor, weights: Tensor) -> Tensor:
    """Return the local weighted mean (z, y, x) of the log `ratio`, extrapolated to where `weights` are 0."""
    padded_shape = [size * 3 // 2 for size in ratio.shape]  # the filters are periodic
    sums, fraction = crop_or_pad(torch.stack([weights * ratio, weights]), padded_shape), CONSTANTS.weight_fraction
    filtered = [fraction**index * blur_by_matrices(sums, sigma) for index, sigma in enumerate(CONSTANTS.sigmas)]
    total, weight = crop_or_pad(torch.stack(filtered).sum(0), ratio.shape)
    limit = math.log(CONSTANTS.max_field)
    return (total / (weight + fraction ** (len(filtered) + 1))).clamp(-limit, limit)
