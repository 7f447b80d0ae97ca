"""Sampling patterns and masks that could be misinterpreted and give a plausible image."""

import numpy as np
import pytest

import zsdugp
from tests.helpers import (
    simulate_head_scan,
    simulate_volume_kspace,
    solve_slice,
)
from tests.scans import (
    ADAPTIVE,
    KSPACE,
)
from zsdugp.operators.masks import find_skipped

LINE_MASK = np.arange(64) >= 24


def test_checkerboard_sampling_is_detected_as_acceleration():
    kspace = simulate_volume_kspace()
    is_acquired = np.indices(kspace.shape[:2]).sum(0) % 2 == 0
    with pytest.raises(zsdugp.CalibrationError):
        zsdugp.reconstruct((kspace * is_acquired[..., None])[None, None], settings=ADAPTIVE)


@pytest.mark.parametrize(
    ("acquired_region", "axis"), [(np.s_[:, 24:], "y"), (np.s_[:, :48], "y"), (np.s_[..., 21:], "x")]
)
def test_partial_fourier_without_zero_padding_logs_a_warning(acquired_region, axis, caplog):
    solve_slice(KSPACE[acquired_region], "zero-fill")
    assert f"far from the middle along {axis}" in caplog.text


def test_single_line_is_refused():
    with pytest.raises(zsdugp.InputError, match="span only"):
        solve_slice(KSPACE[:1] * (np.arange(64) == 32)[:, None])


@pytest.mark.parametrize("snr", [3, 1e3, 1e5, 1e9])
def test_low_amplitude_samples_are_not_classified_as_rounding_errors(snr):
    assert not find_skipped(simulate_head_scan((64, 56), 1, snr).kspace[:, None]).any()


def test_mask_does_not_mark_zero_padding_as_acquired():
    kspace = simulate_head_scan((64, 56), 1).kspace * LINE_MASK[:, None] * (np.arange(56) > 12)
    for mask in (np.ones((64, 56), bool), LINE_MASK[:, None]):
        np.testing.assert_array_equal(solve_slice(kspace, "pocs", mask=mask), solve_slice(kspace, "pocs"))


@pytest.mark.parametrize("mask", [LINE_MASK[None], np.tile(LINE_MASK, (64, 1))])
def test_transposed_mask_is_refused(mask):
    with pytest.raises(zsdugp.InputError, match="transpose it"):
        solve_slice(simulate_head_scan((64, 64), 1).kspace * LINE_MASK[:, None], mask=mask)
