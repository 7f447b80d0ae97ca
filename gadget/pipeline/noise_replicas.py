"""The noise of an image, from pseudo-replicas (Robson et al., Magn Reson Med 2008; 60:895).

The methods are nonlinear, and denoise a noisier scan more. The added noise is therefore weaker than the scan's, and its
effect is scaled up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gadget.assembly.assembler import AssembledFrame
from gadget.assembly.frames import Frame, FrameKey
from gadget.pipeline.request import ScanRequest
from gadget.pipeline.solving import solve_frames
from gadget.sinks.reconstructed_image import ReconstructedImage
from zsdugp.backend.context import SolveContext
from zsdugp.calibration.noise import estimate_noise_covariance
from zsdugp.calibration.prewhitening import compute_covariance, compute_mean_variance
from zsdugp.operators.filters import blur_image, compute_power
from zsdugp.operators.fourier import to_image


@dataclass(frozen=True)
class ReplicaConstants:
    """Empirical. `benchmarks/noise_map.py` measures their effect."""

    counts: dict[str, int] = field(default_factory=lambda: {"fast": 8, "balanced": 16, "best": 32})  # by preset
    min_count: int = 4  # solved even after the deadline
    amplitude: float = 0.5  # of the added noise, relative to the scan's
    pooled_count: float = 150  # replicas times pixels that a Gaussian filter pools for each variance
    covariance_line_count: int = 512  # the outermost readouts, in which the coil covariance is measured
    # At a high SNR, signal inflates the noise level that a solve measures without a noise scan. This fraction of the
    # image columns, the weakest, replaces that level if it has less than the given fraction of its variance.
    empty_column_fraction: float = 0.05
    max_empty_variance: float = 0.6


CONSTANTS = ReplicaConstants()


class _NoiseSource:
    """Adds white noise with a frame's coil covariance to its measured samples."""

    def __init__(self, images: Sequence[ReconstructedImage], seed: int) -> None:
        self._noise_stds = {image.frame.key: image.noise_std for image in images}
        self._colourings: dict[FrameKey, Tensor] = {}
        self._generator = torch.Generator().manual_seed(seed)

    def add_noise(self, item: AssembledFrame) -> AssembledFrame:
        lines, key = item.lines, item.frame.slice_keys[0]  # simultaneous slices share their noise level
        if not (noise_std := self._noise_stds[key]):  # an empty slice
            return item
        if key not in self._colourings:
            self._colourings[key] = CONSTANTS.amplitude * noise_std * _estimate_colouring(item, noise_std)
        noise = self._colourings[key] @ torch.randn(lines.samples.shape, dtype=torch.cfloat, generator=self._generator)
        return replace(item, lines=replace(lines, samples=noise.mul_(lines.is_measured[:, None]).add_(lines.samples)))


def _estimate_colouring(item: AssembledFrame, noise_std: float) -> Tensor:
    """Return the Cholesky factor (coil, coil) of the noise covariance of `item`, in units of `noise_std`."""
    lines = item.lines
    rows = lines.positions[:, 1:].square().sum(1).argsort(stable=True)[-CONSTANTS.covariance_line_count :]
    rows = rows[lines.positions[rows, 2].argsort(stable=True)]
    kspace = (lines.samples[rows] / noise_std).transpose(0, 1)[None, None, :, None]
    noise = None if item.noise is None else item.noise[None] / noise_std
    mask = lines.is_measured[None, None, rows]
    if noise is None:
        background = compute_covariance(_extract_empty_columns(kspace[0, 0, :, 0], mask[0, 0]))
        if 0 < (variance := compute_mean_variance(background)) < CONSTANTS.max_empty_variance:
            return torch.linalg.cholesky(background + 1e-3 * variance * torch.eye(len(background)))
    covariance = estimate_noise_covariance(kspace, mask, noise, torch.ones(1))[0]
    return torch.linalg.cholesky(covariance / compute_mean_variance(covariance))


def _extract_empty_columns(readouts: Tensor, mask: Tensor) -> Tensor:
    """Return samples (coil, sample) of the weakest columns of `readouts` (coil, line, x), with `mask` (line, x).

    A Hann window suppresses ringing. Even lines select the columns of odd lines and vice versa, which avoids a bias.
    """
    window = torch.sin(torch.pi * mask.cumsum(-1) / (mask.sum(-1, keepdim=True) + 1)).square() * mask
    profiles = to_image(readouts * window / window.square().mean(-1, keepdim=True).sqrt().clamp_min(1e-6), (-1,))
    halves, count = (profiles[:, ::2], profiles[:, 1::2]), math.ceil(CONSTANTS.empty_column_fraction * mask.shape[1])
    columns = [compute_power(half).sum((0, 1)).topk(count, largest=False).indices for half in reversed(halves)]
    return torch.cat([half[..., indices].flatten(1) for half, indices in zip(halves, columns, strict=True)], 1)


def estimate_noise_maps(
    frames: list[Frame], images: Sequence[ReconstructedImage], request: ScanRequest, context: SolveContext
) -> list[ReconstructedImage]:
    """Return the standard deviation of the magnitude of each of `images`, in their units.

    Args:
        frames: one batch.
        images: its contrasts from `solve_frames`.
        request: the one that gave `images`, with their fitted network.
        context: its deadline reduces the number of replicas.
    """
    source, max_count = _NoiseSource(images, request.settings.seed), CONSTANTS.counts[request.settings.preset]
    magnitudes = torch.stack([torch.from_numpy(image.pixels).abs() for image in images])
    scale = float(magnitudes.max()) or 1  # squares of raw units can leave the range of float32
    total, square_total, count = torch.zeros_like(magnitudes), torch.zeros_like(magnitudes), 0
    for replica_context in context.split_sequential([1] * max_count):
        if count >= CONSTANTS.min_count and context.deadline.remaining_seconds < 0:
            break
        replicas = solve_frames(frames, request, replica_context, perturb=source.add_noise)
        change = (torch.stack([torch.from_numpy(image.pixels).abs() for image in replicas]) - magnitudes) / scale
        total, square_total, count = total + change, square_total + change.square(), count + 1
    variance = (square_total - total.square() / count).clamp_min(0) / (count - 1)
    # A Gaussian filter pools (2 sqrt(pi) sigma) ** axis_count pixels.
    axis_count = 3 if frames[0].is_volume else 2
    sigma = (CONSTANTS.pooled_count / (count - 1)) ** (1 / axis_count) / (2 * math.sqrt(math.pi))
    stds = blur_image(variance, sigma).sqrt() * (scale / CONSTANTS.amplitude)
    return [
        replace(image, pixels=std.numpy(), extra_name="noise", is_shortened=image.is_shortened or count < max_count)
        for image, std in zip(images, stds, strict=True)
    ]
