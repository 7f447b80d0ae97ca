"""The data override the header's k-space centre only where they show partial Fourier."""

import numpy as np
import pytest

from gadget.config import ScanSettings
from tests.helpers import ifft, make_acquisitions, make_random_complex, nrmse
from tests.scans import (
    GROUND_TRUTH,
    KSPACE,
    REVERSE,
    SHAPE,
    ZERO_FILL,
    assert_images_close,
    flip_about_origin,
    make_scan_header,
    reconstruct_images,
    reconstruct_magnitude,
)


@pytest.mark.parametrize(("scanner_centre", "source"), [(12, "scanner's own counter"), (0, "the echo")])
def test_wrong_header_centre_is_corrected(scanner_centre, source, caplog):
    """Reported in siemens_to_ismrmrd#142."""
    lines = make_acquisitions(KSPACE[:, 20:], user=(0, 0, 0, 0, 0, scanner_centre, 0, 0))
    assert_images_close(flip_about_origin(reconstruct_magnitude(make_scan_header(vendor="SIEMENS"), lines)))
    assert f"at line 32, but {'the ' * bool(scanner_centre)}{source} puts it at 12" in caplog.text


def test_centre_line_setting_overrides_header_and_peak(caplog):
    """Reported in siemens_to_ismrmrd#142."""
    settings = ScanSettings(method="zero-fill", centre_line=14)
    (actual,) = reconstruct_images(make_scan_header(), make_acquisitions(KSPACE[:1, 20:]), settings)
    np.testing.assert_allclose(actual, ifft(np.pad(KSPACE[:1, 20:], ((0, 0), (18, 2), (0, 0)))), atol=1e-5)
    assert not caplog.text


@pytest.mark.parametrize("kind", ["shifted echo", "spike", "noise"])
def test_correct_header_centre_is_kept(kind, caplog):
    kspaces = {"shifted echo": np.roll(KSPACE, 9, 1), "spike": KSPACE.copy(), "noise": make_random_complex(6, *SHAPE)}
    kspaces["spike"][:, 50, 9] += 100
    lines = make_acquisitions(kspaces[kind], None if kind == "shifted echo" else range(20, 56))
    reconstruct_magnitude(make_scan_header(), lines, settings=ZERO_FILL)
    assert not caplog.text


@pytest.mark.parametrize("shift", [(5, 0), (8, 0), (0, 6)])
def test_small_echo_shift_keeps_header_centre(shift, caplog):
    lines = make_acquisitions(np.roll(KSPACE, shift, (1, 2)), range(16, 64))
    reconstruct_magnitude(make_scan_header(recon=(128, 112), recon_fov=SHAPE), lines)
    assert not caplog.text


def test_noise_only_slice_uses_centre_of_scan():
    noise = 1e-3 * make_random_complex(1, *SHAPE)
    lines = make_acquisitions(noise[:, 20:]) + make_acquisitions(KSPACE[:1, 20:], slice=1, position=(0, 0, 5))
    actual = reconstruct_images(make_scan_header(centre=22), lines, ZERO_FILL)[0]
    np.testing.assert_allclose(actual, ifft(noise * (np.arange(64) >= 20)[:, None]), atol=1e-7)


@pytest.mark.parametrize("encoded", [SHAPE, (64, 40)])
def test_unstated_asymmetric_echo_is_detected(encoded, caplog):
    expected = reconstruct_magnitude(make_scan_header(), make_acquisitions(KSPACE[..., 16:], center_sample=12))
    actual = reconstruct_magnitude(make_scan_header(encoded, SHAPE, SHAPE), make_acquisitions(KSPACE[..., 16:]))
    assert_images_close(actual, expected)
    assert "-8 samples off" in caplog.text


def test_unstated_asymmetry_of_bipolar_echoes_is_detected():
    lines = make_acquisitions(KSPACE[..., 16:]) + make_acquisitions(KSPACE[..., 40:0:-1], contrast=1, flags=REVERSE)
    echoes = reconstruct_images(make_scan_header(vendor="Philips"), lines)
    assert max(nrmse(abs(echo[0]), GROUND_TRUTH) for echo in echoes) < 0.07


def test_partial_fourier_scan_that_exceeds_matrix_gives_warning(caplog):
    xml = make_scan_header((44, 56), SHAPE, vendor="GE MEDICAL SYSTEMS")
    reconstruct_magnitude(xml, make_acquisitions(KSPACE[:, 20:]))
    assert "state the full matrix" in caplog.text
