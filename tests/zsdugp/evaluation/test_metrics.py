import numpy as np
import pytest

from zsdugp.evaluation.metrics import compute_metrics


def make_disc():
    return (np.hypot(*(np.indices((64, 64)) - 32)) < 20) * 3 + 0j


def test_phase_error_affects_only_complex_nrmse():
    metrics = compute_metrics(1j * make_disc(), make_disc())
    assert (metrics.complex_nrmse, metrics.magnitude_nrmse, metrics.ssim) == pytest.approx((np.sqrt(2), 0, 1))
    assert np.isfinite(metrics.psnr_db)


def test_scale_error_is_not_fitted_out():
    uniform_image = np.full((32, 32), 3 + 0j)
    metrics = compute_metrics(0.9 * uniform_image, uniform_image)
    assert (metrics.magnitude_nrmse, metrics.psnr_db) == pytest.approx((0.1, 20))
    assert metrics.ssim < 1
