import pytest
import torch

from zsdugp.networks.decoder import Decoder


@pytest.mark.parametrize("shape", [(1, 1, 1, 32, 32), (2, 3, 1, 33, 70)])
def test_decoder_output_has_requested_shape(shape):
    assert Decoder(shape, torch.Generator().manual_seed(0), torch.device("cpu"))().shape == (*shape[:2], 2, *shape[2:])
