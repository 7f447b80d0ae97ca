import pytest
import torch

from zsdugp.operators.filters import blur_image, resample_image


def test_blur_has_standard_deviation_sigma_and_preserves_sum():
    impulse = torch.zeros(21, 24)
    impulse[10, 12] = 1
    blurred = blur_image(impulse[None], 2.0)[0]
    assert blurred.sum() == pytest.approx(1)
    assert (blurred.sum(1) * (torch.arange(21) - 10) ** 2).sum().sqrt() == pytest.approx(2, rel=0.02)


def test_resampling_does_not_shift_smooth_image():
    def make_plane_wave(row_count, column_count):
        y, x = ((torch.arange(size) - size // 2) / size for size in (row_count, column_count))
        return torch.sin(2 * torch.pi * (y[:, None] + x))

    torch.testing.assert_close(
        resample_image(make_plane_wave(32, 33), (75, 64)), make_plane_wave(75, 64), atol=1e-3, rtol=0
    )
