"""The signal model of a single-coil scan: echo position, decay, column noise and outliers."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.data.problem import Problem
from zsdugp.methods.single_coil.column_noise import estimate_column_noise
from zsdugp.methods.single_coil.decay import compute_envelope, estimate_decay_slopes
from zsdugp.methods.single_coil.echo import Echo
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import GRID, mirror_grid, to_image, to_kspace


@dataclass(frozen=True)
class SignalModel:
    """Tensors are (slice, contrast, z, y, x) and centred on the echo, unless a shape is given."""

    problem: Problem  # its encoding includes the decay and the column noise, so its image is the object before decay
    echo: Echo
    kspace: Tensor  # as measured
    measured_mask: Tensor  # 1 for measured samples, and 0 for skipped samples and rejected outliers
    inlier_mask: Tensor  # 0 for outlier candidates, which are kept but may be spikes, and otherwise 1
    noise_variance: Tensor  # (slice, 1, 1, 1, x), of each image column
    decay_slopes: dict[int, Tensor]  # (slice, contrast, 1, 1, 1), by axis
    envelope: Tensor  # the relative signal of each sample after decay
    outlier_count: Tensor  # (slice, contrast, 1, 1, 1), of rejected samples
    signal_power: Tensor  # (slice, contrast, 1, 1, 1), in noise variances: the weight of each slice in pooled estimates

    @classmethod
    def from_problem(cls, problem: Problem) -> SignalModel:
        """Estimate the model from the data of `problem`, which has one coil."""
        kspace, measured_mask = problem.kspace[:, :, 0], problem.encoding.sample_weights[:, :, 0]
        is_candidate, realisation = problem.is_outlier_candidate, problem.noise_realisation
        inlier_mask = torch.ones_like(kspace.real) if is_candidate is None else (~is_candidate).float()
        noise_source = kspace if realisation is None else realisation[:, :, 0] * measured_mask
        noise_variance = estimate_column_noise(noise_source * inlier_mask, problem.mask)
        echo = Echo.from_kspace(kspace * inlier_mask, problem.sampling, is_shared=bool(problem.phase_contrasts))
        kspace, measured_mask, inlier_mask = (
            echo.centre_kspace(array.expand(kspace.shape)) for array in (kspace, measured_mask, inlier_mask)
        )
        # An echo train runs along z or y. A complete readout needs no slope, and phase variation would bias one.
        axes = GRID if any(x.skipped for _, _, x in problem.sampling.extents) else GRID[:2]
        symmetric_band = kspace * inlier_mask * mirror_grid(measured_mask * inlier_mask)
        slopes = estimate_decay_slopes(symmetric_band, echo, noise_variance, axes)
        signal_power = compute_power(symmetric_band) - (symmetric_band != 0) * noise_variance.mean(-1, keepdim=True)
        signal_power = signal_power.mean(GRID, keepdim=True).clamp_min(1e-6)
        if problem.pooled is not None:
            slopes = {axis: problem.pooled.blend_estimate(axis, slope, signal_power) for axis, slope in slopes.items()}
        envelope = echo.centre_kspace(compute_envelope(slopes, echo, kspace))

        # The coil map scales each column to a noise variance of 1.
        maps = noise_variance.rsqrt().expand(-1, 1, *kspace.shape[2:]).to(kspace.dtype)
        whitened_kspace = to_kspace(to_image(kspace, (-1,)) * maps, (-1,)) * measured_mask
        whitened = replace(
            problem,
            kspace=whitened_kspace[:, :, None],
            maps=maps[:, :, None],
            sample_weights=measured_mask * envelope,
            noise_realisation=None,
            is_outlier_candidate=None,
        )
        acquired_count = upload_tensor(problem.mask.sum(GRID, keepdim=True), kspace.device)
        outlier_count = acquired_count - (measured_mask > 0).sum(GRID, keepdim=True)
        return cls(
            whitened,
            echo,
            kspace,
            measured_mask,
            inlier_mask,
            noise_variance,
            slopes,
            envelope,
            outlier_count,
            signal_power,
        )
