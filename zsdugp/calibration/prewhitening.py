"""Noise covariance matrices between coils, and the prewhitening transform."""

import torch
from torch import Tensor


def compute_covariance(samples: Tensor) -> Tensor:
    """Return the covariance (..., coil, coil) of zero-mean `samples` (..., coil, sample)."""
    return samples @ samples.mH / samples.shape[-1]


def compute_mean_variance(covariance: Tensor) -> Tensor:
    """Return the mean (...) of the diagonal of `covariance` (..., coil, coil)."""
    return covariance.diagonal(dim1=-2, dim2=-1).real.mean(-1)


def compute_whitening_matrix(covariance: Tensor) -> Tensor:
    """Return the transform (..., coil, coil) that makes noise of `covariance` uncorrelated, with variance 1."""
    variances, eigenvectors = torch.linalg.eigh(covariance)
    return (eigenvectors * variances.rsqrt()[..., None, :]) @ eigenvectors.mH
