"""Decay, an off-centre echo and interference cause neither ghosts nor false detail in a single-coil image."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import zsdugp
from tests.helpers import add_noise, fft, ifft, make_random_complex, nrmse, simulate_head_scan
from zsdugp.methods.single_coil import symmetry
from zsdugp.simulation.patterns import Pattern

SHAPE, NOISE_STD = (96, 80), 0.08
CLEAN_KSPACE = simulate_head_scan(SHAPE, 1).clean_kspace[0]
NOISY_KSPACE = add_noise(CLEAN_KSPACE, NOISE_STD)
MASK = Pattern(1, 5 / 8).get_regular_lines(96)[:, None]


def reconstruct_slice(kspace, mask=MASK, method="adaptive", repeats=None, **settings):
    """Return the image (y, x), and the tuning values with `noise_std`."""
    settings = zsdugp.Settings(method=method, preset="fast", **settings)
    repeats = None if repeats is None else (repeats * mask)[:, None, None, None]
    result = zsdugp.reconstruct((kspace * mask)[None, None, None], repeats=repeats, settings=settings)
    return result.image[0, 0], {"noise_std": result.noise_std} | {name: v[0] for name, v in result.tuning.items()}


def compute_error(kspace, truth=CLEAN_KSPACE, **arguments):
    return nrmse(reconstruct_slice(kspace, **arguments)[0], ifft(truth))


@pytest.mark.parametrize("slope", [-0.8, 0, 0.8])
def test_decay_slope_is_estimated_and_applied_to_skipped_lines(slope):
    clean = CLEAN_KSPACE * np.exp(slope * np.linspace(-1, 1, 96))[:, None]
    image, tuning = reconstruct_slice(add_noise(clean, NOISE_STD))
    assert tuning["decay_y"] == pytest.approx(slope, abs=0.25)
    skipped = ~MASK[:, 0]
    assert np.linalg.norm((fft(image) - clean)[skipped]) < 0.8 * np.linalg.norm(clean[skipped])


@pytest.mark.parametrize("shift", [(0, 12), (5, -7), (-4, 0)])
def test_echo_shift_is_detected_and_does_not_raise_error(shift):
    mask = np.roll(MASK, shift[0], 0) & (np.arange(96) > 20)[:, None]
    image, tuning = reconstruct_slice(np.roll(NOISY_KSPACE, shift, (0, 1)), mask)
    assert (tuning["echo_shift_y"], tuning["echo_shift_x"]) == shift
    assert nrmse(image, ifft(np.roll(CLEAN_KSPACE, shift, (0, 1)))) < 1.08 * compute_error(NOISY_KSPACE)


@pytest.mark.parametrize("amplitude", [30, 300, 1e5])
@pytest.mark.parametrize("positions", [[(80, 20)], [(37, 70)], [(70, 10), (70, 11), (71, 60), (95, 0)]])
def test_spikes_are_rejected_without_artefacts(amplitude, positions):
    kspace = NOISY_KSPACE.copy()
    kspace[tuple(zip(*positions, strict=True))] += amplitude * NOISE_STD
    image, tuning = reconstruct_slice(kspace)
    assert tuning["n_outliers"] == len(positions)
    assert nrmse(image, reconstruct_slice(NOISY_KSPACE)[0]) < 0.02


@pytest.mark.parametrize("lines", [[40], [75], [55, 76, 77, 78]])
def test_interference_burst_is_rejected(lines):
    kspace = NOISY_KSPACE.copy()
    kspace[lines] += 20 * NOISE_STD * make_random_complex(len(lines), 80, seed=1)
    assert compute_error(kspace) < 1.25 * compute_error(NOISY_KSPACE) < 0.5 * compute_error(kspace, method="zero-fill")


@pytest.mark.parametrize("fills_fov", [False, True])
def test_kspace_peaks_of_periodic_object_are_not_outliers(fills_fov):
    y, x = np.indices(SHAPE)
    support = fills_fov | ((abs(y - 48) < 43) & (abs(x - 40) < 36))
    _, tuning = reconstruct_slice(add_noise(fft(support * (1 + np.cos(np.pi * y / 2) * np.cos(np.pi * x / 4))), 0.02))
    assert tuning["n_outliers"] == 0


def test_narrowband_interference_is_retained_and_confined_to_its_column():
    line = np.zeros(SHAPE, complex)
    line[:, 30] = 6 * NOISE_STD * make_random_complex(96, seed=1)
    image, tuning = reconstruct_slice(NOISY_KSPACE + fft(line))
    change = image - reconstruct_slice(NOISY_KSPACE)[0]
    assert tuning["noisiest_column"] == pytest.approx(6 * 2**0.5, rel=0.3)
    assert np.linalg.norm(change[:, 30] - ifft(fft(line) * MASK)[:, 30]) < 0.35 * np.linalg.norm(line)
    assert np.linalg.norm(np.delete(change, 30, 1)) < 0.3 * np.linalg.norm(line)


def test_rapid_phase_variation_lowers_symmetry_trust_and_does_not_raise_error():
    phase = ndimage.gaussian_filter(make_random_complex(*SHAPE, seed=2).real, 1.5)
    kspace = fft(ifft(CLEAN_KSPACE) * np.exp(1.5j * phase / phase.std()))
    image, tuning = reconstruct_slice(add_noise(kspace, NOISE_STD), method="zsdugp")
    assert tuning["symmetry_trust"] < 0.7 < reconstruct_slice(NOISY_KSPACE)[1]["symmetry_trust"]
    assert np.linalg.norm((fft(image) - kspace) * ~MASK) < np.linalg.norm(kspace * ~MASK)


@pytest.mark.parametrize("method", ["zsdugp", "adaptive"])
@pytest.mark.parametrize("smoothing", [1, 3])
def test_pure_noise_gives_zero_filled_image(method, smoothing):
    kspace = make_random_complex(*SHAPE)
    image = reconstruct_slice(kspace, method=method, smoothing=smoothing)[0]
    assert np.linalg.norm(image - ifft(kspace * MASK)) < 0.05 * np.linalg.norm(image)


@pytest.mark.parametrize("noise", [0.03, 0.15])
def test_smoothing_lowers_roughness_and_leaves_noise_std_unchanged(noise):
    results = [reconstruct_slice(add_noise(CLEAN_KSPACE, noise), smoothing=smoothing) for smoothing in (0.5, 1, 2)]
    roughness = [np.linalg.norm(np.diff(abs(image), axis=1)) for image, _ in results]
    assert roughness[0] > roughness[1] > 1.01 * roughness[2]
    assert results[0][1]["prior_weight"] < results[1][1]["prior_weight"] < results[2][1]["prior_weight"]
    assert results[0][1]["noise_std"] == results[2][1]["noise_std"] == pytest.approx(noise, rel=0.25)


@pytest.mark.parametrize("repeat_count", [2, 3, 4])
def test_repeats_give_noise_std_phase_alignment_and_spike_rejection(repeat_count):
    intact = np.stack([add_noise(CLEAN_KSPACE, NOISE_STD * repeat_count**0.5, seed) for seed in range(repeat_count)])
    corrupted = intact * np.exp(1j * np.linspace(-0.9, 0.9, repeat_count))[:, None, None]
    corrupted[(1, 50, 42) if repeat_count > 2 else (1, 70, 20)] += 30  # near the echo, detection needs three repeats
    image, tuning = reconstruct_slice(corrupted.mean(0), repeats=corrupted)
    assert tuning["noise_std"] == pytest.approx(NOISE_STD, rel=0.06)
    truth = abs(ifft(CLEAN_KSPACE))
    assert nrmse(abs(image), truth) < 1.05 * nrmse(abs(reconstruct_slice(intact.mean(0))[0]), truth)
    assert compute_error(corrupted.mean(0)) > 2 * nrmse(image, ifft(CLEAN_KSPACE))


@pytest.mark.parametrize("repeat_count", [2, 3, 4])
@pytest.mark.parametrize("defect", ["weak", "noise only", "zeros", "missing centre", "one intact", "copies"])
def test_defective_repeat_does_not_raise_error_above_plain_average(repeat_count, defect):
    gains = np.ones((repeat_count, 96, 1))
    defect_index = {"missing centre": (0, 48), "one intact": slice(1, None), "copies": slice(0)}.get(defect, 0)
    gains[defect_index] = 0.4 * (defect == "weak")
    kspaces = CLEAN_KSPACE * gains
    repeats = np.stack([add_noise(each, NOISE_STD, seed * (defect != "copies")) for seed, each in enumerate(kspaces)])
    repeats[0] *= defect != "zeros"
    image, baseline = (abs(reconstruct_slice(repeats.mean(0), repeats=each)[0]) for each in (repeats, None))
    truth = abs(ifft(CLEAN_KSPACE))
    errors = [nrmse(actual * (actual * truth).sum() / (actual**2).sum(), truth) for actual in (image, baseline)]
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("amplitude", [5, 40])
def test_spike_without_background_is_neither_mirrored_nor_counted_as_noise(amplitude):
    kspace = add_noise(fft(ifft(simulate_head_scan((192, 160), 1).clean_kspace[0])[48:144, 40:120]), NOISE_STD)
    spike = np.zeros(SHAPE)
    spike[80, 20] = amplitude
    (image, tuning), (baseline, baseline_tuning) = reconstruct_slice(kspace + spike), reconstruct_slice(kspace)
    assert tuning["noise_std"] == pytest.approx(baseline_tuning["noise_std"], rel=0.1)
    tolerance = 0.15 * amplitude + 0.3 * np.linalg.norm(fft(baseline) * ~MASK)
    assert np.linalg.norm(fft(image - baseline) * ~MASK) < tolerance


def test_zero_filling_uses_uncorrected_mean_of_repeats():
    repeats = np.stack([NOISY_KSPACE, add_noise(CLEAN_KSPACE, NOISE_STD, 1) * 1j])
    image = reconstruct_slice(repeats.mean(0), method="zero-fill", repeats=repeats)[0]
    np.testing.assert_allclose(image, ifft(repeats.mean(0) * MASK), atol=1e-5)


def test_at_low_snr_zsdugp_has_lower_error_than_adaptive_and_zero_filling():
    kspace = add_noise(CLEAN_KSPACE, 0.25)
    errors = [compute_error(kspace, method=method) for method in ("zsdugp", "adaptive", "zero-fill")]
    assert errors[0] < errors[1] < 0.65 * errors[2]


def test_quadratic_phase_is_not_estimated_as_decay():
    y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in SHAPE), indexing="ij")
    kspace = fft(abs(ifft(CLEAN_KSPACE)) * np.exp(12j * y.clip(0) ** 2 * (1 + x)))
    assert abs(reconstruct_slice(add_noise(kspace, NOISE_STD))[1]["decay_y"]) < 0.15


def test_local_amplitude_correction_lowers_error_of_tissue_dependent_decay(monkeypatch):
    left, line = ifft(CLEAN_KSPACE) * (np.arange(80) < 40), np.linspace(-1, 1, 96)[:, None]
    clean = fft(left) * np.exp(0.7 * line) + (CLEAN_KSPACE - fft(left)) * np.exp(-0.7 * line)
    local = np.linalg.norm((fft(reconstruct_slice(add_noise(clean, NOISE_STD))[0]) - clean) * ~MASK)
    monkeypatch.setattr(symmetry, "CONSTANTS", replace(symmetry.CONSTANTS, amplitude_fraction=0))
    assert local < 0.98 * np.linalg.norm((fft(reconstruct_slice(add_noise(clean, NOISE_STD))[0]) - clean) * ~MASK)
