"""The fit's simulated scans must suit every geometry that the solve accepts."""

import numpy as np
import pytest
import torch

import zsdugp
from tests.helpers import VOLUME_AXES, add_noise, ifft, nrmse, simulate_head_scan, simulate_volume_kspace
from zsdugp.networks.prior import needs_fit
from zsdugp.simulation.patterns import Pattern


def make_scan(name):
    """Return the full k-space (contrast, coil, z, y, x) and its mask."""
    array = simulate_head_scan((49, 43), 6).kspace[None, :, None]
    lines, columns = (Pattern(2, 6 / 8, n_calibration_lines=14).embedded_lines(size) for size in (49, 43))
    volume = add_noise(simulate_volume_kspace(), 0.03)[None, None]
    return {
        "undersampled along x": (array, columns),
        "asymmetric echo": (array, lines[:, None] & (np.arange(43) > 9)),
        "two undersampled axes": (array, lines[:, None] & columns),
        "two contrasts": (np.concatenate([array, 0.5j * array]), np.stack([lines, lines[::-1]])[:, None, :, None]),
        "narrow": (simulate_head_scan((40, 9), 1).kspace[None, :, None], (np.arange(40) > 9)[:, None]),
        "volume, partial along z": (volume, (np.arange(12) < 9)[:, None, None]),
        "volume, partial along y": (volume, (np.arange(40) > 11)[:, None]),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        "undersampled along x",
        "asymmetric echo",
        "two undersampled axes",
        "two contrasts",
        "narrow",
        "volume, partial along z",
        "volume, partial along y",
    ],
)
def test_fitted_solve_has_lower_error_than_zero_filling(name):
    full, mask = make_scan(name)
    truth = np.linalg.norm(ifft(full, VOLUME_AXES), axis=1)
    # The narrow scan has no background from which to estimate the noise.
    noise = simulate_head_scan((40, 9), 1).noise if name == "narrow" else None
    fitted, zero_filled = (
        zsdugp.reconstruct(full, mask, noise=noise, settings=zsdugp.Settings(method=method))
        for method in ("zsdugp", "zero-fill")
    )
    assert not fitted.fell_back
    assert nrmse(abs(fitted.image), truth) < nrmse(abs(zero_filled.image), truth)


def test_empty_central_slice_leaves_other_slices_intact():
    kspace = (simulate_head_scan((48, 40), 1).kspace * Pattern(1, 6 / 8).get_regular_lines(48)[:, None])[None, :, None]
    images = zsdugp.reconstruct(np.stack([kspace, 0 * kspace, kspace])).image
    assert not images[1].any()
    assert nrmse(abs(images[2, 0, 0]), abs(ifft(simulate_head_scan((48, 40), 1).clean_kspace[0]))) < 0.08


@pytest.mark.parametrize(
    ("preset", "shape", "is_fitted"),
    [
        ("balanced", (3, 1, 1, 1, 64, 64), False),
        ("best", (3, 1, 1, 1, 64, 64), True),
        ("balanced", (1, 2, 1, 1, 64, 64), True),
        ("balanced", (1, 1, 2, 1, 64, 64), True),
        ("balanced", (1, 1, 1, 8, 64, 64), True),
    ],
)
def test_balanced_skips_the_fit_only_for_single_images(preset, shape, is_fitted):
    assert needs_fit(zsdugp.Settings(preset=preset), None, torch.Size(shape)) == is_fitted
