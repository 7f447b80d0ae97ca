"""Oversampling, cropping and interpolation give the image matrix and FOV of the header."""

import numpy as np
import pytest

from gadget.mrd.header import parse_header
from tests.gadget.assembly.helpers import RANDOM_KSPACE, assemble_scan
from tests.helpers import (
    fft,
    ifft,
    make_acquisitions,
    make_header_xml,
    rss,
    simulate_head_scan,
)
from tests.scans import (
    ADAPTIVE,
    KSPACE,
    SHAPE,
    ZERO_FILL,
    assert_images_close,
    enlarge_fov,
    make_partial_fourier_scan,
    make_scan_header,
    reconstruct_magnitude,
    reconstruct_single_image,
    run_pipeline,
)


@pytest.mark.parametrize(("ratio", "is_stated"), [(2, True), (2, False), (3, True), (1.5, True), (1.5, False)])
@pytest.mark.parametrize("skipped_fraction", [0, 0.25])
def test_readout_oversampling_is_removed_from_samples_and_mask(ratio, is_stated, skipped_fraction):
    kspace, sample_count = simulate_head_scan(coil_count=2).clean_kspace, int(80 * ratio)
    oversampled = fft(np.pad(ifft(kspace), ((0,), (0,), ((sample_count - 80) // 2,))))
    skipped_count = int(skipped_fraction * sample_count)
    xml = make_header_xml((96, sample_count if is_stated else 80), (96, 80))
    lines = make_acquisitions(oversampled[..., skipped_count:], center_sample=sample_count // 2 - skipped_count)
    (assembled,) = assemble_scan(xml, lines)
    mask = assembled.mask[0, 0].numpy()
    assert mask[0].tolist() == [column >= (22 if skipped_count else 0) for column in range(80)]
    error = np.linalg.norm(assembled.kspace[0, :, 0].numpy() - kspace * mask) / np.linalg.norm(kspace)
    assert error < (0.01 if skipped_count else 1e-5)


@pytest.mark.parametrize("is_stated", [False, True])
@pytest.mark.parametrize("ratio", [2, 6, 1.25])
def test_image_is_independent_of_readout_oversampling(ratio, is_stated):
    """Reported in neurocontainers#3206 and gadgetron#1012."""
    oversampled_shape = (64, int(56 * ratio))
    xml = make_scan_header(oversampled_shape if is_stated else SHAPE, recon=SHAPE)
    lines = make_partial_fourier_scan(enlarge_fov(KSPACE, oversampled_shape))
    assert_images_close(reconstruct_magnitude(xml, lines), tolerance=1e-3)


def test_phase_oversampling_is_cropped():
    """Reported in MRIReco.jl#239."""
    lines = make_acquisitions(enlarge_fov(KSPACE, (80, 56)), range(25, 80))
    (image,) = run_pipeline(make_scan_header((80, 56), recon=SHAPE), lines, ADAPTIVE)
    assert_images_close(image.data[0, 0])
    assert image.field_of_view[:2] == [56, 64]


def test_smaller_recon_matrix_without_fov_is_a_crop():
    xml = make_header_xml((24, 16), (24, 8), fov=(0, 0), recon_fov=(0, 0))
    (assembled,) = assemble_scan(xml, make_acquisitions(RANDOM_KSPACE))
    np.testing.assert_allclose(ifft(assembled.kspace[0, :, 0].numpy()), ifft(RANDOM_KSPACE)[..., 4:12], atol=1e-5)


def test_symmetric_gaps_are_zero_filled():
    """Reported in ismrmrd#131."""
    xml, lines = make_scan_header(recon=(96, 84), recon_fov=SHAPE, centre=24), make_acquisitions(KSPACE[:, 8:57])
    padded = np.pad(KSPACE[:, 8:57], ((0, 0), (24, 23), (14, 14)))
    assert_images_close(reconstruct_magnitude(xml, lines), rss(padded))


def test_oversized_fractional_matrix_is_rounded_and_zero_filled():
    """Reported in philips_to_ismrmrd#4."""
    xml = make_scan_header((119.9996, 104), SHAPE, centre=32)
    expected = rss(np.pad(KSPACE, ((0, 0), (28, 28), (24, 24))))
    assert_images_close(reconstruct_magnitude(xml, make_acquisitions(KSPACE)), expected)
    assert "not an integer" in parse_header(xml).repairs[0]


def test_single_partition_is_a_slice():
    """Reported in pulseq#34."""
    xml = make_scan_header((2, *SHAPE))
    assert_images_close(reconstruct_magnitude(xml, make_partial_fourier_scan()), tolerance=1e-6)


def test_acquired_fraction_refers_to_encoded_matrix():
    xml, kspace = make_header_xml((64, 56), recon=(128, 56), recon_fov=(64, 56)), simulate_head_scan((64, 56), 1).kspace
    actual = reconstruct_single_image(xml, make_acquisitions(kspace), ZERO_FILL.replace(acquired_fraction=0.75))
    expected = reconstruct_single_image(xml, make_acquisitions(kspace, range(48)))
    np.testing.assert_array_equal(actual.data, expected.data)
