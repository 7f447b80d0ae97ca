"""Coil maps come from embedded ACS lines, a separate reference or the time average."""

import numpy as np
import pytest

from tests.gadget.assembly.helpers import RANDOM_KSPACE, assemble_scan, assert_placed
from tests.helpers import make_acquisition, make_acquisitions, make_header_xml, nrmse, simulate_head_scan
from tests.scans import (
    CALIBRATION_AND_IMAGING,
    CALIBRATION_ONLY,
    GROUND_TRUTH,
    KSPACE,
    make_scan_header,
    reconstruct_images,
    reconstruct_magnitude,
)


@pytest.mark.parametrize("mode", ["embedded", None])
@pytest.mark.parametrize("flags", [CALIBRATION_AND_IMAGING, []])
def test_embedded_acs_lines_are_image_data(mode, flags):
    acquisitions = make_acquisitions(RANDOM_KSPACE, range(0, 24, 2), flags=flags)
    acquisitions += make_acquisitions(RANDOM_KSPACE, range(1, 24, 2), flags=CALIBRATION_ONLY)
    (assembled,) = assemble_scan(make_header_xml((24, 16), mode=mode), acquisitions)
    assert_placed(assembled, RANDOM_KSPACE)
    assert assembled.calibration is None


@pytest.mark.parametrize("mode", ["embedded", "separate"])
def test_calibration_only_lines_give_coil_maps(mode):
    """Reported in MRIReco.jl#237."""
    reference_lines = range(21, 44, 2) if mode == "embedded" else range(20, 44)
    lines = make_acquisitions(KSPACE, reference_lines, flags=CALIBRATION_ONLY)
    lines += make_acquisitions(KSPACE, range(0, 64, 2))
    assert nrmse(reconstruct_magnitude(make_scan_header(mode=mode), lines), GROUND_TRUTH) < 0.03


@pytest.mark.parametrize("first_counter", [0, 8])
@pytest.mark.parametrize("mode", ["separate", None])
def test_separate_reference_is_centred_and_calibrates_later_repetitions(first_counter, mode):
    reference = 7 * RANDOM_KSPACE[:, 8:16, 4:12]
    lines = [make_acquisition(reference[:, line], first_counter + line, CALIBRATION_ONLY) for line in range(8)]
    lines += make_acquisitions(RANDOM_KSPACE) + make_acquisitions(RANDOM_KSPACE, repetition=1)
    assembled_frames = assemble_scan(make_header_xml((24, 16), mode=mode), lines)
    assert len(assembled_frames) == 2
    for assembled in assembled_frames:
        assert_placed(assembled, RANDOM_KSPACE)
        np.testing.assert_allclose(assembled.calibration[0, :, 0], np.pad(reference, ((0,), (8,), (4,))), 1e-6)


def test_long_zero_based_reference_is_centred_on_its_peak():
    kspace = simulate_head_scan(coil_count=2).kspace
    scan = make_acquisitions(kspace[:, 16:80], flags=CALIBRATION_ONLY) + make_acquisitions(kspace)
    (assembled,) = assemble_scan(make_header_xml((96, 80), mode="separate"), scan)
    np.testing.assert_array_equal(assembled.calibration[0, :, 0, 16:80], kspace[:, 16:80])


@pytest.mark.parametrize("first_counter", [0, 20, 100])
def test_reference_counters_may_have_any_offset(first_counter):
    """Reported in gadgetron#472."""
    lines = [make_acquisition(3j * KSPACE[:, 20 + line], first_counter + line, CALIBRATION_ONLY) for line in range(24)]
    lines += make_acquisitions(KSPACE, range(0, 64, 2))
    assert nrmse(reconstruct_magnitude(make_scan_header(mode="separate"), lines), GROUND_TRUTH) < 0.03


@pytest.mark.parametrize("flags", [CALIBRATION_AND_IMAGING, []])
def test_interleaved_frames_are_calibrated_from_time_average(flags):
    frames = [make_acquisitions(RANDOM_KSPACE, range(start, 24, 2), flags=flags, repetition=start) for start in (0, 1)]
    for assembled in assemble_scan(make_header_xml((24, 16), mode="interleaved"), frames[0] + frames[1]):
        np.testing.assert_allclose(assembled.calibration[0, :, 0], RANDOM_KSPACE, 1e-6)
        assert assembled.mask.float().mean() == 0.5


def test_time_interleaving_is_detected_without_calibration_mode():
    lines = [line for index in (0, 1) for line in make_acquisitions(KSPACE, range(index, 64, 2), repetition=index)]
    assert max(nrmse(abs(image[0]), GROUND_TRUTH) for image in reconstruct_images(make_scan_header(), lines)) < 0.03
