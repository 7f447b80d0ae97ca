"""Images that must be consistent across frames and memory limits, and the settings that they record."""

import numpy as np
import pytest

import zsdugp
from gadget.config import ScanSettings
from tests.helpers import (
    fft,
    ifft,
    nrmse,
    simulate_coil_volume,
)
from tests.scans import (
    KSPACE,
    make_partial_fourier_scan,
    make_scan_header,
    make_volume_acquisitions,
    reconstruct_images,
    run_pipeline,
)

ZERO_FILL = zsdugp.Settings(method="zero-fill")


@pytest.mark.parametrize("counter", ["repetition", "set", "phase"])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_phase_is_constant_across_frames_when_the_strongest_coil_changes(counter, is_interleaved):
    left = np.arange(56) < 28
    frames = [
        make_partial_fourier_scan(fft(ifft(KSPACE) * np.where(left, gain, 1)), **{counter: n})
        for n, gain in enumerate((4, 0.25))
    ]
    lines = [line for group in (zip(*frames, strict=True) if is_interleaved else frames) for line in group]
    first, second = reconstruct_images(make_scan_header(), lines, ZERO_FILL)[:, 0, :, 36:]
    assert nrmse(second, first) < 0.15
    assert np.linalg.norm(second - first) < 0.15 * np.linalg.norm(first)


@pytest.mark.parametrize("layout", ["full z", "full y", "gaps along x", "partial z, gaps along x", "rounding residue"])
def test_volume_image_is_independent_of_memory_limit(layout):
    kspace = simulate_coil_volume(plane_count=12 if layout == "full y" else 8)[0]
    if layout == "full y":
        kspace = kspace.swapaxes(1, 2)
    if "gaps along x" in layout:
        kspace = kspace.swapaxes(2, 3)
    if "partial z" in layout:
        kspace[:, :2] = kspace[:, :, np.arange(36) % 12 == 1] = 0
    if layout == "rounding residue":
        kspace = fft(ifft(kspace).astype(np.complex64))
    default_image, limited_image = (
        reconstruct_images(
            make_scan_header(kspace.shape[1:]),
            make_volume_acquisitions(kspace),
            ScanSettings(method="sense", volume_memory_gb=limit),
        )
        for limit in (2, 1e-4)
    )
    assert nrmse(limited_image, default_image) < 1e-3


@pytest.mark.parametrize("mode", ["embedded", "interleaved"])
def test_empty_slice_in_a_dynamic_series_gives_a_zero_image(mode):
    lines = [
        line
        for repetition, index in np.ndindex(2, 2)
        for line in make_partial_fourier_scan(
            KSPACE * index, slice=index, position=(0, 0, index), repetition=repetition
        )
    ]
    images = reconstruct_images(make_scan_header(mode=mode), lines, ZERO_FILL)
    assert images.any((1, 2, 3)).tolist() == [False, True] * 2


def test_centre_line_override_is_recorded_in_meta():
    settings = ScanSettings(method="zero-fill", centre_line=32)
    (image,) = run_pipeline(make_scan_header(), make_partial_fourier_scan(), settings)
    assert ScanSettings.model_validate_json(image.meta["zsdugp_settings"]) == settings
