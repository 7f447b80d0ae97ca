"""Geometry, capabilities and overwrite protection of each output format."""

import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from matplotlib.image import imread
from scipy.spatial.transform import Rotation

from gadget.pipeline import scheduler
from gadget.sinks.hdf5 import write_scan
from tests.helpers import (
    make_acquisitions,
)
from tests.scans import (
    KSPACE,
    make_partial_fourier_scan,
    make_scan_header,
    make_volume_acquisitions,
)

ZERO_FILL_OPTIONS = ("--method", "zero-fill", "--quiet")
DIRECTIONS = Rotation.from_euler("xyz", (25, -40, 65), degrees=True).as_matrix()  # read, phase, slice
CENTRE = np.array([12.0, -31, 47])
# Three blobs of distinct intensity, in mm from the centre along read, phase and slice, with no mirror symmetry.
BLOB_OFFSETS_MM = np.array([[20.0, 9, 5], [-14, 21, -10], [8, -24, 0]])
BLOB_INTENSITIES = np.array([3, 2, 1])
BLOB_POSITIONS_MM = CENTRE + BLOB_OFFSETS_MM @ DIRECTIONS
NONCONFORMING_ELEMENTS = (
    "<subjectInformation><patientName>Müller^A\\B^c^d^e^f=g\t</patientName><patientID>" + "ü" * 70 + "</patientID>"
    "<patientBirthdate>1980-13-01</patientBirthdate><patientGender>?</patientGender></subjectInformation>"
    "<studyInformation><studyDate>2024-02-29</studyDate><studyTime>13:05:09.5</studyTime>"
    "<studyInstanceUID>01.x</studyInstanceUID></studyInformation>"
    "<sequenceParameters><TR>500</TR><TE>4</TE><TE>8.5</TE></sequenceParameters><measurementInformation>"
)


def write_phantom(is_volume, vendor, shape=(7, 36, 45), voxel_mm=(5, 2.5, 2), slice_sign=1):
    """Write `scan.h5` from the analytic signal equation, with oversampling along every encoded axis."""
    encoded = np.add(shape, (2 * is_volume, 8, 45))
    fov = encoded * voxel_mm
    z, y, x = np.meshgrid(
        *((np.arange(n) - n // 2) / length for n, length in zip(encoded, fov, strict=True)), indexing="ij", sparse=True
    )
    sign, lines = 1 if vendor else -1, []
    directions = dict(
        zip(("read_dir", "phase_dir", "slice_dir"), map(tuple, DIRECTIONS * [[1], [1], [slice_sign]]), strict=True)
    )
    signals = [
        level * np.exp(sign * 2j * np.pi * (x * a + y * b) - 200 * (x**2 + y**2))
        for level, (a, b, _) in zip(BLOB_INTENSITIES, BLOB_OFFSETS_MM, strict=True)
    ]
    for contrast in (0, 1):
        if is_volume:
            kspace = sum(
                signal * np.exp(sign * 2j * np.pi * z * c * slice_sign)
                for signal, c in zip(signals, BLOB_OFFSETS_MM[:, 2], strict=True)
            )
            lines += make_volume_acquisitions(
                kspace[None] / (1 + contrast), position=tuple(CENTRE), contrast=contrast, **directions
            )
        for number, offset_mm in enumerate([] if is_volume else 5 * np.array([-3, -1, 1, 3, -2, 0, 2])):
            kspace = sum(
                signal * (c == offset_mm) for signal, c in zip(signals, BLOB_OFFSETS_MM[:, 2], strict=True)
            ) / (1 + contrast)
            lines += make_acquisitions(
                kspace,
                slice=number,
                position=tuple(CENTRE + offset_mm * DIRECTIONS[2]),
                contrast=contrast,
                **directions,
            )
    recon_fov = np.array(shape) * voxel_mm
    if not is_volume:
        encoded[0], shape, fov[0], recon_fov[0] = 1, (1, *shape[1:]), 4, 4
    sizes = map(tuple, (encoded, fov, shape, recon_fov))
    header = make_scan_header(*sizes, vendor=vendor, replace=("<measurementInformation>", NONCONFORMING_ELEMENTS))
    write_scan(Path("scan.h5"), header, lines)


def assert_blob_positions(values, positions_mm):
    """`positions_mm` (voxel, 3) are in patient coordinates."""
    totals = []
    for blob in BLOB_POSITIONS_MM:
        weights = values**2 * (np.linalg.norm(positions_mm - blob, axis=1) < 12)
        assert np.linalg.norm(weights @ positions_mm / weights.sum() - blob) < 0.1
        totals.append(np.sqrt(weights.sum()))
    np.testing.assert_allclose(totals / totals[-1], BLOB_INTENSITIES, rtol=0.02)


def read_nifti_voxels(path):
    volume = nibabel.load(path)
    values = volume.get_fdata()
    values = values[..., 0] if values.ndim == 4 else values
    indices = np.indices(values.shape).reshape(3, -1).T
    return values.ravel(), nibabel.affines.apply_affine(volume.affine, indices) * (-1, -1, 1)


parametrize_geometries = pytest.mark.parametrize(
    ("is_volume", "vendor", "slice_sign"),
    [(False, "", 1), (False, "SIEMENS", -1), (True, "", -1), (True, "SIEMENS", 1)],
)


@parametrize_geometries
def test_nifti_and_dicom_preserve_the_position_of_an_oblique_phantom(cli, is_volume, vendor, slice_sign):
    write_phantom(is_volume, vendor, slice_sign=slice_sign)
    assert cli("recon", "scan.h5", "-o", "out.nii.gz", *ZERO_FILL_OPTIONS) == (0, "", "")
    assert cli("recon", "scan.h5", "-o", "out", "--format", "dicom", *ZERO_FILL_OPTIONS) == (0, "", "")
    assert_blob_positions(*read_nifti_voxels("out.nii.gz"))
    volume = nibabel.load("out.nii.gz")
    assert volume.shape == (45, 36, 7, 2)
    np.testing.assert_allclose(volume.get_qform(), volume.get_sform(), atol=1e-3)

    files, values, positions_mm = [pydicom.dcmread(path) for path in sorted(Path("out").iterdir())], [], []
    assert [(file.EchoNumbers, file.EchoTime) for file in files] == [(1, 4)] * 7 + [(2, 8.5)] * 7
    assert len({file.RescaleSlope for file in files}) == 1
    for file in files[:7]:
        steps = np.reshape(file.ImageOrientationPatient, (2, 3))[::-1] * np.array(file.PixelSpacing)[:, None]
        values.append(file.pixel_array.ravel().astype(float))
        positions_mm.append(file.ImagePositionPatient + np.indices(file.pixel_array.shape).reshape(2, -1).T @ steps)
    assert_blob_positions(np.concatenate(values), np.concatenate(positions_mm))


@pytest.mark.skipif(
    not (shutil.which("dciodvfy") and shutil.which("dcm2niix")), reason="dciodvfy or dcm2niix is not on PATH"
)
@parametrize_geometries
def test_dciodvfy_accepts_the_dicom_and_dcm2niix_preserves_its_geometry(cli, is_volume, vendor, slice_sign):
    write_phantom(is_volume, vendor, slice_sign=slice_sign)
    assert cli("recon", "scan.h5", "-o", "out.dcm", *ZERO_FILL_OPTIONS)[0] == 0
    validation = subprocess.run(
        ["dciodvfy", min(Path("out.dcm").iterdir())], capture_output=True, text=True, errors="replace"
    )
    assert "MRImage" in validation.stderr
    assert "Error" not in validation.stderr
    subprocess.run(["dcm2niix", "-f", "converted", "-o", ".", "out.dcm"], check=True, capture_output=True)
    assert_blob_positions(*read_nifti_voxels(min(Path().glob("converted*.nii"))))


@pytest.mark.parametrize("name", ["out.nii", "out.nii.gz", "out.npy", "out.png", "out.dcm"])
def test_only_an_earlier_output_is_replaced(cli, name):
    write_scan(Path("scan.h5"), make_scan_header(), make_partial_fourier_scan())
    for _ in range(2):
        assert cli("recon", "scan.h5", "-o", name, *ZERO_FILL_OPTIONS) == (0, "", "")
    user_file = Path(name, "notes.dcm") if name == "out.dcm" else Path(name)
    user_file.write_text("user data")
    status, _, errors = cli("recon", "scan.h5", "-o", name, *ZERO_FILL_OPTIONS)
    assert (status, "not an earlier output" in errors, user_file.read_text()) == (1, True, "user data")
    assert sorted(path.name for path in Path().iterdir()) == [name, "scan.h5"]


def test_dicom_of_another_scan_is_not_overwritten(cli):
    for name in ("a.h5", "b.h5"):
        write_scan(Path(name), make_scan_header(), make_partial_fourier_scan())
    Path("one").mkdir()
    assert cli("recon", "a.h5", "-o", "one", "--format", "dicom", *ZERO_FILL_OPTIONS)[0] == 0
    before = list(Path("one").iterdir())
    assert "another scan's images" in cli("recon", "b.h5", "-o", "one", "--format", "dicom", *ZERO_FILL_OPTIONS)[2]
    assert list(Path("one").iterdir()) == before
    for scans in (("a.h5", "b.h5"), ("b.h5",)):
        assert cli("recon", *scans, "-o", "both", "--format", "dicom", *ZERO_FILL_OPTIONS)[0] == 0
    assert sorted(path.parent.name for path in Path("both").glob("*/*.dcm")) == ["a.dcm", "b.dcm"]


def test_dicom_of_equally_named_arrays_is_distinguished_and_has_no_patient_position(cli):
    for directory, kspace in (("first", KSPACE), ("second", KSPACE[::-1])):
        Path(directory).mkdir()
        np.save(f"{directory}/kspace.npy", kspace)
    assert cli("recon", "first/kspace.npy", "-o", "out.dcm", *ZERO_FILL_OPTIONS)[0] == 0
    (path,) = Path("out.dcm").iterdir()
    before = path.read_bytes()
    assert "another scan's images" in cli("recon", "second/kspace.npy", "-o", "out.dcm", *ZERO_FILL_OPTIONS)[2]
    assert path.read_bytes() == before
    assert pydicom.dcmread(path).PatientPosition == ""


def test_dicom_labels_echoes_counted_from_one_and_phases_and_sets(cli):
    limits = "<contrast><minimum>1</minimum><maximum>2</maximum></contrast></encodingLimits>"
    xml = make_scan_header(
        replace=("<measurementInformation>", NONCONFORMING_ELEMENTS, "</encodingLimits>", limits, "0_0_0_1", "scanner")
    )
    counters = list(np.ndindex(2, 2, 2))
    lines = [
        line for a, b, c in counters for line in make_partial_fourier_scan(KSPACE[:1], set=a, phase=b, contrast=c + 1)
    ]
    write_scan(Path("scan.h5"), xml, lines)
    assert cli("recon", "scan.h5", "-o", "out.dcm", *ZERO_FILL_OPTIONS)[0] == 0
    files = [pydicom.dcmread(path) for path in sorted(Path("out.dcm").iterdir())]
    labels = [(file.ImageComments[:5], file.TemporalPositionIdentifier, file.EchoTime) for file in files]
    assert labels == [(f"set {a}", b + 1, (4, 8.5)[c]) for a, b, c in counters]
    assert files[0].PatientPosition == "HFS"


@pytest.mark.parametrize(("name", "mode"), [("out.h5", 0o600), ("out.dcm", 0o700)])
def test_replaced_output_keeps_its_permissions(cli, name, mode):
    write_scan(Path("scan.h5"), make_scan_header(), make_partial_fourier_scan())
    assert cli("recon", "scan.h5", "-o", name, *ZERO_FILL_OPTIONS)[0] == 0
    Path(name).chmod(mode)
    assert cli("recon", "scan.h5", "-o", name, *ZERO_FILL_OPTIONS)[0] == 0
    assert Path(name).stat().st_mode & 0o777 == mode


def test_numpy_keeps_complex_pixels_and_montage_shows_every_slice(cli):
    lines = [
        line
        for index in range(3)
        for line in make_acquisitions(KSPACE[:1] * (index + 1), slice=index, position=(0, 0, index))
    ]
    write_scan(Path("scan.h5"), make_scan_header(), lines)
    assert cli("recon", "scan.h5", "-o", "out.npy", "--complex", *ZERO_FILL_OPTIONS)[0] == 0
    assert cli("recon", "scan.h5", "-o", "out.png", *ZERO_FILL_OPTIONS)[0] == 0
    assert (np.load("out.npy").shape, np.load("out.npy").dtype) == ((1, 3, 64, 56), np.complex64)
    levels = imread("out.png").reshape(2, 256, 2, 256).mean((1, 3)).ravel()
    np.testing.assert_allclose(levels / levels[0], (1, 2, 3, 0), rtol=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("out.png", "--complex"), "only magnitudes"),
        (("out.nii", "--format", "dicom"), "implies nifti"),
        (("-", "--format", "nifti"), "only an MRD stream"),
        (("out.nii",), "evenly spaced"),
    ],
)
def test_request_beyond_the_format_capabilities_is_refused(cli, arguments, message):
    write_scan(
        Path("scan.h5"),
        make_scan_header(),
        [line for index in range(3) for line in make_partial_fourier_scan(slice=index, position=(0, 0, index**2))],
    )
    status, _, errors = cli("recon", "scan.h5", "-o", *arguments, *ZERO_FILL_OPTIONS)
    assert (status, message in errors, list(Path().iterdir())) == (1, True, [Path("scan.h5")])


def test_scan_without_geometry_is_stacked_with_a_warning(cli):
    zero_directions = dict.fromkeys(("read_dir", "phase_dir", "slice_dir"), (0, 0, 0))
    write_scan(
        Path("scan.h5"),
        make_scan_header(fov=(3, 64, 56)),
        make_partial_fourier_scan(**zero_directions) + make_partial_fourier_scan(slice=1, **zero_directions),
    )
    errors = cli("recon", "scan.h5", "-o", "out.nii", *ZERO_FILL_OPTIONS)[2]
    assert "one position" in errors
    assert "no valid directions" in errors
    assert nibabel.load("out.nii").header.get_zooms() == (1, 1, 3)


def test_irregular_slices_are_refused_for_nifti_before_the_fit(cli, tmp_path, monkeypatch):
    lines = [line for n, z in enumerate((0, 5, 17)) for line in make_partial_fourier_scan(slice=n, position=(0, 0, z))]
    write_scan(tmp_path / "scan.h5", make_scan_header(), lines)
    monkeypatch.setattr(scheduler, "solve_with_extra_series", None)
    assert "evenly spaced" in cli("recon", "scan.h5", "-o", "out.nii")[2]
