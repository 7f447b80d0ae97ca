import numpy as np
import pytest

import zsdugp
from tests.helpers import add_noise, fft, ifft, nrmse, rss, simulate_head_scan
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_coil_maps

SHAPE = (96, 80)
FAST = zsdugp.Settings(preset="fast")


def simulate_contrasts(coil_count, count=3):
    """Return coil images (contrast, coil, y, x) of one head, with different weightings and phases."""
    images = ifft(simulate_head_scan(SHAPE, coil_count).clean_kspace)
    level, ramp = np.linalg.norm(images, axis=0), np.linspace(-1, 1, SHAPE[1])
    return np.stack([images * (1 - 0.3 * index * level) * np.exp(1j * index * ramp) for index in range(count)])


def simulate_kspace(images, std=0.02):
    """Return noisy k-space whose skipped side alternates between the contrasts."""
    patterns = [Pattern(1 if images.shape[1] == 1 else 3, 5 / 8, side) for side in ("early", "late")]
    masks = [patterns[index % 2].embedded_lines(SHAPE[0])[None, :, None] for index in range(len(images))]
    return (add_noise(fft(images), std) * masks)[:, :, None]


def compute_joint_error_ratio(images, std=0.02):
    kspace, truth = simulate_kspace(images, std), rss(fft(images))
    noise = add_noise(np.zeros((images.shape[1], 2000)), std, seed=1)  # gives both solves one noise level
    joint = zsdugp.reconstruct(kspace, noise=noise, settings=FAST).image[:, 0]
    separate = zsdugp.reconstruct(kspace[:, None], noise=noise, settings=FAST).image[:, 0, 0]
    return nrmse(abs(joint), truth) / nrmse(abs(separate), truth)


@pytest.mark.parametrize("coil_count", [1, 8])
def test_joint_solve_lowers_error_of_correlated_contrasts(coil_count):
    assert compute_joint_error_ratio(simulate_contrasts(coil_count)) < 0.85


@pytest.mark.parametrize(("coil_count", "std"), [(1, 0.02), (1, 0.1), (8, 0.02)])
@pytest.mark.parametrize("shift", [(1, 0), (3, 2), "unrelated"])
def test_joint_solve_does_not_raise_error_of_shifted_or_unrelated_contrasts(coil_count, std, shift):
    images = simulate_contrasts(coil_count, 2)
    if shift == "unrelated":
        images[1] = ifft(simulate_head_scan(SHAPE, coil_count, seed=5).clean_kspace)
    else:
        maps = simulate_coil_maps(SHAPE, coil_count)  # the object moves, and the coil maps do not
        images[1] = np.roll((images[1] * maps.conj()).sum(0) / (abs(maps) ** 2).sum(0), shift, (0, 1)) * maps
    assert compute_joint_error_ratio(images, std) < 1.01  # the coil maps are static shared


@pytest.mark.parametrize("coil_count", [1, 8])
def test_lesion_does_not_leak_into_other_contrasts(coil_count):
    images = simulate_contrasts(coil_count)
    lesion = np.hypot(*(np.indices(SHAPE) - np.array([34, 52])[:, None, None])) < 2.5
    changed = images.copy()
    changed[1] *= 1 + 0.5 * lesion
    before, after = (
        abs(zsdugp.reconstruct(simulate_kspace(each), settings=FAST).image[:, 0]) for each in (images, changed)
    )
    actual = (after - before)[:, lesion].mean(1) / (rss(fft(changed)) - rss(fft(images)))[1, lesion].mean()
    assert actual[1] > 0.85
    assert abs(actual[[0, 2]]).max() < 0.1


def test_three_echoes_keep_measured_samples_and_two_are_denoised():
    kspace = simulate_kspace(simulate_contrasts(1), 0.04)
    series = zsdugp.reconstruct(kspace, settings=FAST)
    is_measured = kspace[:, 0, 0] != 0
    np.testing.assert_allclose(fft(series.image[:, 0])[is_measured], kspace[:, 0, 0][is_measured], atol=1e-3)
    assert zsdugp.reconstruct(kspace[:2], settings=FAST).tuning["noise_kept"].max() < 0.8


def test_contrast_count_above_max_chunk_size_has_lower_error_than_zero_filling():
    images = ifft(simulate_head_scan((48, 40), 1).clean_kspace) * 0.9 ** np.arange(10)[:, None, None, None]
    kspace = add_noise(fft(images), 0.01) * Pattern(1, 6 / 8).embedded_lines(48)[:, None]
    actual = zsdugp.reconstruct(kspace[:, :, None], settings=FAST).image[:, 0]
    assert nrmse(abs(actual), abs(images[:, 0])) < 0.8 * nrmse(rss(kspace), abs(images[:, 0]))


def test_only_displaced_contrast_is_solved_separately():
    static = simulate_contrasts(1)
    moved = np.stack([static[0], np.roll(static[1], 2, -2), static[2]])
    result = zsdugp.reconstruct(np.stack([simulate_kspace(static), simulate_kspace(moved)]), settings=FAST)
    assert result.tuning["n_joined"].tolist() == [[3, 3, 3], [2, 1, 2]]
    assert nrmse(abs(result.image[1, :, 0]), abs(moved[:, 0])) < 0.1
