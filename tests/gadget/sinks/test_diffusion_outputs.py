"""BIDS sidecars and DICOM diffusion attributes, from a simulation of the signal in patient coordinates."""

import json
import shutil
import subprocess
from pathlib import Path

import ismrmrd
import nibabel
import numpy as np
import pydicom
import pytest

from gadget.mrd.epi import EpiTiming, format_epi_description
from gadget.sinks.hdf5 import write_scan
from tests.diffusion_scans import encode_b_matrix, format_diffusion
from tests.helpers import make_acquisition, make_acquisitions, make_header_xml
from tests.scans import KSPACE, make_scan_header

OPTIONS = "--method", "zero-fill", "--quiet"
AXES = np.array([[8, 4, 1], [-4, 7, 4], [1, -4, 8]]) / 9  # (read, phase, slice) in LPS
FIBRE = np.array([1, 2, 2]) / 3  # in LPS
DIRECTIONS = np.array([[2, 3, 6], [-3, 6, 2], [6, -2, 3], [3, 2, -6], [-6, 3, 2], [7, 0, 0]]) / 7
WEIGHTINGS = [(0, (0, 0, 0)), *((1000, direction) for direction in DIRECTIONS)]
SIZE, VOXEL_MM, ECHO_SPACING_S, TR_TICKS, SLICE_TICKS = 16, 5, 5e-4, 800, 40


def compute_attenuation(b_value, direction):
    return np.exp(-b_value * (0.3e-3 + 1.2e-3 * np.dot(direction, FIBRE) ** 2))


def simulate_shots(slice_mm, vendor="", axes=AXES, offset_hz=0, blip=1, line_count=SIZE):
    """Return (line, flags, samples) of each echo for a rod along `FIBRE`. Spins precess as exp(-i omega t)."""
    x_mm = VOXEL_MM * (np.arange(SIZE) - SIZE // 2)
    points = x_mm[:, None, None] * axes[1] + x_mm[:, None] * axes[0] + slice_mm * axes[2]  # (y, x, 3)
    along = points @ FIBRE
    density = np.exp(-(along**2) / 200 - (np.square(points).sum(-1) - along**2) / 50)
    echoes = []
    for shot in range(abs(blip)):
        lines = list(range(line_count))[:: np.sign(blip)][shot :: abs(blip)]
        for echo, line in enumerate([line_count // 2] * 3 + lines):
            k = (x_mm[:, None] / VOXEL_MM / SIZE * axes[0] + (line / line_count - 0.5) * axes[1]) / VOXEL_MM
            time_s = ECHO_SPACING_S * (echo + shot / abs(blip))
            samples = np.tensordot(density, np.exp(-2j * np.pi * (points @ k.T + offset_hz * time_s)))[None]
            samples = samples.conj() if vendor == "SIEMENS" else samples
            flags = [ismrmrd.ACQ_IS_PHASECORR_DATA] * (echo < 3) + [ismrmrd.ACQ_IS_REVERSE] * (echo % 2)
            echoes.append((line, flags, samples[:, ::-1] if echo % 2 else samples))
    return echoes


def write_epi_scan(
    weightings=(), counter="repetition", slice_order=(1,), volume_count=1, lists_weightings=True, **options
):
    """Write `scan.h5`. `slice_order` holds the spatial index of each slice in time order."""
    vendor, axes, line_count = options.get("vendor"), options.get("axes", AXES), options.get("line_count", SIZE)
    description = format_epi_description(EpiTiming(0, 10 * SIZE, 0, 0, SIZE, 10), line_count, 3)
    fov_mm = np.multiply(VOXEL_MM, [line_count, SIZE])
    xml = make_header_xml(
        (line_count, SIZE), (SIZE, SIZE), tuple(fov_mm), (fov_mm[1],) * 2, vendor=vendor,
        extra=f"<trajectory>epi</trajectory>{description}",
    )  # fmt: skip
    sequence = "<TR>2000</TR><TE>60</TE><echo_spacing>0.5</echo_spacing>"
    sequence += format_diffusion(weightings, counter) * bool(weightings and lists_weightings)
    xml = xml.replace(b"</encoding>", f"</encoding><sequenceParameters>{sequence}</sequenceParameters>".encode())
    positions_mm = VOXEL_MM * (np.array(slice_order) - np.mean(slice_order))
    shots, readouts = [simulate_shots(position_mm, **options) for position_mm in positions_mm], []
    for volume, weighting in enumerate(weightings or WEIGHTINGS[:1] * volume_count):
        fields = {"user": (0, 0, 0, volume, 0, 0, 0, 0)} if counter == "user_3" else {counter: volume}
        fields |= dict(zip(("read_dir", "phase_dir", "slice_dir"), map(tuple, axes), strict=True))
        if not lists_weightings:
            fields["user_int"] = (*encode_b_matrix(*weighting), 0)
        for index, echoes in enumerate(shots):
            fields |= {"slice": index, "position": tuple(positions_mm[index] * axes[2])}
            fields["acquisition_time_stamp"] = 5000 + volume * TR_TICKS + index * SLICE_TICKS
            scale = compute_attenuation(*weighting)
            readouts += [make_acquisition(scale * samples, line, flags, **fields) for line, flags, samples in echoes]
    write_scan(Path("scan.h5"), xml, readouts)


def compute_moments(volume):
    """Return the centroid (3,) and the principal axis (3,) of `volume` (x, y, z), in voxels."""
    indices, weights = np.indices(volume.shape).reshape(3, -1), volume.ravel() ** 2
    return indices @ weights / weights.sum(), np.linalg.eigh(np.cov(indices, aweights=weights))[1][:, -1]


def assert_tensor_follows_rod(stem):
    """Fit a tensor as FSL does, and compare it with the rod in the voxel array and in patient coordinates."""
    image, b_values, vectors = nibabel.load(f"{stem}.nii"), np.loadtxt(f"{stem}.bval"), np.loadtxt(f"{stem}.bvec")
    volumes, is_flipped = image.get_fdata(), np.linalg.det(image.affine) > 0
    signal = volumes.reshape(-1, len(b_values)).max(0)
    design = np.einsum("v,iv,jv->vij", b_values, vectors, vectors).reshape(-1, 9)
    tensor = np.linalg.lstsq(design, -np.log(signal / signal[0]), rcond=None)[0].reshape(3, 3)
    direction = np.linalg.eigh(tensor)[1][:, -1] * [-1 if is_flipped else 1, 1, 1]
    assert abs(direction @ compute_moments(volumes[..., 0])[1]) > 0.99
    assert abs(image.affine[:3, :3] @ direction * [-1, -1, 1] @ FIBRE) / VOXEL_MM > 0.9999


@pytest.mark.parametrize(("vendor", "slice_sign"), [("", 1), ("", -1), ("SIEMENS", 1)])
def test_bvec_gives_the_tensor_of_an_oblique_fibre(cli, vendor, slice_sign):
    axes = AXES * [[1], [1], [slice_sign]]
    write_epi_scan(WEIGHTINGS, slice_order=range(5), lists_weightings=not vendor, vendor=vendor, axes=axes)
    assert cli("recon", "scan.h5", "-o", "dwi.nii", *OPTIONS) == (0, "", "")
    assert Path("dwi.bval").read_text() == "0" + " 1000" * 6 + "\n"
    assert_tensor_follows_rod("dwi")


@pytest.mark.skipif(
    not (shutil.which("dciodvfy") and shutil.which("dcm2niix")), reason="dciodvfy or dcm2niix is not on PATH"
)
@pytest.mark.parametrize(("vendor", "counter"), [("SIEMENS", "repetition"), ("GE MEDICAL SYSTEMS", "contrast")])
def test_dicom_is_valid_and_dcm2niix_reads_its_weightings(cli, vendor, counter):
    write_epi_scan(WEIGHTINGS, counter, slice_order=range(5), vendor=vendor)
    assert cli("recon", "scan.h5", "-o", "dwi.dcm", *OPTIONS)[0] == 0
    first, *_, last = sorted(Path("dwi.dcm").iterdir())
    assert [pydicom.dcmread(path).DiffusionBValue for path in (first, last)] == [0, 1000]
    for path in (first, last):
        assert b"Error" not in subprocess.run(["dciodvfy", path], capture_output=True).stderr
    subprocess.run(["dcm2niix", "-f", "converted", "-o", ".", "dwi.dcm"], check=True, capture_output=True)
    assert_tensor_follows_rod("converted")


@pytest.mark.parametrize(
    ("vendor", "blip", "line_count"), [("", 1, 16), ("", -1, 16), ("SIEMENS", 1, 20), ("SIEMENS", -2, 16)]
)
def test_json_predicts_the_shift_by_a_frequency_offset(cli, vendor, blip, line_count):
    offset_hz = 200
    write_epi_scan(vendor=vendor, blip=blip, line_count=line_count, offset_hz=offset_hz)
    assert cli("recon", "scan.h5", "-o", "bold.nii", *OPTIONS) == (0, "", "")
    sidecar = json.loads(Path("bold.json").read_text())
    sign = {"j": 1, "j-": -1}[sidecar["PhaseEncodingDirection"]]
    expected_shift = [0, sign * offset_hz * sidecar["EffectiveEchoSpacing"] * SIZE]
    centroid = compute_moments(nibabel.load("bold.nii").get_fdata())[0]
    np.testing.assert_allclose(centroid[:2] - SIZE // 2, expected_shift, atol=0.03)
    assert sidecar["TotalReadoutTime"] == pytest.approx(sidecar["EffectiveEchoSpacing"] * (SIZE - 1))


@pytest.mark.parametrize("vendor", ["SIEMENS", ""])
def test_functional_series_has_slice_timing_in_spatial_order(cli, vendor):
    write_epi_scan(slice_order=(1, 3, 0, 2), volume_count=2, vendor=vendor)
    assert cli("recon", "scan.h5", "-o", "bold.nii.gz", *OPTIONS) == (0, "", "")
    sidecar = json.loads(Path("bold.json").read_text())
    assert (sidecar["SliceTiming"], sidecar["RepetitionTime"], sidecar["EchoTime"]) == ([0.2, 0, 0.3, 0.1], 2, 0.06)
    assert nibabel.load("bold.nii.gz").header.get_zooms()[3] == 2
    assert "Private" not in str(sidecar)
    assert sorted(path.name for path in Path().iterdir()) == ["bold.json", "bold.nii.gz", "scan.h5"]


@pytest.mark.parametrize(
    ("counter", "vendor"),
    [*((name, "") for name in ("average", "contrast", "phase", "set", "segment", "user_3")), ("average", "SIEMENS")],
)
def test_volumes_of_any_counter_stay_separate(cli, counter, vendor):
    weightings = [(0, (0, 0, 0)), (500, FIBRE), (1000, FIBRE)]
    write_epi_scan(weightings, counter, lists_weightings=not vendor, vendor=vendor)
    assert cli("recon", "scan.h5", "-o", "dwi.nii", *OPTIONS) == (0, "", "")
    signal = nibabel.load("dwi.nii").get_fdata().max((0, 1, 2))
    np.testing.assert_allclose(signal / signal[0], np.exp(-1.5e-3 * np.loadtxt("dwi.bval")), rtol=1e-3)
    assert len(signal) == 3


@pytest.mark.parametrize("name", ["dwi.bval", "dwi.json"])
def test_foreign_sidecar_is_kept_and_nothing_is_written(cli, name):
    write_epi_scan(WEIGHTINGS[:2])
    Path(name).write_text("user data")
    status, _, errors = cli("recon", "scan.h5", "-o", "dwi.nii", *OPTIONS)
    assert (status, f"{name} exists and is not an earlier output" in errors) == (1, True)
    assert {path.name for path in Path().iterdir()} == {name, "scan.h5"}
    assert Path(name).read_text() == "user data"


def test_sidecars_are_replaced_only_by_their_own_scan(cli):
    write_epi_scan(WEIGHTINGS[:2])
    for _ in range(2):
        assert cli("recon", "scan.h5", "-o", "dwi.nii", *OPTIONS) == (0, "", "")
    write_epi_scan(WEIGHTINGS[:3])
    assert cli("recon", "scan.h5", "-o", "dwi.nii.gz", *OPTIONS)[0] == 1
    assert Path("dwi.bval").read_text() == "0 1000\n"


def test_other_scans_get_no_sidecar_and_ignore_one(cli):
    write_scan(Path("scan.h5"), make_scan_header(), make_acquisitions(KSPACE))
    Path("image.json").write_text("user data")
    assert cli("recon", "scan.h5", "-o", "image.nii", *OPTIONS)[0] == 0
    assert Path("image.json").read_text() == "user data"
