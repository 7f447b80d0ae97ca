"""The values of the extra series, and their storage in every format and pixel type."""

import shutil
import subprocess
from functools import cache
from itertools import product
from pathlib import Path

import h5py
import ismrmrd
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image

import zsdugp
from gadget.config import HostSettings, ScanSettings
from gadget.pipeline import noise_replicas
from gadget.sinks.hdf5 import write_scan
from gadget.sources.simulated_epi import EpiProtocol
from gadget.sources.simulated_series import simulate_series_scan
from tests.helpers import add_noise, make_acquisition, make_acquisitions, make_random_complex, simulate_head_scan
from tests.multiband_scans import (
    collapse_stack,
    make_collapsed_lines,
    make_multiband_header,
    make_references,
    simulate_stack,
)
from tests.qalas_scans import HEADER, MAP_NAMES, make_qalas_acquisitions
from tests.scans import (
    GROUND_TRUTH,
    KSPACE,
    NOISE,
    make_partial_fourier_scan,
    make_scan_header,
    make_volume_acquisitions,
    run_pipeline,
)
from tests.streams import parse_response

NAMES = ("conventional", "noise", "phase", "difference")
SETTINGS = ScanSettings(method="homodyne", preset="fast", extra_series=",".join(NAMES))
OPTIONS = ("--method", "homodyne", "--preset", "fast", "--extra-series", SETTINGS.extra_series, "--quiet")


@pytest.fixture(autouse=True)
def reduce_replica_count(monkeypatch):
    monkeypatch.setitem(noise_replicas.CONSTANTS.counts, "fast", 3)


@cache
def reconstruct_series(dtype=np.float32, settings=SETTINGS):
    return list(run_pipeline(make_scan_header(), make_partial_fourier_scan(KSPACE[:1]), settings, dtype))


def get_pixels(*arguments):
    return [image.data[0, 0] for image in reconstruct_series(*arguments)]


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_series_equal_separate_reconstructions(dtype):
    image, conventional, noise, phase, difference = get_pixels(dtype)

    np.testing.assert_array_equal(image, get_pixels(dtype, SETTINGS.replace(extra_series="none"))[0])
    np.testing.assert_array_equal(conventional, get_pixels(dtype, ScanSettings(method="pocs"))[0])
    np.testing.assert_array_equal(difference, image - conventional)
    np.testing.assert_array_equal(phase, np.angle(get_pixels(np.complex64)[0]))
    assert (noise.dtype, phase.dtype) == (np.float32, np.float32)


def test_series_are_numbered_and_labelled():
    images = reconstruct_series()

    assert [image.image_series_index for image in images] == [0, 1, 2, 3, 4]
    assert [image.meta.get("zsdugp_extra_series") for image in images] == [None, *NAMES]
    assert [image.image_type for image in images[3:]] == [ismrmrd.IMTYPE_PHASE, ismrmrd.IMTYPE_REAL]
    assert [image.meta["zsdugp_method"] for image in images[:3]] == ["homodyne", "pocs", "homodyne"]


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_integers_keep_sign_through_offset(dtype):
    for image, expected in zip(reconstruct_series(dtype), get_pixels(), strict=True):
        scale, offset = float(image.meta["zsdugp_scale"]), int(image.meta.get("zsdugp_offset", 0))
        assert 0 <= image.data.min() < image.data.max() <= 4095
        np.testing.assert_allclose((image.data[0, 0].astype(float) - offset) / scale, expected, atol=1 / scale)


@pytest.mark.parametrize(("coil_count", "unit"), [(1, 1), (4, 1e-20)])
def test_noise_of_linear_method_matches_theory(coil_count, unit):
    """With white noise and full sampling, the magnitude has the standard deviation of one noise component."""
    kspace = unit * add_noise(simulate_head_scan((64, 56), coil_count, 200).clean_kspace, 0.03)
    noise_scan = make_acquisition(unit * add_noise(np.zeros((coil_count, 1024)), 0.03, seed=1), flags=NOISE)
    settings = ScanSettings(method="sense", preset="fast", extra_series="noise")

    _, noise = run_pipeline(make_scan_header(), [noise_scan, *make_acquisitions(kspace)], settings)

    assert np.median(noise.data[0, 0][GROUND_TRUTH > 0.4]) / unit == pytest.approx(0.03 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("coil_count", [1, 4])
def test_ringing_does_not_inflate_noise_without_noise_scan(coil_count):
    kspace = add_noise(simulate_head_scan((64, 56), coil_count, 200).clean_kspace, 0.005)
    settings = ScanSettings(method="sense", preset="fast", extra_series="noise")

    _, noise = run_pipeline(make_scan_header(), make_acquisitions(kspace), settings)

    assert np.median(noise.data[0, 0][GROUND_TRUTH > 0.4]) == pytest.approx(0.005 / 2**0.5, rel=0.15)


def test_volume_and_empty_slice_get_noise_maps():
    settings = ScanSettings(method="zero-fill", preset="fast", extra_series="noise")
    kspace = make_random_complex(1, 8, 16, 16)
    readouts = make_volume_acquisitions(kspace) + make_volume_acquisitions(0 * kspace, slice=1)

    *_, noise, empty = run_pipeline(make_scan_header((8, 16, 16)), readouts, settings)

    assert (noise.data.shape, noise.data.all(), empty.data.any()) == ((1, 8, 16, 16), True, False)


def test_qalas_maps_precede_extra_series_of_contrasts():
    settings = ScanSettings(method="zero-fill", qalas="published", extra_series="difference")

    images = list(run_pipeline(HEADER, make_qalas_acquisitions(), settings))

    assert [image.meta["SeriesDescriptionAdditional"] for image in images[5:]] == [*MAP_NAMES, *["DIFFERENCE"] * 5]


def test_each_simultaneous_slice_gets_every_series():
    stack = simulate_stack(2)
    readouts = make_references(stack) + make_collapsed_lines(collapse_stack(stack, (0, 0.5)))

    images = list(run_pipeline(make_multiband_header(2, 2), readouts, SETTINGS.replace(method="sense")))

    assert [(image.image_series_index, image.slice) for image in images] == list(product(range(5), range(2)))
    assert all(image.data.any() for image in images)


@pytest.mark.parametrize("has_noise", [False, True])
def test_diffusion_difference_is_that_of_final_images(caplog, has_noise):
    kspace, table = np.stack([simulate_head_scan((32, 32), 4).clean_kspace] * 3), ([0, 1000, 1000], np.eye(3))
    xml, readouts = simulate_series_scan(kspace, EpiProtocol(), table)
    names = "conventional,difference" + ",noise" * has_noise
    settings = ScanSettings(method="adaptive", preset="fast", extra_series=names)

    images = sorted(run_pipeline(xml, readouts, settings), key=lambda image: image.image_series_index)

    image, conventional, *_, difference = np.reshape([each.data for each in images], (3 + has_noise, 3, -1))
    np.testing.assert_array_equal(difference, image - conventional)
    assert ("independent_volumes" in caplog.text) == has_noise


def read_dicom():
    files = [pydicom.dcmread(path) for path in sorted(Path("out.dcm").iterdir())]
    assert [file.ImageType[2] for file in files[3:]] == ["PHASE MAP", "MODULUS SUBTRACT"]
    for file in files if shutil.which("dciodvfy") else ():
        assert b"Error" not in subprocess.run(["dciodvfy", file.filename], capture_output=True).stderr
    rescaled = [pydicom.pixels.apply_rescale(file.pixel_array, file) for file in files]
    values = []
    for file in files:
        (mapping,) = file.RealWorldValueMappingSequence
        values.append(file.pixel_array * mapping.RealWorldValueSlope + mapping.RealWorldValueIntercept)
    gain = rescaled[0].max() / values[0].max()
    for actual, expected, factor in zip(rescaled, values, (gain, gain, gain, 1, gain), strict=True):
        np.testing.assert_allclose(actual / factor, expected, atol=1e-6)
    return values[1:]


def read_hdf5():
    with h5py.File("out.h5") as file:
        return [file[f"dataset/image_{index}/data"][0, 0, 0] for index in range(1, 5)]


READERS = {
    "out.h5": read_hdf5,
    "out.bin": lambda: [image.data[0, 0] for image in parse_response(Path("out.bin").read_bytes()).images[1:]],
    "out.dcm": read_dicom,
    "out.nii.gz": lambda: [nibabel.load(f"out_{name}.nii.gz").get_fdata().T[0] for name in NAMES],
    "out.cfl": lambda: [np.fromfile(f"out_{name}.cfl", np.complex64).reshape(64, 56) for name in NAMES],
    "out.npy": lambda: [np.load(f"out_{name}.npy")[0, 0] for name in NAMES],
}


@pytest.mark.parametrize("name", READERS)
def test_every_format_holds_signed_values(cli, name):
    write_scan(Path("scan.h5"), make_scan_header(), make_partial_fourier_scan(KSPACE[:1]))

    assert cli("recon", "scan.h5", "-o", name, *OPTIONS) == (0, "", "")

    for actual, expected in zip(READERS[name](), get_pixels()[1:], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


def test_png_phase_is_centred_on_grey_and_stale_files_give_warning(cli):
    write_scan(Path("scan.h5"), make_scan_header(), make_partial_fourier_scan(KSPACE[:1]))
    assert cli("recon", "scan.h5", "-o", "out.png", *OPTIONS)[0] == 0
    with Image.open("out_phase.png") as picture:
        assert picture.getpixel((128, 128)) == pytest.approx(127.5 * (1 + get_pixels()[3][32, 28] / np.pi), abs=10)

    status, _, errors = cli("recon", "scan.h5", "-o", "out.png", "--method", "sense", "--extra-series", "phase")

    assert (status, "out_noise.png is stale" in errors, "out_phase.png is stale" in errors) == (0, True, False)


def test_unrelated_file_is_not_overwritten(cli):
    write_scan(Path("scan.h5"), make_scan_header(), make_partial_fourier_scan(KSPACE[:1]))
    np.save("out_noise.npy", np.ones(3))

    status, _, errors = cli("recon", "scan.h5", "-o", "out.npy", *OPTIONS)

    assert (status, "out_noise.npy exists" in errors, Path("out.npy").exists()) == (1, True, False)


@pytest.mark.parametrize("value", ["magnitude", "noise;phase", "noise,", "none,noise", 1])
def test_invalid_value_is_rejected_with_choices(value):
    with pytest.raises(zsdugp.SettingsError, match=r"extra_series cannot be .* conventional, noise, phase"):
        ScanSettings(extra_series=value)


@pytest.mark.parametrize(("value", "expected"), [("", []), ("phase, noise,phase", ["phase", "noise"])])
def test_host_parameter_is_normalised(value, expected):
    assert HostSettings().with_parameters([("extraSeries", value)]).extra_series_names == expected
