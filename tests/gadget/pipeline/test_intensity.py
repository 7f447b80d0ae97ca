"""The intensity correction, from a prescan and from the image."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import ismrmrd
import numpy as np
import pydicom
import pytest
from scipy.ndimage import binary_erosion

import gadget
import zsdugp
from gadget.config import ScanSettings
from gadget.preprocessing.acquisitions import copy_readout
from gadget.sources.measurements import transfer_adjustments
from gadget.sources.simulated_shading import ShadedScan, make_ellipsoid
from tests.helpers import fft, ifft, make_acquisitions, make_random_complex
from tests.qalas_scans import HEADER, make_qalas_acquisitions
from tests.scans import make_scan_header, run_pipeline
from tests.streams import CLOSE, encode_acquisitions, encode_text
from tests.twix_files import Block, encode_measurement, encode_multi_raid

SCAN = ShadedScan()
PRESCAN_FLAGS = [ismrmrd.ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA]


def reconstruct_images(xml, readouts, **settings):
    return list(run_pipeline(xml, readouts, ScanSettings(method="zero-fill", **settings)))


def get_pixels(images):
    return np.array([image.data[0, 0] for image in images])


def compute_spread(pixels, scan=SCAN):
    """Return the ratio of the 98th to the 2nd percentile inside the phantom."""
    low, high = np.percentile(pixels[binary_erosion(make_ellipsoid(scan.positions_mm), np.ones((1, 3, 3)))], [2, 98])
    return high / low


@cache
def make_merged_scan(scan=SCAN):
    """Return the header, the flagged prescan and the scan's own lines."""
    xml, prescan_xml = scan.make_headers()
    return *transfer_adjustments([(prescan_xml, scan.make_prescan())], xml), scan.make_readouts()


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_sagittal_prescan_flattens_axial_slices_by_default(is_mirrored):
    scan = ShadedScan(slice_count=3, is_mirrored=is_mirrored)
    xml, prescan, lines = make_merged_scan(scan)

    corrected, uncorrected = (
        reconstruct_images(xml, prescan + lines, intensity_correction=mode) for mode in ("auto", "off")
    )

    assert compute_spread(get_pixels(corrected), scan) < 1.45 < 4 < compute_spread(get_pixels(uncorrected), scan)
    np.testing.assert_array_equal(get_pixels(uncorrected), get_pixels(reconstruct_images(xml, lines)))
    assert [images[0].meta["zsdugp_intensity_correction"] for images in (corrected, uncorrected)] == ["prescan", "none"]


def test_2d_prescan_in_encoding_space_of_scan_is_used():
    lines = SCAN.make_readouts()
    kspaces = np.stack([line.data for line in lines], 1), fft(make_ellipsoid(SCAN.positions_mm))
    prescan = [line for each in kspaces for line in make_acquisitions(each[:, 12:36, 12:36], flags=PRESCAN_FLAGS)]

    assert compute_spread(get_pixels(reconstruct_images(SCAN.make_headers()[0], prescan + lines))) < 1.3


def change_readouts(readouts, **fields):
    readouts = list(map(copy_readout, readouts))
    for readout in readouts:
        for name, value in fields.items():
            setattr(readout.idx if hasattr(readout.idx, name) else readout, name, value)
    return readouts


DEFECTS = {
    "one pass each": lambda lines: [line for line in lines if line.idx.set],
    "different lines": lambda lines: lines[:-1],
    "lines are missing": lambda lines: [line for line in lines if line.idx.kspace_encode_step_2 < 11],
    "lines are missing;": lambda lines: [line for line in lines if line.idx.kspace_encode_step_1 != 6],
    "NaN": lambda lines: [*lines[:-1], copy_readout(lines[-1], lines[-1].data * np.nan)],
    "no signal": lambda lines: [copy_readout(line, line.data * (1 - line.idx.set)) for line in lines],
    "does not give its FOV": lambda lines: change_readouts(lines, encoding_space_ref=0),
    "table has moved": lambda lines: change_readouts(lines, patient_table_position=(0, 0, 100)),
    "holds only": lambda lines: change_readouts(lines, position=(-100, 0, 0)),
}


@pytest.mark.parametrize("reason", DEFECTS)
def test_unusable_prescan_changes_nothing_and_gives_warning(caplog, reason):
    xml, prescan, lines = make_merged_scan()

    images = reconstruct_images(xml, DEFECTS[reason](prescan) + lines)

    np.testing.assert_array_equal(get_pixels(images), get_pixels(reconstruct_images(xml, lines)))
    assert (reason in caplog.text, images[0].meta["zsdugp_intensity_correction"]) == (True, "none")


def test_prescan_of_earlier_measurement_reaches_dicom(cli):
    xml, prescan_xml = (scan := ShadedScan(is_mirrored=True)).make_headers()
    measurements = (prescan_xml, scan.make_prescan()), (xml, scan.make_readouts())
    stream = b"".join(encode_text(3, header) + encode_acquisitions(lines) for header, lines in measurements)
    Path("scan.bin").write_bytes(stream + CLOSE)

    assert cli("recon", "scan.bin", "-o", "out.dcm", "--method", "zero-fill", "--quiet") == (0, "", "")

    (file,) = map(pydicom.dcmread, Path("out.dcm").iterdir())
    assert (compute_spread(file.pixel_array[None]) < 1.5, file.ImageType[-1]) == (True, "NORM")
    assert "intensity corrected from the prescan" in file.ImageComments


def encode_twix_measurement(readouts, size, fov_mm, quaternion, is_volume, **parameters):
    """Each quaternion's read direction opposes the simulated one, so the readouts are reversed, and oversampled."""
    blocks = []
    for line in readouts:
        projection = np.pad(np.roll(ifft(line.data, (-1,))[:, ::-1], 1, -1), [(0, 0), (size // 2, size // 2)])
        counters = {"line": line.idx.kspace_encode_step_1, "partition": line.idx.kspace_encode_step_2}
        fields = {"centre": (size, size // 2, size // 2 * is_volume), "quaternion": quaternion}
        blocks.append(Block(fft(projection, (-1,)), 0, {**counters, "set": line.idx.set}, **fields))
    names = ("dReadoutFOV", "dPhaseFOV", "dThickness")[: 2 + is_volume]
    ascconv = {f"sSliceArray.asSlice[0].{name}": fov_mm for name in names}
    ascconv |= {"sKSpace.ucDimension": 4, "sKSpace.lImagesPerSlab": size} if is_volume else {}
    return encode_measurement(blocks, size, "ABCD", ascconv=ascconv, i3DFTLength=size, **parameters)


def test_prescan_of_twix_file_is_used(tmp_path):
    scan = ShadedScan(is_mirrored=True)
    adjustment = encode_twix_measurement(scan.make_prescan(), 16, 400.0, [0.5] * 4, True, tProtocolName="AdjCoilSens")
    measurement = encode_twix_measurement(scan.make_readouts(), 48, 240.0, Block.quaternion, False)
    (tmp_path / "scan.dat").write_bytes(encode_multi_raid(adjustment, measurement))

    (image,) = gadget.reconstruct_file(tmp_path / "scan.dat", np.float32, method="zero-fill")

    assert compute_spread(np.roll(image.data[0, ..., ::-1], 1, -1)) < 1.5


def add_lesion(positions_mm):
    return make_ellipsoid(positions_mm) * (1 + 0.2 * (np.linalg.norm(positions_mm - [25, 15, 0], axis=-1) < 22))


@pytest.mark.parametrize("slice_count", [1, 5])
def test_image_field_flattens_phantom_and_keeps_lesion(slice_count):
    scan = ShadedScan(64, slice_count, add_lesion)
    anatomy = add_lesion(scan.positions_mm)

    images = reconstruct_images(scan.make_headers()[0], scan.make_readouts(), intensity_correction="image")

    pixels = get_pixels(images)
    assert compute_spread(pixels / anatomy.clip(1), scan) < 1.2
    assert pixels[anatomy > 1].mean() / np.median(pixels[anatomy == 1]) == pytest.approx(1.2, abs=0.03)
    assert json.loads(images[0].meta["zsdugp_settings"])["intensity_correction"] == "image"


@pytest.mark.parametrize("is_streaming", [True, False])
def test_one_gain_serves_repetitions_and_extra_series(is_streaming):
    xml, first = SCAN.make_headers()[0], SCAN.make_readouts()
    readouts = first + change_readouts(replace(SCAN, anatomy=add_lesion).make_readouts(), repetition=1)
    settings = {"streaming": is_streaming, "extra_series": "conventional,phase"}

    corrected, uncorrected = (
        reconstruct_images(xml, readouts, intensity_correction=mode, **settings) for mode in ("image", "off")
    )

    gain = get_pixels(reconstruct_images(xml, first, intensity_correction="image"))[0] / uncorrected[0].data[0, 0]
    for actual, expected in zip(corrected, uncorrected, strict=True):
        is_phase = actual.image_type == ismrmrd.IMTYPE_PHASE
        np.testing.assert_allclose(actual.data, expected.data * (1 if is_phase else gain), rtol=1e-5, atol=1e-6)


def test_quantitative_maps_are_not_corrected():
    corrected, uncorrected = (
        reconstruct_images(HEADER, make_qalas_acquisitions(), qalas="published", intensity_correction=mode)
        for mode in ("image", "off")
    )

    np.testing.assert_array_equal(get_pixels(corrected[5:]), get_pixels(uncorrected[5:]))
    assert [image.meta["zsdugp_intensity_correction"] for image in corrected] == ["image"] * 5 + ["none"] * 4


def test_noise_alone_is_not_corrected(caplog):
    readouts = make_acquisitions(make_random_complex(1, 64, 56))

    (image,) = reconstruct_images(make_scan_header(), readouts, intensity_correction="image")

    assert (image.meta["zsdugp_intensity_correction"], "no tissue" in caplog.text) == ("none", True)


def test_invalid_mode_is_rejected_with_choices():
    with pytest.raises(zsdugp.SettingsError, match=r"intensity_correction cannot be 'on': .*'image' or 'off'"):
        ScanSettings(intensity_correction="on")
