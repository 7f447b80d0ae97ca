import numpy as np
import pytest
import torch

from zsdugp.operators.fourier import interpolate_image
from zsdugp.series.denoising import denoise_volumes
from zsdugp.series.shots import RealImages


def make_volumes():
    """Return (volume, 1, y, x) in noise standard deviations, with common edges and a lesion in volume 3 alone."""
    truth = torch.full((12, 1, 31, 36), 6.0)
    truth[..., 8:20, 10:] += torch.linspace(-4, 4, 12)[:, None, None, None]
    truth[3, :, 24:27, 5:8] += 6
    return truth


def denoise(truth, scale=1.0, shape=None):
    generator = torch.Generator().manual_seed(0)
    noise, other_noise = torch.randn(2, *truth.shape, generator=generator)
    arrays = truth + 0.4 * noise, truth + noise, other_noise
    arrays = [scale * interpolate_image(array.cfloat(), shape or truth.shape[1:]).real for array in arrays]
    ones = torch.ones_like(arrays[0]).cfloat()
    return interpolate_image(denoise_volumes(RealImages(ones, 0 * ones, *arrays)) / scale, truth.shape[1:]).real


@pytest.mark.parametrize(("scale", "shape"), [(1, None), (1e-25, None), (1, (1, 62, 72))])
def test_noise_is_reduced_at_any_scale_and_interpolation(scale, shape):
    truth = make_volumes()
    assert (denoise(truth, scale, shape) - truth).std() < 0.5


def test_lesion_keeps_its_contrast_and_stays_in_its_volume():
    truth = make_volumes()
    contrasts = denoise(truth)[:, 0, 24:27, 5:8].mean((1, 2)) - 6
    assert contrasts[3] == pytest.approx(6, rel=0.12)
    assert np.delete(contrasts.numpy(), 3).mean() == pytest.approx(0, abs=0.15)
