import numpy as np
import pytest
import torch

from tests.helpers import make_random_complex, nrmse
from zsdugp.operators.coils import normalise_maps
from zsdugp.operators.encoding import SenseOperator
from zsdugp.operators.virtual_coils import VirtualCoilOperator, build_compressed_encoding
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_coil_maps

SHAPE = (45, 32)
MAPS = normalise_maps(torch.from_numpy(simulate_coil_maps(SHAPE, 16).astype(np.complex64))[None, None, :, None])
LINE_MASK = torch.from_numpy(Pattern(3, 6 / 8).embedded_lines(SHAPE[0]))[:, None].expand(2, 1, *SHAPE)
IMAGE = torch.as_tensor(make_random_complex(1, 2, 1, *SHAPE)).to(torch.complex64)


def build_encoding(snrs, mask=LINE_MASK):
    maps = MAPS.expand(len(snrs), *MAPS.shape[1:])
    energy = torch.tensor(snrs).square() * np.prod(SHAPE)
    return build_compressed_encoding(maps, mask, torch.zeros_like(maps[:, :, 0].real), energy)


@pytest.mark.parametrize("mask", [LINE_MASK, LINE_MASK & (torch.arange(SHAPE[1]) > 7)], ids=["lines", "asymmetric"])
def test_compressed_operator_is_consistent_and_close_to_the_full_one(mask):
    encoding, full = build_encoding([20.0], mask), SenseOperator(MAPS, mask)
    assert isinstance(encoding, VirtualCoilOperator)
    torch.testing.assert_close(encoding.forward(IMAGE), full.forward(IMAGE))
    assert nrmse(encoding.normal(IMAGE).numpy(), encoding.adjoint(encoding.forward(IMAGE)).numpy()) < 1e-5
    assert nrmse(encoding.normal(IMAGE).numpy(), full.normal(IMAGE).numpy()) < 0.005


@pytest.mark.parametrize("snr", [5.0, 50.0, 500.0])
def test_discarded_signal_is_below_the_noise(snr):
    signal = snr * IMAGE / IMAGE.abs()
    full_mask = torch.ones_like(LINE_MASK)
    discarded_power = (signal.conj() * (signal - build_encoding([snr], full_mask).normal(signal))).real.mean()
    assert discarded_power < 1


def test_slice_does_not_depend_on_its_batch():
    batch = build_encoding([10.0, 300.0]).normal(IMAGE.expand(2, *IMAGE.shape[1:]))
    torch.testing.assert_close(batch[:1], build_encoding([10.0]).normal(IMAGE))
