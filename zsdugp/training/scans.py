"""Simulated scans of the procedural objects, with imperfect coil maps, signal decay, ghosts and noise.

The ranges of all distributions are empirical.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from zsdugp.networks.features import NetworkInput, blur_planes, compute_phase_factor
from zsdugp.operators.encoding import SenseOperator, to_coil_images
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import PLANE, get_offsets, to_image, to_kspace
from zsdugp.training.masks import draw_line_masks, draw_plane_masks, draw_single_coil_masks
from zsdugp.training.objects import ObjectRenderer, Objects
from zsdugp.training.sampler import Sampler


class BatchSpec(NamedTuple):
    """The dimensions and the sampling pattern of a simulated batch."""

    example_count: int
    shape: tuple[int, int]  # pixels (y, x)
    coil_count: int  # the maximum; an example may use fewer
    contrast_count: int = 1
    set_count: int = 1  # of coil maps; 2 simulates wrap-around
    pattern: Literal["lines", "plane"] = "lines"


class Batch(NamedTuple):
    """Simulated scans and their ground truth."""

    scan: NetworkInput
    truth: Tensor  # complex (example, channel, 1, y, x), in units of the noise
    loss_weights: Tensor  # (example, contrast or 1, 1, y, x): each pixel's weight in the loss


def simulate_batch(spec: BatchSpec, device: torch.device) -> Batch:
    """Draw a batch with the dimensions of `spec` on `device`, from torch's global generator."""
    sampler = Sampler(spec.example_count, spec.shape, device)
    is_single_coil = spec.coil_count == 1
    snr = sampler.draw_log_uniform(2, 70) if is_single_coil else sampler.draw_log_uniform(5, 170)
    objects = ObjectRenderer(spec.example_count, spec.contrast_count, spec.shape, device).draw_objects(snr)
    image = to_image(_apply_sequence(sampler, objects, is_single_coil), PLANE)
    magnitude_sum = image.abs().sum((1, 2, 3), keepdim=True).clamp_min(1e-12)
    level = compute_power(image).sum((1, 2, 3), keepdim=True) / magnitude_sum
    is_empty, variation = sampler.draw_flag(0.015), sampler.draw_flag(0.5) * (spec.contrast_count > 1)
    image = image * (snr * (1 - is_empty) / level.clamp_min(1e-12))
    image = image * sampler.draw_log_uniform(0.3, 1.3, spec.contrast_count) ** variation
    loss_weights = (0.15 + torch.sigmoid(objects.depth + 2) + 2 * objects.lesion_mask)[:, :, None]
    if is_single_coil:
        return Batch(_simulate_single_coil(sampler, image[:, :, None]), image[:, :, None], loss_weights)
    scan, truth = _simulate_coil_array(sampler, spec, image[:, :, None], objects.depth.amax(1, keepdim=True))
    return Batch(scan, truth, loss_weights if spec.set_count == 1 else loss_weights.clamp_min(0.6))


def _apply_sequence(sampler: Sampler, objects: Objects, is_single_coil: bool) -> Tensor:
    """Return k-space (example, contrast, y, x) with asymmetry from decay, eddy currents and chemical shift."""
    uniform, flag = sampler.draw_uniform, sampler.draw_flag
    y, x = (2 * get_offsets(size, sampler.device) / size for size in sampler.shape)
    y, (tissue, fluid, fat) = y[:, None], objects.compartments
    has_decay = flag(0.6 if is_single_coil else 0.3)
    slope = has_decay * uniform(-1, 1) * uniform(0.2, 1.2) * y
    slope_difference = has_decay * uniform(-0.6, 0.6) * uniform() * y
    shift = flag(0.7) * uniform(-2, 2) * math.pi * torch.lerp(x.expand(sampler.shape), y, flag(0.2))
    kspace = tissue * slope.exp() + fluid * (slope * uniform(0, 1) + slope_difference).exp()
    kspace = kspace + fat * torch.polar((slope * uniform(0.5, 1.3) - slope_difference).exp(), shift)
    even_phase = has_decay * uniform(-1, 1) * uniform() ** 2 * y.square()
    rolloff = flag(0.6) * 1.3 * uniform() ** 2 * (y.square() * uniform(0.2, 1) + x.square() * uniform(0.2, 1))
    displacement = flag(0.1) * math.pi * uniform(-1, 1, kspace.shape[1]) * (uniform(-2, 2) * y + uniform(-2, 2) * x)
    return kspace * torch.polar((-rolloff).exp(), even_phase + displacement)


def _acquire_samples(sampler: Sampler, kspace: Tensor, measured: Tensor) -> Tensor:
    """Add ghosts and noise to `kspace` (example, contrast, coil, 1, y, x). The noise level is only roughly 1."""
    line_shape = (*kspace.shape[:2], 1, 1, kspace.shape[-2], 1)
    ghosting = (sampler.draw_flag(0.4) * sampler.draw_log_uniform(0.002, 0.04))[..., None, None]
    kspace = kspace * (1 + ghosting * torch.randn(line_shape, dtype=kspace.dtype, device=kspace.device))
    noise_std = sampler.draw_uniform(0.7, 1.15)[..., None, None]
    return (kspace + noise_std * torch.randn_like(kspace)) * measured[:, :, None, None]


def _simulate_single_coil(sampler: Sampler, image: Tensor) -> NetworkInput:
    """Return the scan of `image`. Its encoding may model a decay, and noisy columns by a coil map below 1."""
    masks = draw_single_coil_masks(sampler, image.shape[1])
    y = 2 * get_offsets(sampler.shape[0], sampler.device)[:, None] / sampler.shape[0]
    sample_weights = masks.measured * (sampler.draw_flag(0.4) * sampler.draw_uniform(-0.9, 0.9) * y).exp()
    profile = sampler.draw_field(sampler.draw_log_uniform(0.7, 20))[:, :, :1]
    amplitude = sampler.draw_flag(0.3) * sampler.draw_uniform(0, 1.5)
    noise_std = 1 + amplitude * (profile - sampler.draw_uniform(0, 2)).relu()
    maps = (1 / noise_std).expand(-1, 1, *sampler.shape).to(image.dtype)[:, :, None, None]
    encoding = _build_encoding(maps, sample_weights)
    zero_filled = encoding.adjoint(_acquire_samples(sampler, encoding.forward(image), masks.measured))
    return NetworkInput(encoding, zero_filled, torch.zeros_like(maps[:, 0].real), masks.skipped[:, :, None])


def _simulate_coil_array(
    sampler: Sampler, spec: BatchSpec, image: Tensor, depth: Tensor
) -> tuple[NetworkInput, Tensor]:
    """Return the scan and its true image, which has a channel for each contrast and set of maps."""
    uniform = sampler.draw_uniform
    coil_count = uniform(4, 1.7 * spec.coil_count).floor().clamp_max(spec.coil_count)
    maps = _draw_maps(sampler, spec.coil_count, coil_count)[:, None, :, None]
    background = torch.sigmoid(-(depth + uniform(2, 16)) / uniform(0.7, 3))[:, :, None]
    coil_images = to_coil_images(image, maps)
    if spec.set_count == 2:
        coil_images, maps, background = _simulate_wrap_around(sampler, image, maps, background)
        image = (coil_images * maps.conj()).sum(2)
    draw_masks = draw_line_masks if spec.pattern == "lines" else draw_plane_masks
    masks = draw_masks(sampler, spec.contrast_count, coil_count)
    encoding = _build_encoding(_perturb_maps(sampler, maps, coil_images[:, :1], background), masks.measured)
    zero_filled = encoding.adjoint(_acquire_samples(sampler, to_kspace(coil_images), masks.measured))
    # A calibration may not locate the background at all.
    background = torch.cat([background[:, :1] * sampler.draw_flag(0.7)[..., None], background[:, 1:]], 1)
    return NetworkInput(encoding, zero_filled, background, masks.skipped[:, :, None]), image


def _build_encoding(maps: Tensor, sample_weights: Tensor) -> SenseOperator:
    """`sample_weights` is (example, contrast, y, x or 1). With it, the mask only gives the shape."""
    mask = torch.ones(sample_weights.shape[1], *maps.shape[-3:], dtype=torch.bool)
    return SenseOperator(maps, mask, sample_weights[:, :, None])


def _draw_maps(sampler: Sampler, max_coil_count: int, coil_count: Tensor) -> Tensor:
    """Return the normalised sensitivities (example, coil, y, x) of loops around the field of view."""
    uniform, count = sampler.draw_uniform, max_coil_count
    index = torch.arange(count, device=sampler.device)[:, None, None]
    angle = 2 * math.pi * (index + uniform(-0.35, 0.35, count)) / coil_count + uniform(0, 2 * math.pi)
    distance = uniform(1, 1.6) * uniform(0.92, 1.1, count)
    x = sampler.x / (sampler.x[-1] + sampler.max_offset) + 0.6 * sampler.max_offset * uniform(-1, 1)
    dx, dy = x - distance * angle.cos(), sampler.y - distance * angle.sin()
    magnitude = (dx**2 + dy**2 + uniform(0.2, 0.8, count) ** 2) ** -uniform(0.6, 1.6) * uniform(0.6, 1.4, count)
    azimuth = torch.atan2(dy * angle.cos() - dx * angle.sin(), -dx * angle.cos() - dy * angle.sin())
    slopes = uniform(0.3, 1.6) * (uniform(-1, 1, count) * sampler.x + uniform(-1, 1, count) * sampler.y)
    return _normalise_maps(torch.polar(magnitude * (index < coil_count), azimuth * uniform(0.3, 1.3) + slopes), 1)


def _simulate_wrap_around(
    sampler: Sampler, image: Tensor, maps: Tensor, background: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Wrap the ends of another example's object around. Return coil images, two orthonormal sets and backgrounds."""
    overlap, row = sampler.shape[0] // 4, torch.arange(sampler.shape[0], device=sampler.device)[:, None]
    is_upper = row < sampler.shape[0] // 2
    is_folded = (row < overlap) * sampler.draw_flag(0.55) + (row >= len(row) - overlap) * sampler.draw_flag(0.55)

    def wrap_rows(array: Tensor) -> Tensor:
        return torch.where(is_upper, array.roll(overlap, -2), array.roll(-overlap, -2))

    folded, folded_maps = wrap_rows(image.roll(1, 0)) * is_folded[:, :, None], wrap_rows(maps)
    coil_images = to_coil_images(image, maps) + to_coil_images(folded, folded_maps)
    # As in the calibration, the first set may be rotated toward the low-resolution coil images.
    smooth, smooth_folded = (blur_planes(each, 3.0)[:, :, None] for each in (image, folded))
    primary_weight = smooth.abs() + 1
    folded_weight = smooth_folded * compute_phase_factor(smooth).conj() * sampler.draw_flag(0.6)[..., None, None]
    first = _normalise_maps(primary_weight * maps + folded_weight * folded_maps, 2)
    second = primary_weight * folded_maps - folded_weight.conj() * maps
    second = _normalise_maps(second - first * (first.conj() * second).sum(2, keepdim=True), 2)
    has_overlap = is_folded[:, :, None] * (1 - wrap_rows(background.roll(1, 0)))
    second_background = 1 - (2 * blur_planes(has_overlap, 2.0).real).clamp(0, 1)
    return coil_images, torch.cat([first, second], 1), torch.cat([background * second_background, second_background], 1)


def _perturb_maps(sampler: Sampler, maps: Tensor, coil_images: Tensor, background: Tensor) -> Tensor:
    """Add the errors of a low-resolution calibration to `maps` (example, set, coil, 1, y, x)."""
    uniform, coil_count = sampler.draw_uniform, maps.shape[2]
    sigma = uniform(3, 10).expand(-1, 2 * coil_count, 1, 1)
    error = torch.complex(*sampler.draw_field(sigma).chunk(2, 1))[:, None, :, None] * (maps != 0)
    smooth = blur_planes(coil_images, 2.0)
    power = compute_power(smooth).sum(2, keepdim=True)
    low_signal_weight = (1 + power / (0.01 * power.mean(PLANE, keepdim=True) + 1e-6)).rsqrt()
    amplitude = (0.01 * uniform() ** 2)[..., None, None] * (1 + 5 * low_signal_weight)
    amplitude = amplitude + (0.1 * uniform() ** 2)[..., None, None] * background[:, :, None]
    # Blurred coil images give maps that are biased toward the nearest bright tissue.
    leakage = smooth - (maps * (maps.conj() * smooth).sum(2, keepdim=True)).sum(1, keepdim=True)
    projection = (maps[:, :1].conj() * smooth).sum(2, keepdim=True)
    leakage = leakage * projection.conj() / (power + 1) * (0.6 * uniform() ** 2)[..., None, None]
    return _normalise_maps(maps + amplitude * error + leakage, 2)


def _normalise_maps(maps: Tensor, coil_axis: int) -> Tensor:
    return maps * compute_power(maps).sum(coil_axis, keepdim=True).clamp_min(1e-20).rsqrt()
