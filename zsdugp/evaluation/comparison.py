"""Undersample a fully sampled slice, reconstruct it with several methods, and score each."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.result import Result
from zsdugp.errors import InputError
from zsdugp.evaluation.metrics import Metrics, compute_metrics, compute_skipped_nrmse, find_object_mask
from zsdugp.operators.extent import Extent
from zsdugp.operators.fourier import crop_or_pad
from zsdugp.operators.sampling import Sampling
from zsdugp.reconstruction import reconstruct
from zsdugp.simulation.patterns import Pattern


@dataclass(frozen=True)
class Trial:
    """The image, the errors and the wall time of one method."""

    method: str
    image: np.ndarray  # complex (contrast, y, x)
    metrics: Metrics
    skipped_nrmse: float  # complex, on the lines that partial Fourier omits
    seconds: float


@dataclass(frozen=True)
class Comparison:
    """The results of several methods on the same undersampled data."""

    reference: np.ndarray  # complex (contrast, y, x)
    measured: np.ndarray  # the undersampled k-space (contrast, coil, y, x)
    trials: list[Trial]
    reference_noise: float  # the reference's noise, as a fraction of its RMS signal in the object


def compare_methods(
    kspace: np.ndarray,
    pattern: Pattern,
    methods: Sequence[str],
    settings: Settings,
    context: SolveContext,
    noise: np.ndarray | None = None,
    clean_kspace: np.ndarray | None = None,
) -> Comparison:
    """Return the errors of each method on a retrospectively undersampled slice.

    Args:
        kspace: fully sampled (contrast, coil, y, x).
        pattern: the lines to keep along y.
        methods: names from the method registry.
        settings: for every reconstruction; `method`, `matrix` and `acquired_fraction` are overridden.
        context: the progress of all methods together.
        noise: a noise scan (coil, sample).
        clean_kspace: `kspace` without noise. If given, the reference image is made from it.
    """
    kspace = _crop_to_acquired_matrix(kspace)
    line_count = kspace.shape[-2]
    measured = kspace * pattern.embedded_lines(line_count)[:, None]
    # A common calibration gives every image the reference's coil phase, which the complex errors require.
    calibration = (measured[0] * pattern.get_central_lines(line_count)[:, None])[:, None]

    def reconstruct_slice(samples: np.ndarray, method: str, method_context: SolveContext) -> Result[np.ndarray]:
        method_settings = settings.replace(method=method, matrix="auto", acquired_fraction=1)
        return reconstruct(
            samples[:, :, None], calibration=calibration, noise=noise, settings=method_settings, context=method_context
        )

    fully_sampled = reconstruct_slice(kspace if clean_kspace is None else clean_kspace, "zero-fill", SolveContext())
    reference, window = fully_sampled.image[:, 0], Extent.from_mask(pattern.embedded_lines(line_count)).covered
    signal = reference[find_object_mask(reference)].astype(complex)
    relative_noise = float(fully_sampled.noise_std * signal.size**0.5 / np.linalg.norm(signal))
    trials = []
    for method, method_context in zip(methods, context.split_sequential([1] * len(methods)), strict=True):
        start_time = time.perf_counter()
        image = reconstruct_slice(measured, method, method_context).image[:, 0]
        seconds = time.perf_counter() - start_time
        skipped_nrmse = compute_skipped_nrmse(image, reference, window)
        trials.append(Trial(method, image, compute_metrics(image, reference), skipped_nrmse, seconds))
    return Comparison(reference, measured, trials, relative_noise if clean_kspace is None else 0.0)


def _crop_to_acquired_matrix(kspace: np.ndarray) -> np.ndarray:
    """Return the fully sampled `kspace` without zero padding, which would distort the partial Fourier fraction."""
    samples = torch.from_numpy(kspace)
    mask = (samples != 0).any(1, keepdim=True)
    if not mask.flatten(1).any(1).all():
        raise InputError("a contrast of this slice holds only zeros; choose another slice")
    sampling = Sampling(mask).within_band
    if sampling.is_accelerated or sampling.covered.float().mean() < 0.9:
        raise InputError(
            f"the scan is already undersampled ({sampling.mask.float().mean():.0%} of k-space), so there is no "
            "reference to compare with; give a fully sampled scan, or use `zsdugp recon`"
        )
    return crop_or_pad(samples, sampling.mask.shape[-2:]).numpy()
