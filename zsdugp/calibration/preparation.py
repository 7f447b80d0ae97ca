"""Conversion of a batch of slices to a `Problem`: outlier rejection, prewhitening, compression and coil maps."""

from __future__ import annotations

import torch

from zsdugp.calibration.maps import estimate_maps
from zsdugp.calibration.noise import estimate_noise_covariance
from zsdugp.calibration.outliers import find_outliers
from zsdugp.calibration.output_mapping import OutputMapping
from zsdugp.calibration.prewhitening import compute_mean_variance, compute_whitening_matrix
from zsdugp.config.qalas_protocol import POSITIVE_TRAINS, TRAIN_COUNT
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.problem import Problem
from zsdugp.networks.prior import Prior
from zsdugp.operators.coils import compute_compression_matrix, compute_gram_matrix, compute_rss, mix_coils
from zsdugp.operators.filters import resample_image
from zsdugp.operators.fourier import GRID, crop_or_pad, get_spatial_axes
from zsdugp.operators.sampling import Sampling

# Noise-free data are treated as having this peak SNR, since every weight is relative to the noise. Empirical.
_MAX_SNR = 2000


def calibrate_batch(
    batch: KSpace, settings: Settings, shape: list[int], prior: Prior | None
) -> tuple[Problem, OutputMapping]:
    """Return the problem that a method solves, and the mapping of its solution to the output.

    Args:
        batch: the result of `normalise_kspace`, for slices that share their masks and are on their device.
        settings: give the method, `max_coils`, `smoothing` and the QALAS protocol.
        shape: (z, y, x) of the output images.
        prior: saved network weights to start from.
    """
    sampling = Sampling(batch.mask[0]).within_band
    mask, band, max_coils = sampling.mask, sampling.mask.shape[-3:], settings.max_coils
    kspace, sample_weights, is_outlier_candidate = crop_or_pad(batch.samples, band), None, None
    if settings.method_record.is_self_tuned and kspace.shape[2] == 1:
        is_inlier, is_outlier_candidate = find_outliers(kspace[:, :, 0], mask)
        kspace, sample_weights = kspace * is_inlier[:, :, None], is_inlier.float()

    peak = compute_rss(torch.fft.ifftn(kspace, dim=get_spatial_axes(band), norm="ortho")).flatten(1).amax(1)
    min_variance = (peak / _MAX_SNR).square().clamp_min(1e-20)
    covariance = estimate_noise_covariance(kspace, mask, batch.noise, min_variance)
    transform = compute_whitening_matrix(covariance)
    if kspace.shape[2] > max_coils:
        whitened_gram = transform @ compute_gram_matrix(kspace) @ transform.mH
        transform = compute_compression_matrix(whitened_gram, max_coils) @ transform
    inverse = covariance @ transform.mH  # back to the physical coils

    # Every weight is relative to the noise, so `smoothing` acts as a factor on the noise level.
    smoothing = settings.smoothing if settings.method_record.is_self_tuned else 1
    if batch.maps is None:
        maps, background_mask = estimate_maps(batch, sampling, transform)
        assert batch.phase_coil is not None  # `normalise_kspace` has set it
        phase_maps = mix_coils(batch.phase_coil @ inverse, maps)
        # The triangular factor gives the physical coils' root sum of squares from the compressed coil count.
        output_transform = torch.linalg.qr(inverse, mode="r").R * smoothing
        output_maps = mix_coils(output_transform, maps)
    else:
        maps = mix_coils(transform, resample_image(batch.maps, band))[:, None]
        norm = compute_rss(maps)[:, :, None]
        is_empty = norm <= 1e-6 * norm.amax(GRID, keepdim=True)
        output_maps = torch.where(is_empty, 0, 1 / norm)
        maps, background_mask = maps * output_maps, is_empty[:, 0].float()
        output_transform, output_maps = None, output_maps * smoothing
        phase_maps = torch.ones_like(maps[:, :, :1])

    transform = transform / smoothing
    noise_realisation = None
    if batch.noise_realisation is not None:
        noise_realisation = mix_coils(transform, crop_or_pad(batch.noise_realisation, band))
    # If a contrast has no samples in these slices, the others are not a QALAS cycle, and get no shared phase.
    phase_contrasts = POSITIVE_TRAINS if settings.qalas_protocol and len(mask) == TRAIN_COUNT else ()
    problem = Problem(
        kspace=mix_coils(transform, kspace),
        mask=mask,
        maps=maps,
        background_mask=background_mask,
        sample_weights=sample_weights,
        noise_realisation=noise_realisation,
        is_outlier_candidate=is_outlier_candidate,
        phase_contrasts=phase_contrasts,
        prior=prior,
        pooled=batch.pooled,
        # On a GPU, the eigenvectors of each column would cost more than they save.
        compresses_coils=settings.method_record.is_self_tuned and kspace.shape[2] > 1 and kspace.is_cpu,
    )
    noise_std = compute_mean_variance(covariance).sqrt()
    return problem, OutputMapping(
        output_maps, phase_maps, shape, noise_std, output_transform, inverse * smoothing, transform
    )
