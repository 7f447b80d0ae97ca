import torch

from zsdugp.operators.sampling import Sampling, find_sampled_block
from zsdugp.simulation.patterns import Pattern


def test_elliptical_corners_are_not_partial_fourier():
    y, x = torch.meshgrid(torch.arange(64) - 32, torch.arange(48) - 24, indexing="ij")
    sampling = Sampling(((y / 32) ** 2 + (x / 24) ** 2 <= 1)[None, None])
    assert sampling.covered.all()
    assert not sampling.is_accelerated


def test_sampled_block_is_fully_sampled_and_limited_to_max_size():
    mask = torch.from_numpy(Pattern(3, 1, n_calibration_lines=10).embedded_lines(64))[:, None].expand(64, 40)
    assert find_sampled_block(mask, (32, 20), 24) == (slice(26, 37), slice(8, 32))
