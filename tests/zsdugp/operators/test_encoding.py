"""`SenseOperator` in double precision."""

import numpy as np
import pytest
import torch

from tests.helpers import fft
from tests.zsdugp.operators.helpers import SHAPES, make_random_tensor
from zsdugp.operators import encoding as encoding_module
from zsdugp.operators.encoding import SenseOperator
from zsdugp.operators.fourier import to_kspace

SLICE_COUNT, CONTRAST_COUNT = 3, 2
TOLERANCES = {"rtol": 1e-11, "atol": 1e-11}


@pytest.fixture(params=SHAPES, ids=str)
def shape(request):
    return request.param


@pytest.fixture(params=[(1, 1), (1, 2), (3, 1), (3, 2)], ids="{0[0]}_coils-{0[1]}_sets".format)
def maps(request, shape):
    coil_count, set_count = request.param
    return make_random_tensor(SLICE_COUNT, set_count, coil_count, *shape, seed=2)


@pytest.fixture(params=["line_mask", "sample_mask", "line_weights", "sample_weights"])
def encoding(request, shape, maps):
    """An operator whose mask or weights are constant along the readout (`line_`), or vary along it (`sample_`)."""
    weight_shape = (*shape[:2], 1 if request.param.startswith("line") else shape[2])
    mask = make_random_tensor(CONTRAST_COUNT, *weight_shape, seed=1).real > 0
    weights = make_random_tensor(SLICE_COUNT, *mask.shape, seed=5).abs() * mask
    return SenseOperator(maps, mask.expand(-1, *shape), weights if request.param.endswith("weights") else None)


@pytest.fixture
def image(shape, maps):
    return make_random_tensor(SLICE_COUNT, CONTRAST_COUNT * maps.shape[1], *shape, seed=3)


def test_forward_matches_numpy_reference(encoding, maps, image):
    channels = image.unflatten(1, (CONTRAST_COUNT, -1)).numpy()
    coil_images = np.einsum("stmzyx,smczyx->stczyx", channels, maps.numpy())
    expected = torch.from_numpy(fft(coil_images, (-3, -2, -1))) * encoding.sample_weights
    torch.testing.assert_close(encoding.forward(image), expected, **TOLERANCES)


def test_adjoint_satisfies_inner_product_identity(encoding, shape, maps, image):
    kspace = make_random_tensor(SLICE_COUNT, CONTRAST_COUNT, maps.shape[2], *shape, seed=4)
    forward, adjoint = encoding.forward(image), encoding.adjoint(kspace)
    assert (forward.shape, adjoint.shape) == (kspace.shape, image.shape)
    assert forward.dtype == adjoint.dtype == torch.complex128
    torch.testing.assert_close((forward.conj() * kspace).sum(), (image.conj() * adjoint).sum(), **TOLERANCES)


def test_normal_equals_adjoint_of_forward(encoding, image):
    torch.testing.assert_close(encoding.normal(image), encoding.adjoint(encoding.forward(image)), **TOLERANCES)


def test_normal_is_independent_of_coil_chunk_size(shape, maps, image, monkeypatch):
    mask = make_random_tensor(CONTRAST_COUNT, *shape, seed=1).real > 0
    expected = SenseOperator(maps, mask).normal(image)
    monkeypatch.setattr(encoding_module, "get_batch_size", lambda *_: 2)
    torch.testing.assert_close(SenseOperator(maps, mask).normal(image), expected, **TOLERANCES)


def test_sample_weights_scale_kspace(shape):
    image = make_random_tensor(SLICE_COUNT, CONTRAST_COUNT, *shape, seed=2)
    weights = make_random_tensor(*image.shape, seed=1).abs()
    maps = torch.ones(SLICE_COUNT, 1, 1, *shape, dtype=image.dtype)
    encoding = SenseOperator(maps, torch.ones(CONTRAST_COUNT, *shape, dtype=torch.bool), weights)
    torch.testing.assert_close(encoding.forward(image)[:, :, 0], weights * to_kspace(image), **TOLERANCES)
