"""The image error of all methods on simulated scans."""

import numpy as np
import pytest

from tests.helpers import fft, ifft, nrmse, rss, simulate_head_scan, solve_slice
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_coil_maps

FAST_METHODS = ["zsdugp", "adaptive", "vcc-sense", "sense", "pocs", "homodyne", "zero-fill"]


def compute_error(scan, mask, method, **arguments):
    return nrmse(abs(solve_slice(scan.kspace * mask, method, **arguments)), rss(scan.clean_kspace))


@pytest.mark.parametrize("skipped", ["early", "late"])
def test_zsdugp_has_lower_error_than_adaptive_and_adaptive_than_baselines(skipped):
    scan, mask = simulate_head_scan((128, 112)), Pattern(3, 5 / 8, skipped).embedded_lines(128)[:, None]
    errors = [compute_error(scan, mask, method, preset="balanced") for method in FAST_METHODS]
    assert errors[0] < errors[1] < 0.85 * min(errors[2:])
    assert max(errors[:-1]) < errors[-1]


@pytest.mark.parametrize("method", ["pocs", "homodyne", "vcc-sense"])
@pytest.mark.parametrize("shape", [(96, 80), (95, 81)])
@pytest.mark.parametrize("axis", [0, 1])
def test_phase_constrained_baselines_recover_constant_phase_image(method, shape, axis):
    image = (abs(ifft(simulate_head_scan(shape, 1).clean_kspace[0])) + 0.2) * np.exp(1j)
    mask = np.expand_dims(Pattern(fraction=5 / 8).get_regular_lines(shape[axis]), 1 - axis)
    assert nrmse(solve_slice((fft(image) * mask)[None], method), image) < 0.03


def test_sense_removes_aliasing():
    scan = simulate_head_scan(snr=500)
    assert compute_error(scan, Pattern(3, 1).embedded_lines(96)[:, None], "sense") < 0.03


@pytest.mark.parametrize("name", ["variable density", "elliptical", "asymmetric echo", "random points"])
def test_irregular_mask_has_lower_error_than_zero_filling(name):
    y, x = np.meshgrid(np.linspace(-1, 1, 96), np.linspace(-1, 1, 80), indexing="ij")
    random, centre = np.random.default_rng(0), np.hypot(y, x) < 0.33
    mask = {
        "variable density": random.random((96, 1)) < 1.25 - 2 * abs(y).clip(0, 0.45),
        "elliptical": (np.hypot(y, x) < 1) & Pattern(2, 1).embedded_lines(96)[:, None],
        "asymmetric echo": (x > -0.5) & Pattern(2, 1).embedded_lines(96)[:, None],
        "random points": (random.random(y.shape) < 0.4) | centre,
    }[name] & (y > -0.5)
    scan = simulate_head_scan()
    assert compute_error(scan, mask, "zsdugp") < 0.65 * compute_error(scan, mask, "zero-fill")


@pytest.mark.parametrize("shape", [(96, 80), (75, 101)])
def test_single_coil_has_lower_complex_error_than_zero_filling(shape):
    scan = simulate_head_scan(shape, 1)
    kspace, truth = scan.kspace * Pattern().get_regular_lines(shape[0])[:, None], ifft(scan.clean_kspace[0])
    assert nrmse(solve_slice(kspace), truth) < 0.8 * nrmse(ifft(kspace[0]), truth)


@pytest.mark.parametrize("method", ["zsdugp", "adaptive", "sense", "pocs", "zero-fill"])
@pytest.mark.parametrize("coil_count", [1, 8])
def test_full_sampling_gives_root_sum_of_squares_in_input_units(method, coil_count):
    assert compute_error(simulate_head_scan(coil_count=coil_count, snr=200), True, method) < 0.015


def test_small_lesion_contrast_is_preserved():
    scan, mask = simulate_head_scan((128, 112), snr=100), Pattern(3, 5 / 8).embedded_lines(128)[:, None]
    lesion = np.zeros((128, 112), bool)
    lesion[80:83, 44:47] = True
    change = 0.25 * ifft(scan.clean_kspace) * lesion
    before, after = (
        abs(solve_slice(kspace * mask, preset="balanced")) for kspace in (scan.kspace, scan.kspace + fft(change))
    )
    assert (after - before)[lesion].mean() / np.linalg.norm(change, axis=0)[lesion].mean() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("acceleration", [1, 2])
def test_wrap_around_signal_is_preserved(acceleration):
    coil_images = ifft(simulate_head_scan((128, 96), snr=100).kspace)
    folded = coil_images[:, 16:112].copy()
    folded[:, :16] += coil_images[:, 112:]
    folded[:, -16:] += coil_images[:, :16]
    kspace = fft(folded) * Pattern(acceleration, 6 / 8).embedded_lines(96)[:, None]
    assert nrmse(abs(solve_slice(kspace)), np.linalg.norm(folded, axis=0)) < 0.05


def test_faint_background_marker_is_preserved_without_acceleration():
    marker = 0.15 * (np.hypot(*(np.indices((160, 160)) - 14)) < 4) * simulate_coil_maps((160, 160), 8)
    kspace = simulate_head_scan((160, 160)).kspace + fft(marker)
    image = abs(solve_slice(kspace * Pattern(1, 6 / 8).get_regular_lines(160)[:, None]))
    inside = marker[0] != 0
    assert image[inside].mean() > 0.85 * np.linalg.norm(marker, axis=0)[inside].mean()


@pytest.mark.parametrize(
    ("shift", "calibration_line_count", "missing_line"), [((5, 0), 12, 0), ((0, 10), 24, 0), ((0, 0), 24, 50)]
)
def test_echo_at_edge_of_calibration_region_causes_no_signal_voids(shift, calibration_line_count, missing_line):
    mask = Pattern(2, 6 / 8, "early", calibration_line_count).embedded_lines(96)
    mask[missing_line] = False
    scan = simulate_head_scan()
    image, truth = abs(solve_slice(np.roll(scan.kspace, shift, (1, 2)) * mask[:, None])), rss(scan.clean_kspace)
    assert nrmse(image, truth) < 0.08
    assert np.quantile((image / truth)[truth > 0.5], 0.005) > 0.75


@pytest.mark.parametrize(("coil_count", "acceleration"), [(1, 1), (8, 2)])
def test_error_does_not_rise_with_snr(coil_count, acceleration):
    errors = []
    for snr in (100, 1000):
        scan = simulate_head_scan((96, 80), coil_count, snr)
        kspace = scan.kspace * Pattern(acceleration, 5 / 8).embedded_lines(96)[:, None]
        errors.append(nrmse(abs(solve_slice(kspace, "adaptive", "balanced", noise=scan.noise)), rss(scan.clean_kspace)))
    assert errors[1] < 1.05 * errors[0]


def test_slope_of_strong_edges_is_preserved():
    scan, mask = simulate_head_scan((128, 112), snr=30), Pattern(2, 5 / 8).embedded_lines(128)[:, None]
    actual, expected = (
        abs(np.diff(image, axis=0)) for image in (abs(solve_slice(scan.kspace * mask)), rss(scan.clean_kspace))
    )
    is_edge = expected > 0.2 * rss(scan.clean_kspace).max()
    assert 0.94 < actual[is_edge].mean() / expected[is_edge].mean() < 1.02


def test_best_has_lower_error_than_fast():
    scan, mask = simulate_head_scan(), Pattern(3, 5 / 8).embedded_lines(96)[:, None]
    assert compute_error(scan, mask, "zsdugp", preset="best") < compute_error(scan, mask, "zsdugp", preset="fast")
