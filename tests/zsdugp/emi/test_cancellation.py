import numpy as np
import pytest

import zsdugp
from tests.helpers import add_noise, ifft, make_random_complex, nrmse, rss, simulate_head_scan
from zsdugp.emi.detection import find_sense_channels, select_probe_lines
from zsdugp.emi.transfer import subtract_interference
from zsdugp.simulation.interference import add_sense_channels

SHAPE, NOISE_STD = (64, 96), 0.05
KSPACE = simulate_head_scan(SHAPE, 1, 1 / NOISE_STD).kspace
ARRAY_KSPACE = simulate_head_scan(SHAPE, 4, 1 / NOISE_STD).kspace
ZERO_FILL = zsdugp.Settings(method="zero-fill")


def detect_channels(*slices):
    lines = select_probe_lines(abs(np.arange(SHAPE[0]) - SHAPE[0] // 2))
    return find_sense_channels([kspace[:, lines] for kspace in slices])


def test_interference_is_removed_on_both_sides_of_a_coupling_change():
    channels = add_sense_channels(KSPACE, 0.5, 0.005)
    error = subtract_interference(channels[:1], channels[1:]) - KSPACE
    assert np.sqrt(np.mean(abs(error) ** 2, -1)).max() < 0.1 * np.std(channels[0] - KSPACE)


@pytest.mark.parametrize("amplitude", [0, 0.02, 0.5])
def test_signal_is_preserved(amplitude):
    channels = add_sense_channels(KSPACE, amplitude, 0.01, sense_count=8)
    cancelled = subtract_interference(channels[:1], channels[1:])
    assert abs(np.vdot(KSPACE, cancelled) / np.vdot(KSPACE, KSPACE) - 1) < 0.005


def test_unrelated_sense_channels_subtract_nothing():
    assert np.array_equal(subtract_interference(KSPACE, make_random_complex(4, *SHAPE, seed=1)), KSPACE)


@pytest.mark.parametrize("amplitude", [0, 0.3, 5], ids=["no_interference", "typical", "echo_hidden"])
@pytest.mark.parametrize("seed", range(3))
def test_sense_channels_are_detected_at_any_index(amplitude, seed):
    channels = np.roll(add_sense_channels(KSPACE, amplitude, 0.02, seed=seed), seed, 0)
    assert detect_channels(channels) == tuple(index for index in range(4) if index != seed)


def test_sense_channels_of_an_array_are_detected():
    assert detect_channels(add_sense_channels(ARRAY_KSPACE, 0.3, 0.02)) == (4, 5, 6)


def test_burst_at_the_kspace_centre_is_not_an_echo():
    interference = add_sense_channels(0 * KSPACE, 0.1, 0.02)
    interference[:, 30:35] *= 10
    interference[:1] += KSPACE
    assert detect_channels(interference) == (1, 2, 3)


def test_impulsive_interference_is_not_an_echo():
    is_impulse = np.random.default_rng(0).random(SHAPE) < 0.03
    interference = add_sense_channels(0 * KSPACE, 0.1, 0.02) * (1 + 20 * is_impulse)
    interference[:1] += KSPACE
    assert detect_channels(interference) == (1, 2, 3)


@pytest.mark.parametrize(("gain", "amplitude"), [(1, 0), (0.03, 0), (1, 0.3), (0.4, 0.3), (0.1, 0.1)])
def test_weak_array_coil_is_not_a_sense_channel(gain, amplitude):
    kspace = add_noise(ARRAY_KSPACE * np.reshape([1, 1, 1, gain], (4, 1, 1)), NOISE_STD)
    assert detect_channels(add_sense_channels(kspace, amplitude, 0)[:4]) == ()


def test_array_coil_without_signal_is_not_a_sense_channel():
    assert detect_channels(add_noise(ARRAY_KSPACE * np.reshape([1, 1, 1, 0], (4, 1, 1)), NOISE_STD)) == ()


def test_coil_with_signal_in_one_slice_is_not_a_sense_channel():
    slices = [add_noise(ARRAY_KSPACE[:2] * np.reshape([1, gain], (2, 1, 1)), NOISE_STD) for gain in (0, 1)]
    assert detect_channels(*slices) == ()


def test_noise_has_no_sense_channels():
    assert detect_channels(add_sense_channels(add_noise(0 * KSPACE, NOISE_STD), 0.3, 0.02)) == ()


@pytest.mark.parametrize("emi_channels", ["auto", [1, 2, 3]])
def test_reconstruct_cancels_and_records_the_reduction(emi_channels):
    is_acquired = np.arange(SHAPE[0])[:, None] >= 20
    channels = add_sense_channels(KSPACE, 0.3, 0.005) * is_acquired
    noise = add_sense_channels(add_noise(np.zeros((1, 1, 2048)), NOISE_STD), 0.3, 0.005)[:, 0]
    settings = ZERO_FILL.replace(emi_channels=emi_channels)
    result = zsdugp.reconstruct(channels[None, :, None], noise=noise, settings=settings)
    assert nrmse(abs(result.image[0, 0]), rss(KSPACE * is_acquired)) < 0.03
    assert result.tuning["emi_channel_count"] == [3]
    assert result.tuning["emi_reduction_db"] > 10


def test_repeats_are_cancelled_before_averaging():
    repeats = np.stack([add_sense_channels(KSPACE, 0.3, 0.005, seed=seed) for seed in range(2)])[:, None, :, None]
    result = zsdugp.reconstruct(repeats.mean(0), repeats=repeats, settings=ZERO_FILL)
    assert nrmse(abs(result.image[0, 0]), abs(ifft(KSPACE[0]))) < 0.03


@pytest.mark.parametrize("emi_channels", ["4", "0,1,2,3"])
def test_invalid_channels_are_refused(emi_channels):
    with pytest.raises(zsdugp.SettingsError, match="channels are 0 to 3"):
        zsdugp.reconstruct(ARRAY_KSPACE[None, :, None], settings=ZERO_FILL.replace(emi_channels=emi_channels))


@pytest.mark.parametrize(("acceleration", "offset"), [(2, 1), (3, 0), (4, 0), (4, 2)])
@pytest.mark.parametrize("seed", range(3))
def test_array_coils_with_an_undersampled_centre_are_not_sense_channels(acceleration, offset, seed):
    full = simulate_head_scan((64, 64), 8, 200, seed).kspace
    mask = ((np.arange(64) - 32 + offset) % acceleration == 0)[:, None]
    kspace = add_noise(full, 0.01 * abs(full).max(), seed) * mask
    result = zsdugp.reconstruct(kspace, calibration=full[:, 20:44], method="zero-fill")
    assert "emi_channel_count" not in result.tuning
