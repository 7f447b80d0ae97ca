"""Pixels, geometry and series of `reconstruct_scan`."""

import json

import ismrmrd
import numpy as np
import pytest

import zsdugp
from gadget.sources.hdf5 import read_scan
from gadget.sources.simulated import simulate_acquisitions, simulate_header
from tests.helpers import fft, ifft, make_acquisitions, make_header_xml, nrmse, simulate_head_scan, solve_slice
from tests.scans import run_pipeline
from zsdugp.simulation.patterns import Pattern

ZERO_FILL = zsdugp.Settings(method="zero-fill")


def reconstruct_all(xml, acquisitions, settings=ZERO_FILL, keep_complex=False):
    return list(run_pipeline(xml, acquisitions, settings, np.complex64 if keep_complex else np.float32))


def test_pixels_equal_python_api_result():
    scan, pattern = simulate_head_scan(), Pattern(2, 6 / 8)
    acquisitions = simulate_acquisitions(scan.kspace[None], scan.noise, pattern)
    (image,) = reconstruct_all(simulate_header((96, 80), pattern), acquisitions, zsdugp.Settings(preset="fast"), True)
    np.testing.assert_array_equal(
        image.data[0, 0], solve_slice(scan.kspace * pattern.embedded_lines(96)[:, None], noise=scan.noise)
    )
    assert (image.image_type, image.data.dtype) == (ismrmrd.IMTYPE_COMPLEX, np.complex64)


def test_image_headers_order_and_intensity_ratios_are_preserved():
    kspace, acquisitions = simulate_head_scan((48, 40), 1).kspace, []
    geometry = {"read_dir": (0, 1, 0), "phase_dir": (0, 0, 1), "slice_dir": (1, 0, 0), "measurement_uid": 77}
    for index, height_mm in enumerate([0, 12, 6]):
        for contrast in (0, 1):
            gain = 1 + index + 10 * contrast
            acquisitions += make_acquisitions(
                gain * kspace, slice=index, contrast=contrast, position=(height_mm, 2, 3), **geometry
            )
    images = reconstruct_all(make_header_xml((48, 40), fov=(240, 180)), acquisitions, ZERO_FILL.replace(seed=5))

    assert [(image.slice, image.contrast) for image in images] == [(0, 0), (0, 1), (2, 0), (2, 1), (1, 0), (1, 1)]
    assert [image.image_index for image in images] == [1, 2, 3, 4, 5, 6]
    for image in images:
        gain = 1 + image.slice + 10 * image.contrast
        np.testing.assert_allclose(image.data[0], gain * abs(ifft(kspace)), atol=1e-4)
    header = images[2].getHead()
    assert (list(header.matrix_size), list(header.field_of_view)) == ([40, 48, 1], [180, 240, 5])
    assert (list(header.position), list(header.read_dir), list(header.slice_dir)) == ([6, 2, 3], [0, 1, 0], [1, 0, 0])
    assert (header.measurement_uid, header.channels, header.image_type) == (77, 1, ismrmrd.IMTYPE_MAGNITUDE)
    meta = ismrmrd.Meta.deserialize(images[2].attribute_string)
    assert (meta["zsdugp_method"], meta["zsdugp_seed"], meta["zsdugp_version"]) == (
        "zero-fill",
        "5",
        zsdugp.__version__,
    )
    assert zsdugp.Settings(**json.loads(meta["zsdugp_settings"])) == ZERO_FILL.replace(seed=5)


@pytest.mark.parametrize(("vendor", "direction"), [("SIEMENS", -1), ("Siemens Healthineers", -1), ("Philips", 1)])
@pytest.mark.parametrize("shape", [(32, 24), (33, 25)])
def test_only_siemens_images_are_mirrored(vendor, direction, shape):
    image = np.zeros((1, *shape))
    image[0, shape[0] // 2 + 5, shape[1] // 2 - 3] = 1
    (result,) = reconstruct_all(make_header_xml(shape, vendor=vendor), make_acquisitions(fft(image)))
    assert result.data[0, 0, shape[0] // 2 + 5 * direction, shape[1] // 2 - 3 * direction] == pytest.approx(1, abs=1e-4)


def test_oversampling_and_interpolation_preserve_point_position():
    image = np.zeros((1, 60, 80))  # 4 mm pixels
    image[0, 30 + 7, 40 - 9] = 1
    (result,) = reconstruct_all(
        make_header_xml((60, 80), (96, 80), fov=(240, 320), recon_fov=(192, 160)), make_acquisitions(fft(image))
    )
    assert result.data.shape == (1, 1, 96, 80)
    assert np.unravel_index(result.data.argmax(), (96, 80)) == (48 + 14, 40 - 18)


def test_each_encoding_space_is_a_series():
    second_encoding = make_header_xml((16, 16)).split(b"</acquisitionSystemInformation>")[1]
    xml = make_header_xml((48, 40)).replace(b"</ismrmrdHeader>", second_encoding)
    images = reconstruct_all(
        xml,
        make_acquisitions(simulate_head_scan((16, 16), 1).kspace, encoding_space_ref=1)
        + make_acquisitions(simulate_head_scan((48, 40), 1).kspace),
    )
    assert [(image.image_series_index, image.data.shape[2:]) for image in images] == [(0, (48, 40)), (1, (16, 16))]


def test_recorded_scan_has_low_nrmse(reference_data):
    scan = read_scan(reference_data / "gadgetron/scan.h5")
    images = reconstruct_all(scan.header_xml, scan.acquisitions, zsdugp.Settings())
    result = np.stack([image.data[0, 0] for image in images])
    truth = np.load(reference_data / "gadgetron/truth.npz")["rss"]
    assert nrmse(result * np.vdot(result, truth) / np.vdot(result, result), truth) < 0.1


def test_siemens_scan_has_no_residual_aliasing(reference_data):
    scan = read_scan(reference_data / "data/files/siemens_skyra_r3.h5")
    (image,) = reconstruct_all(scan.header_xml, scan.acquisitions, zsdugp.Settings())
    pixels = image.data[0, 0]
    assert pixels.shape == (144, 192)
    assert max(pixels[:30].max(), pixels[130:].max()) < 0.1 * np.median(pixels[60:100, 30:80])


@pytest.mark.parametrize("counter", ["slice", "contrast"])
def test_empty_image_keeps_its_series_index(counter):
    kspace = simulate_head_scan((48, 40), 2).kspace
    scan = [
        line for index, gain in enumerate([1, 0, 2]) for line in make_acquisitions(gain * kspace, **{counter: index})
    ]
    first, empty, last = (image.data for image in reconstruct_all(make_header_xml((48, 40)), scan))
    assert not empty.any()
    assert nrmse(last, 2 * first) < 1e-3
