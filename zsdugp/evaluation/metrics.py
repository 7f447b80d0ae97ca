"""Error metrics of an image against a reference."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.metrics import structural_similarity


@dataclass(frozen=True)
class Metrics:
    """Errors inside the object. NRMSE is relative to the reference's norm, PSNR and SSIM to its peak magnitude."""

    complex_nrmse: float
    magnitude_nrmse: float
    psnr_db: float
    ssim: float


def find_object_mask(reference: np.ndarray) -> np.ndarray:
    """Return the boolean mask of the object in each image of `reference` (..., y, x), with its holes filled."""
    smooth = ndimage.gaussian_filter(abs(reference), 2, axes=(-2, -1))
    is_bright = smooth >= 0.12 * np.quantile(smooth, 0.99, axis=(-2, -1), keepdims=True)
    planes = [ndimage.binary_fill_holes(plane) for plane in is_bright.reshape(-1, *is_bright.shape[-2:])]
    return np.reshape(planes, is_bright.shape)


def compute_metrics(image: np.ndarray, reference: np.ndarray) -> Metrics:
    """Return the errors of the complex `image` against `reference`, both (..., y, x), inside the object.

    No scale or phase is fitted, so a loss of signal counts as an error.
    """
    in_object = find_object_mask(reference)
    peak = abs(reference).max()
    image, reference = image.astype(complex) / peak, reference.astype(complex) / peak
    reference_norm = np.linalg.norm(reference[in_object])
    difference = (abs(image) - abs(reference))[in_object]
    planes = (abs(array).reshape(-1, *array.shape[-2:]) for array in (image, reference))
    _, similarity = structural_similarity(*planes, data_range=1, channel_axis=0, full=True)
    return Metrics(
        complex_nrmse=float(np.linalg.norm((image - reference)[in_object]) / reference_norm),
        magnitude_nrmse=float(np.linalg.norm(difference) / reference_norm),
        psnr_db=float(-10 * np.log10(max(np.mean(difference**2), 1e-20))),  # finite, since JSON has no infinity
        ssim=float(similarity.reshape(in_object.shape)[in_object].mean()),
    )


def compute_skipped_nrmse(image: np.ndarray, reference: np.ndarray, window: Sequence[bool]) -> float:
    """Return the complex NRMSE of `image` against `reference`, both (..., y, x), on the extrapolated ky lines.

    `window` (y,) is true inside the partial Fourier window. Zero filling scores 1.
    """
    is_skipped = ~np.fft.ifftshift(window)
    error, truth = (
        np.fft.fft(array.astype(complex), axis=-2)[..., is_skipped, :] for array in (image - reference, reference)
    )
    return float(np.linalg.norm(error) / (np.linalg.norm(truth) or 1))
