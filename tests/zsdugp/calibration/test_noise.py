import numpy as np
import pytest
import torch

import zsdugp
from tests.helpers import (
    add_noise,
    ifft,
    make_random_complex,
    simulate_head_scan,
)
from tests.zsdugp.calibration.phantoms import SENSE, make_ellipse, simulate_kspace
from zsdugp.calibration.noise import estimate_noise_covariance


@pytest.mark.parametrize("noise_scan_gain", [None, 1, 10])
def test_noise_variance_is_estimated_with_missing_or_misscaled_noise_scan(noise_scan_gain):
    scan = simulate_head_scan((128, 160), snr=20)
    noise = None if noise_scan_gain is None else torch.from_numpy(scan.noise * noise_scan_gain)[None]
    mask = torch.ones(1, 1, 128, 160, dtype=torch.bool)
    kspace = torch.from_numpy(scan.kspace)[None, None, :, None]
    covariance = estimate_noise_covariance(kspace, mask, noise, torch.zeros(1))
    assert covariance[0].trace().real / 8 == pytest.approx(np.mean(abs(scan.noise) ** 2), rel=0.15)


@pytest.mark.parametrize("coil_count", [1, 2, 8])
@pytest.mark.parametrize("noise_scan_gain", [1 / 256, 1 / 3, 30])
def test_noise_scan_on_wrong_scale_gives_true_noise_level(coil_count, noise_scan_gain):
    kspace = simulate_kspace(make_ellipse(64, (0.7, 0.6)), coil_count, 0.05)
    noise = noise_scan_gain * add_noise(np.zeros((coil_count, 512)), 0.05, seed=1)
    result = zsdugp.reconstruct(kspace[None, :, None], noise=noise, settings=SENSE)
    assert result.noise_std == pytest.approx(0.05, rel=0.1)


@pytest.mark.parametrize("coil_count", [1, 4])
def test_texture_filling_fov_is_not_measured_as_noise(coil_count):
    frequencies = np.linspace(-np.pi, np.pi, 64, endpoint=False)
    texture = ifft(make_random_complex(64, 64) * np.exp(-(frequencies[:, None] ** 2 + frequencies**2) / 3)).real
    kspace = simulate_kspace(1 + 0.4 * texture, coil_count, 0.01)[None, :, None]
    noise = add_noise(np.zeros((coil_count, 512)), 0.01, seed=1)
    assert zsdugp.reconstruct(kspace, noise=noise, settings=SENSE).noise_std == pytest.approx(0.01, rel=0.1)
    assert zsdugp.reconstruct(kspace, settings=SENSE).noise_std < 0.015
