import pytest
import torch

from zsdugp.methods.regularisers.block_matching import BlockSearch
from zsdugp.methods.regularisers.nl_bayes import PatchGroups
from zsdugp.operators.filters import blur_image

SEARCH = BlockSearch((1, 5, 5), (1, 4, 4), (0, 9, 9), 36)


def draw_noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def denoise_images(noisy, guide, search=SEARCH, outlier_distance=None):
    return PatchGroups(guide, torch.ones_like(guide), search, 0.8).denoise_images(noisy, guide, outlier_distance)


def test_nl_bayes_reduces_noise_and_preserves_edges():
    clean = 10.0 * (torch.arange(48) // 6 % 2).expand(1, 1, 40, 48)
    assert (denoise_images(clean + draw_noise(*clean.shape), clean) - clean).std() < 0.2


def test_outlier_distance_preserves_isolated_spot():
    clean = torch.zeros(1, 1, 40, 48)
    clean[..., 20:22, 21:23] = 3
    images = [denoise_images(clean, clean, outlier_distance=distance) for distance in (None, 0.1)]
    contrasts = [image[..., 20:22, 21:23].mean() / 3 for image in images]
    assert contrasts[0] + 0.1 < contrasts[1] < 1


def test_joint_denoising_lowers_error_of_correlated_components():
    clean = (30 * blur_image(draw_noise(1, 1, 40, 48), 0.8)).expand(4, -1, -1, -1)
    noisy, search = clean + draw_noise(*clean.shape).flip(0), BlockSearch((1, 2, 2), (1, 2, 2), (0, 5, 5), 36, margin=1)
    separate = torch.cat([denoise_images(*pair, search) for pair in zip(noisy.split(1), clean.split(1), strict=True)])
    assert (denoise_images(noisy, clean, search) - clean).std() < 0.7 * (separate - clean).std()


@pytest.mark.parametrize("grid", [(1, 3, 4), (1, 8, 9), (2, 5, 30), (7, 13, 11)])
def test_constant_image_of_any_size_is_unchanged(grid):
    flat = torch.full((2, *grid), 5.0)
    search = BlockSearch((2, 2, 2), (2, 2, 2), (2, 5, 5), 36, margin=1)
    torch.testing.assert_close(denoise_images(flat, flat, search), flat)
