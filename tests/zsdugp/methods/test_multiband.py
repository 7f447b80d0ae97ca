"""Multiband scans through `zsdugp.reconstruct`."""

import numpy as np
import pytest

import zsdugp
from tests.helpers import add_noise, nrmse, rss
from tests.multiband_scans import LINE_OFFSETS, NOISE_STD, collapse_stack, simulate_stack

STACK, SHIFTS = simulate_stack(2), (0, 1 / 4)
IS_ACQUIRED = (LINE_OFFSETS % 2 == 0) & (LINE_OFFSETS >= -12)
KSPACE = add_noise(collapse_stack(STACK, SHIFTS), NOISE_STD)[:, :, None] * IS_ACQUIRED[:, None]
REFERENCE = add_noise(STACK, NOISE_STD, 1)[:, :, None, 12:36]


@pytest.mark.parametrize(
    ("method", "max_error"),
    [("zsdugp", 0.07), ("adaptive", 0.07), ("vcc-sense", 0.1), ("sense", 0.11), ("pocs", 0.095), ("homodyne", 0.12)],
)
def test_method_separates_accelerated_partial_fourier_slices(method, max_error):
    result = zsdugp.reconstruct(KSPACE, calibration=REFERENCE, caipi_shifts=SHIFTS, method=method)
    assert not result.fell_back
    assert max(map(nrmse, abs(result.image[0]), map(rss, STACK))) < max_error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": None}, "needs their single-band references"),
        ({"caipi_shifts": (0, 0.25, 0.5)}, "has 3 slices"),
        ({"caipi_shifts": (0, np.nan)}, "one shift in FOVs"),
        ({"max_coils": 1}, "cannot be separated with 1 coils"),
    ],
)
def test_inseparable_scan_is_rejected(arguments, message):
    with pytest.raises(zsdugp.InputError, match=message):
        zsdugp.reconstruct(KSPACE, **{"calibration": REFERENCE, "caipi_shifts": SHIFTS} | arguments)
