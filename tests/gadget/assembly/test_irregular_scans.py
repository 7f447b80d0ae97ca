"""Scans with offset, missing or corrupt readouts."""

import numpy as np
import pytest

import zsdugp
from tests.helpers import (
    add_noise,
    make_acquisitions,
    nrmse,
    simulate_head_scan,
)
from tests.scans import (
    KSPACE,
    PARTIAL_FOURIER_LINES,
    SHAPE,
    make_partial_fourier_scan,
    make_scan_header,
    reconstruct_images,
    reconstruct_magnitude,
)

ZERO_FILL = zsdugp.Settings(method="zero-fill")
LINE_MASK = np.arange(64) >= 24


def test_partial_fourier_lines_numbered_from_zero_are_recentred():
    kspace = KSPACE * LINE_MASK[:, None]
    shifted = reconstruct_magnitude(make_scan_header(), make_acquisitions(np.roll(kspace, -24, 1)))
    assert nrmse(shifted, reconstruct_magnitude(make_scan_header(), make_acquisitions(kspace))) < 1e-4


@pytest.mark.parametrize("missing_line_count", [0, 13, len(PARTIAL_FOURIER_LINES)])
def test_truncated_scan_logs_a_warning(missing_line_count, caplog):
    lines = [
        line
        for n in range(6)
        for line in make_partial_fourier_scan(slice=n // 2, contrast=n % 2, position=(0, 0, n // 2))
    ]
    reconstruct_images(make_scan_header(), lines[: len(lines) - missing_line_count], ZERO_FILL)
    assert ("truncated" in caplog.text) == bool(missing_line_count)


@pytest.mark.parametrize("average_count", [8, 11, 12, 20])
def test_spike_is_rejected_for_any_average_count(average_count):
    kspace = simulate_head_scan(SHAPE, 1, 200).clean_kspace
    averages = [add_noise(kspace, 0.02, seed) for seed in range(average_count)]

    def reconstruct_averages():
        return reconstruct_magnitude(
            make_scan_header(),
            [line for n, average in enumerate(averages) for line in make_partial_fourier_scan(average, average=n)],
        )

    expected = reconstruct_averages()
    averages[0][0, 34, 30] += 200
    assert nrmse(reconstruct_averages(), expected) < 0.02


def test_missing_slices_log_a_warning(caplog):
    limits = "<slice><maximum>4</maximum></slice></encodingLimits>"
    reconstruct_magnitude(
        make_scan_header(replace=("</encodingLimits>", limits)), make_partial_fourier_scan(), settings=ZERO_FILL
    )
    assert "1 of its header's 5 slices" in caplog.text
