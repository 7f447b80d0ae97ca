import numpy as np
import pytest

import zsdugp
from tests.distortion_scans import (
    FIELD_HZ,
    PIXEL_BANDWIDTH_HZ,
    SHIFT_US,
    assert_discs_restored,
    encode_discs,
    measure_disc_errors,
)
from tests.helpers import add_noise, ifft, make_random_complex

DISTORTED = ifft(encode_discs())


@pytest.mark.parametrize("convert", [np.asarray, np.abs])
def test_positions_and_intensities_are_restored(convert):
    assert measure_disc_errors(DISTORTED)[0] > 3
    assert_discs_restored(zsdugp.correct_distortion(convert(DISTORTED), FIELD_HZ, PIXEL_BANDWIDTH_HZ))


def test_zero_field_keeps_an_image_of_odd_size():
    image = make_random_complex(2, 5, 7)
    np.testing.assert_allclose(zsdugp.correct_distortion(image, np.zeros((5, 7)), 100), image, atol=1e-5)


def test_field_that_diverges_outside_the_object_makes_no_copy():
    field_hz = FIELD_HZ - 20 * PIXEL_BANDWIDTH_HZ * (np.arange(96) - 93).clip(0)
    assert abs(zsdugp.correct_distortion(DISTORTED, field_hz, PIXEL_BANDWIDTH_HZ)[:, 94:]).max() < 0.01


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (FIELD_HZ / 42.58e6, "probably in T"),
        (FIELD_HZ / 1000, "kHz"),
        (FIELD_HZ * 2 * np.pi, "not rad/s"),
        (FIELD_HZ + 2.1e6, "offset from the centre frequency"),
        (FIELD_HZ * np.nan, "non-finite"),
        (FIELD_HZ.T, "does not broadcast"),
    ],
)
def test_invalid_map_is_refused(field, message):
    with pytest.raises(zsdugp.InputError, match=message):
        zsdugp.correct_distortion(DISTORTED, field, PIXEL_BANDWIDTH_HZ)


@pytest.mark.parametrize("shift_us", [SHIFT_US, -2 * SHIFT_US])
def test_field_is_estimated_from_a_shifted_readout(shift_us):
    first, second = (ifft(add_noise(encode_discs(shift), 0.02, seed)) for seed, shift in enumerate((0, shift_us)))
    field_hz = zsdugp.estimate_b0_map(first, second, shift_us, PIXEL_BANDWIDTH_HZ)
    assert_discs_restored(zsdugp.correct_distortion(first, field_hz, PIXEL_BANDWIDTH_HZ))


def test_unrelated_scans_are_refused():
    scrambled = DISTORTED * np.exp(1j * np.angle(make_random_complex(*DISTORTED.shape)))
    with pytest.raises(zsdugp.InputError, match="coherence"):
        zsdugp.estimate_b0_map(DISTORTED, scrambled, SHIFT_US, PIXEL_BANDWIDTH_HZ)


def test_noise_gives_no_field():
    assert not zsdugp.estimate_b0_map(*make_random_complex(2, 64, 64), SHIFT_US, PIXEL_BANDWIDTH_HZ).any()
