import numpy as np
import pytest
import torch

from tests.helpers import fft
from tests.zsdugp.operators.helpers import SHAPES, make_random_tensor
from zsdugp.operators.fourier import crop_or_pad, mirror_grid, to_image, to_kspace


def get_centre(shape):
    return tuple(size // 2 for size in shape)


@pytest.mark.parametrize("shape", SHAPES)
def test_fourier_transform_is_centred_and_unitary(shape):
    image = make_random_tensor(*shape)
    np.testing.assert_allclose(to_kspace(image).numpy(), fft(image.numpy(), (0, 1, 2)), atol=1e-12)
    torch.testing.assert_close(to_image(to_kspace(image)), image)
    assert to_kspace(torch.ones(shape)).abs().argmax() == np.ravel_multi_index(get_centre(shape), shape)


@pytest.mark.parametrize("shape", SHAPES)
def test_real_image_has_conjugate_symmetric_kspace(shape):
    kspace = to_kspace(make_random_tensor(*shape).real)
    torch.testing.assert_close(mirror_grid(kspace), kspace.conj())


@pytest.mark.parametrize("old_shape", SHAPES)
@pytest.mark.parametrize("new_shape", SHAPES)
def test_crop_or_pad_preserves_origin(old_shape, new_shape):
    array = make_random_tensor(*old_shape)
    resized = crop_or_pad(array, new_shape)
    assert resized.shape == new_shape
    assert resized[get_centre(new_shape)] == array[get_centre(old_shape)]
