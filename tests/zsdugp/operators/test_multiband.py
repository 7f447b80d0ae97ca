"""`MultibandOperator` in double precision."""

import numpy as np
import pytest
import torch

from tests.helpers import fft
from tests.zsdugp.operators.helpers import make_random_tensor
from zsdugp.operators.multiband import MultibandOperator, concatenate_bands, extend_lines

TOLERANCES = {"rtol": 1e-11, "atol": 1e-11}


@pytest.mark.parametrize("has_full_readouts", [False, True])
@pytest.mark.parametrize("shape", [(8, 6), (9, 7)])
@pytest.mark.parametrize("shifts", [(0, 0.5), (0.1, -1 / 3, 0.25)])
def test_operator_encodes_the_sum_of_shifted_slices(shifts, shape, has_full_readouts):
    band_count, contrast_count, set_count, coil_count = len(shifts), 2, 2, 3
    maps = make_random_tensor(band_count, set_count, coil_count, 1, *shape, seed=1)
    bands = make_random_tensor(band_count, contrast_count * set_count, 1, *shape, seed=2)
    mask = make_random_tensor(contrast_count, 1, shape[0], 1 if has_full_readouts else shape[1], seed=3).real > 0
    mask, image = mask.expand(-1, 1, *shape), concatenate_bands(bands, band_count)
    encoding = MultibandOperator(shifts, concatenate_bands(maps, band_count), extend_lines(mask, band_count))

    coil_images = np.einsum("btmzyx,bmczyx->btczyx", bands.unflatten(1, (contrast_count, -1)).numpy(), maps.numpy())
    phases = np.exp(-2j * np.pi * np.outer(shifts, np.arange(shape[0]) - shape[0] // 2))
    collapsed = torch.from_numpy(np.einsum("btczyx,by->tczyx", fft(coil_images), phases)) * mask[:, None]
    forward = encoding.forward(image)
    torch.testing.assert_close(forward[0], extend_lines(collapsed, band_count) / band_count**0.5, **TOLERANCES)
    kspace = make_random_tensor(*forward.shape, seed=4)
    products = (forward.conj() * kspace).sum(), (image.conj() * encoding.adjoint(kspace)).sum()
    torch.testing.assert_close(*products, **TOLERANCES)
    torch.testing.assert_close(encoding.normal(image), encoding.adjoint(forward), **TOLERANCES)
