"""Coil maps and the background mask preserve signal. Most tests use SENSE, so that no prior hides map errors."""

import numpy as np
import pytest

import zsdugp
from tests.helpers import (
    add_noise,
    fft,
    ifft,
    nrmse,
    rss,
    solve_slice,
)
from tests.zsdugp.calibration.phantoms import SENSE, extract_reference, make_ellipse, simulate_kspace, undersample
from zsdugp.simulation.scanner import simulate_coil_maps


@pytest.mark.parametrize(("size", "coil_count", "acceleration"), [(64, 4, 1), (63, 8, 3), (160, 8, 2)])
def test_faint_marker_beside_body_keeps_intensity(size, coil_count, acceleration):
    marker = make_ellipse(size, (4.5 / size, 4.5 / size), (-0.75, 0.7))
    image = make_ellipse(size, (0.6, 0.55)) + 0.05 * marker
    kspace = simulate_kspace(image, coil_count, 0.002)
    result = solve_slice(undersample(kspace, acceleration), "sense", "balanced")
    assert abs(result[marker != 0]).mean() / rss(kspace)[marker != 0].mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("shift", [(0, 10), (-9, 6)])
@pytest.mark.parametrize("coils_move", [False, True])
def test_motion_after_separate_reference_preserves_image(shift, coils_move):
    image = make_ellipse(64, (0.5, 0.5))
    reference, expected = simulate_kspace(image, seed=1), np.roll(image, shift, (0, 1))
    kspace = fft(np.roll(ifft(simulate_kspace(image)), shift, (1, 2))) if coils_move else simulate_kspace(expected)
    result = solve_slice(undersample(kspace, 2, 0), "sense", calibration=extract_reference(reference))
    assert nrmse(abs(result), abs(expected)) < 0.04


@pytest.mark.parametrize(("acs_line_count", "acceleration"), [(8, 2), (12, 2), (12, 3)])
def test_wrap_around_with_few_acs_lines_has_no_ghost(acs_line_count, acceleration):
    coil_images = (make_ellipse(80, (0.97, 0.55)) * simulate_coil_maps((80, 80), 8))[..., 8:72]
    wrapped = coil_images[:, 8:72].copy()
    wrapped[:, :8] += coil_images[:, 72:]
    wrapped[:, -8:] += coil_images[:, :8]
    kspace = undersample(add_noise(fft(wrapped), 0.002), acceleration, acs_line_count)
    assert nrmse(abs(solve_slice(kspace, "sense", "balanced")), rss(fft(wrapped))) < 0.04


@pytest.mark.parametrize(("size", "coil_count"), [(48, 8), (56, 6), (112, 4)])
def test_tissue_filling_fov_has_no_edge_errors(size, coil_count):
    kspace = simulate_kspace(make_ellipse(size, (2, 2)), coil_count)
    expected = rss(kspace)
    kspace[:, : size // 4] = 0
    result = solve_slice(kspace, "adaptive", noise=add_noise(np.zeros((coil_count, 2048)), 0.005, seed=1))
    assert abs(abs(result) - expected).max() < 0.25


@pytest.mark.parametrize("plane_count", [1, 4])
def test_tissue_nulled_in_first_reference_is_calibrated_from_second(plane_count):
    left, right = (make_ellipse(48, (0.25, 0.25), (centre, centre)) for centre in (-0.55, 0.55))
    planes = np.stack([simulate_kspace(image, seed=seed) for seed, image in enumerate([left, left + right])])
    kspace = add_noise(fft(planes[:, :, None].repeat(plane_count, 2), (2,)), 0.001)
    result = zsdugp.reconstruct(undersample(kspace, 2, 0), calibration=kspace[..., 12:36, :], settings=SENSE)
    assert nrmse(abs(result.image[1, -1]), rss(planes[1])) < 0.02
