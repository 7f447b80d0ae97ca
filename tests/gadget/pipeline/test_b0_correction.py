import nibabel
import numpy as np
import pytest
from scipy.io import savemat

import gadget
from gadget.sinks.hdf5 import write_scan
from gadget.sources.b0_maps import parse_polynomial
from tests.distortion_scans import FIELD_HZ, PIXEL_BANDWIDTH_HZ, SHAPE, SHIFT_US, assert_discs_restored, encode_discs
from tests.helpers import fft, ifft, make_acquisitions, read_pixels
from tests.scans import REVERSE, enlarge_fov, flip_about_origin, make_scan_header
from zsdugp import InputError

DWELL_US = 1e6 / (PIXEL_BANDWIDTH_HZ * SHAPE[1])
FOV_MM = (160, 192)
HEADER = make_scan_header(SHAPE, FOV_MM)
RECON = ("recon", "scan.h5", "-o", "images.h5", "--method", "zero-fill", "--quiet")


def write_discs(path, kspace=None, header=HEADER, sample_time_us=DWELL_US, **fields):
    kspace = encode_discs() if kspace is None else kspace
    write_scan(path, header, make_acquisitions(kspace[None], sample_time_us=sample_time_us, **fields))


def reconstruct_discs(cli, *options):
    status, _, error = cli(*RECON, *options)
    assert status == 0, error
    return read_pixels("images.h5")


def test_coarse_numpy_map_corrects_an_oversampled_readout(cli, tmp_path):
    header = make_scan_header((80, 192), (160, 384), SHAPE, FOV_MM)
    write_discs(tmp_path / "scan.h5", enlarge_fov(encode_discs()[None], (80, 192))[0], header, DWELL_US / 2)
    np.save("b0.npy", FIELD_HZ[::4, ::4])
    assert_discs_restored(reconstruct_discs(cli, "--b0-map", "b0.npy", "--matrix", "192x160")[0, ::2, ::2])


def test_reversed_echo_is_displaced_the_other_way(cli, tmp_path):
    reversed_kspace = encode_discs(field_hz=-FIELD_HZ)[None, :, ::-1]
    lines = make_acquisitions(encode_discs()[None], sample_time_us=DWELL_US)
    lines += make_acquisitions(reversed_kspace, sample_time_us=DWELL_US, contrast=1, flags=REVERSE)
    write_scan(tmp_path / "scan.h5", HEADER, lines)
    np.save("b0.npy", FIELD_HZ)
    first, second = reconstruct_discs(cli, "--b0-map", "b0.npy")
    assert_discs_restored(first)
    assert_discs_restored(second)


def test_nifti_map_is_resampled_by_its_affine(cli, tmp_path):
    write_discs(tmp_path / "scan.h5")
    # The axes are swapped, and each increases in RAS where the scan's decreases.
    affine = np.array([[0, 2, 0, -94], [2, 0, 0, -78], [0, 0, 5, 0], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(FIELD_HZ[::-1, ::-1, None], affine), "b0.nii.gz")
    assert_discs_restored(reconstruct_discs(cli, "--b0-map", "b0.nii.gz")[0])
    affine[0, 3] += 60
    nibabel.save(nibabel.Nifti1Image(FIELD_HZ[::-1, ::-1, None], affine), "b0.nii.gz")
    assert "outside the FOV of the B0 map" in cli(*RECON, "--b0-map", "b0.nii.gz")[2]
    (tmp_path / "b0.json").write_text('{"Units": "rad/s"}')
    assert "unit 'rad/s'" in cli(*RECON, "--b0-map", "b0.nii.gz")[2]


def test_marge_polynomial_is_evaluated_at_negated_scanner_coordinates(tmp_path):
    rows, columns = np.indices(SHAPE)
    z, x = -(0.002 * (columns - 48) + 0.01), -0.002 * (rows - 40)
    field_hz = 42.577478e6 * (2e-6 - 1.5e-4 * x + 2e-3 * z**2 + 1e-3 * z * x)
    geometry = {"position": (0, 0, 10), "read_dir": (0, 0, 1), "phase_dir": (1, 0, 0), "slice_dir": (0, 1, 0)}
    write_discs(tmp_path / "scan.h5", encode_discs(field_hz=field_hz), **geometry)
    (tmp_path / "fit.txt").write_text("2e-06 -0.00015*(x**1) + 0.002*(z**2) + 0.001*(z**1)*(x**1) + -3.0*(y**3)\n")
    (image,) = gadget.reconstruct_file(tmp_path / "scan.h5", b0_map=tmp_path / "fit.txt", method="zero-fill")
    assert_discs_restored(image.data[0, 0])
    assert "b0_max_displacement" in image.meta["zsdugp_tuning"]


@pytest.mark.parametrize("text", ["", "x y", "*x", "1 +", "(x", "2*abs(x)", "1e-6*lpmv(0, 1, z)", "x**99", "x/2"])
def test_other_expressions_are_refused(text):
    with pytest.raises(InputError, match=r"not a polynomial|degree"):
        parse_polynomial(text)


@pytest.mark.parametrize("vendor", ["", "SIEMENS"])
def test_shifted_scan_gives_the_field(cli, tmp_path, vendor):
    for name, shift_us in (("scan.h5", 0), ("shifted.h5", SHIFT_US)):
        kspace = encode_discs(shift_us)
        kspace = fft(flip_about_origin(ifft(kspace)).conj()) if vendor else kspace
        write_discs(tmp_path / name, kspace, make_scan_header(SHAPE, FOV_MM, vendor=vendor))
    assert_discs_restored(reconstruct_discs(cli, "--b0-scan", "shifted.h5", "--b0-shift-us", SHIFT_US)[0])
    assert "b0_shift_us is 0" in cli(*RECON, "--b0-scan", "shifted.h5")[2]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"b0_hz": FIELD_HZ.T}, "FOVs or axis orders differ"),
        ({"b0_hz": FIELD_HZ, "voxel_mm": [5, 3, 3]}, "covers [240, 288] mm"),
        ({"b0_hz": FIELD_HZ / 42.58e6}, "probably in T"),
    ],
)
def test_invalid_map_is_refused_without_output(cli, tmp_path, arrays, message):
    write_discs(tmp_path / "scan.h5")
    np.savez("b0.npz", **arrays)
    assert message in cli(*RECON, "--b0-map", "b0.npz")[2]
    assert not (tmp_path / "images.h5").exists()


def test_setting_replaces_a_missing_dwell_time(cli, tmp_path):
    write_discs(tmp_path / "scan.h5", sample_time_us=0)
    np.save("b0.npy", FIELD_HZ)
    assert "give pixel_bandwidth_hz" in cli(*RECON, "--b0-map", "b0.npy")[2]
    assert_discs_restored(reconstruct_discs(cli, "--b0-map", "b0.npy", "--pixel-bandwidth-hz", PIXEL_BANDWIDTH_HZ)[0])


def test_marge_acquisition_time_gives_the_bandwidth(tmp_path):
    savemat(tmp_path / "scan.mat", {"kSpace3D": encode_discs()[None], "acqTime": 1000 / PIXEL_BANDWIDTH_HZ})
    np.save(tmp_path / "b0.npy", FIELD_HZ)
    (image,) = gadget.reconstruct_file(tmp_path / "scan.mat", b0_map=tmp_path / "b0.npy", method="zero-fill")
    assert_discs_restored(image.data[0, 0])
