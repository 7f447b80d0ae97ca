import math

import pytest
import torch

from zsdugp.methods.regularisers import local
from zsdugp.methods.regularisers.joint import JointPrior
from zsdugp.methods.regularisers.local import LocalPrior
from zsdugp.operators import filters


def draw_normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def make_prior(real_imag, background_weight, set_count=1):
    prior_weight = torch.ones_like(background_weight[..., :1, :1, :1])
    if real_imag.shape[1] == set_count:
        return LocalPrior(real_imag, background_weight, 1.0, prior_weight)
    return JointPrior(real_imag, background_weight, 1.0, prior_weight, set_count)


@pytest.mark.parametrize("grid", [(1, 4, 5), (3, 2, 4)])
@pytest.mark.parametrize(("channel_count", "set_count"), [(1, 1), (3, 1), (4, 2), (9, 1)])
def test_prior_is_symmetric_positive_definite_and_matches_its_diagonal(grid, channel_count, set_count):
    real_imag = 5 * draw_normal(1, channel_count, 2, *grid)
    prior = make_prior(real_imag, torch.zeros(1, channel_count, *grid), set_count)
    matrix = torch.stack([prior(unit.view_as(real_imag)).flatten() for unit in torch.eye(real_imag.numel())])
    torch.testing.assert_close(matrix, matrix.T)
    torch.testing.assert_close(matrix.diagonal(), prior.diagonal.flatten())
    assert torch.linalg.eigvalsh(matrix).min() > 0
    contrast_count = channel_count // set_count
    by_set = matrix.view(contrast_count, set_count, -1, contrast_count, set_count, 2 * math.prod(grid))
    assert not by_set[:, 0, :, :, 1:].any()


@pytest.mark.parametrize("grid", [(1, 11, 14), (5, 11, 14)])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_prior_is_unchanged_by_prefers_few_launches(grid, channel_count, monkeypatch):
    real_imag = 5 * draw_normal(2, channel_count, 2, *grid)
    background_weight = draw_normal(2, channel_count, *grid).abs()
    expected = make_prior(real_imag, background_weight)(real_imag)
    for module in (local, filters):
        monkeypatch.setattr(module, "prefers_few_launches", lambda _: True)
    torch.testing.assert_close(make_prior(real_imag, background_weight)(real_imag), expected)
