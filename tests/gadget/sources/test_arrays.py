"""Axes, crops and size limits of NumPy and fastMRI files."""

import zipfile

import h5py
import numpy as np
import pytest

from tests.helpers import VOLUME_AXES, add_noise, fft, ifft, nrmse, read_pixels, rss, simulate_volume_kspace
from tests.scans import KSPACE, SHAPE, enlarge_fov, make_scan_header
from zsdugp.simulation.scanner import simulate_coil_maps

ZERO_FILL = ("--method", "zero-fill", "--quiet")


@pytest.mark.parametrize("coil_count", [None, 3])
def test_volume_without_contrast_axis_is_recognised(cli, coil_count):
    coil_maps = simulate_coil_maps((40, 36), coil_count)[:, None] if coil_count else 1
    coil_images = ifft(simulate_volume_kspace(), VOLUME_AXES) * coil_maps
    kspace = add_noise(fft(coil_images, VOLUME_AXES), 0.001)
    np.save("scan.npy", kspace)
    status, _, errors = cli("recon", "scan.npy", "-o", "out.npy", *ZERO_FILL)
    assert (status, "partitions of a volume" in errors) == (0, True)
    expected = np.linalg.norm(np.array(coil_images, ndmin=4), axis=0)
    assert nrmse(np.load("out.npy").reshape(expected.shape), expected) < 0.01


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("kspace", (8192, 8192), "must be from 8 to 4096"),
        ("kspace", (64, 4096, 4096), "exceed the limit"),
        ("kspace", (4096, 1, 16, 1, 4096, 4096), "more memory"),
        ("noise", (6, 2**28), "its noise"),
        ("mask", (2**16, 2**16), "its mask"),
    ],
)
def test_oversized_compressed_array_is_rejected_from_its_header(cli, name, shape, message):
    np.savez("scan.npz", **{"other" if name == "kspace" else "kspace": KSPACE})
    with zipfile.ZipFile("scan.npz", "a", zipfile.ZIP_DEFLATED) as archive, archive.open(f"{name}.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<c8", "fortran_order": False, "shape": shape})
    status, _, errors = cli("recon", "scan.npz", "-o", "out.h5")
    assert (status, message in errors) == (1, True)


@pytest.mark.parametrize(
    ("encoded_shape", "recon_shape", "crop_shape"),
    [((64, 112), (61, 55), (61, 55)), ((65, 112), (64, 56), (64, 56)), ((65, 112), (70, 70), (65, 65))],
)
def test_fastmri_crop_starts_at_half_the_size_difference(cli, encoded_shape, recon_shape, crop_shape):
    kspace = enlarge_fov(KSPACE, encoded_shape).astype(np.complex64)
    with h5py.File("scan.h5", "w") as file:
        file["kspace"] = kspace.swapaxes(1, 2)[None]
        file["ismrmrd_header"] = make_scan_header(encoded_shape, recon=recon_shape)
    assert cli("recon", "scan.h5", "-o", "out.h5", *ZERO_FILL)[0] == 0
    first_row, first_column = np.subtract(encoded_shape, crop_shape) // 2
    expected = rss(kspace)[first_row:, first_column:][: crop_shape[0], : crop_shape[1]]
    assert nrmse(read_pixels("out.h5")[0], expected) < 0.01


def test_fastmri_prostate_averages_fill_each_others_lines(cli):
    """The file has twofold phase oversampling and a phase resolution of 75%."""
    kspace = enlarge_fov(KSPACE, (128, 112)).astype(np.complex64)
    stored = kspace[:, 16:112].swapaxes(1, 2)[None]
    with h5py.File("scan.h5", "w") as file:
        file["kspace"] = np.stack([stored * (np.arange(96) % 2 == average % 2) for average in range(3)])
        file["calibration_data"] = stored[..., 32:64]
        file["ismrmrd_header"] = make_scan_header((96, 112), (128, 112), SHAPE)
    assert cli("recon", "scan.h5", "-o", "out.h5", *ZERO_FILL) == (0, "", "")
    kspace[:, :16] = kspace[:, 112:] = 0
    assert nrmse(read_pixels("out.h5")[0], rss(kspace)[32:96, 28:84]) < 0.01

    with h5py.File("scan.h5", "a") as file:
        file["coil_sens_maps"] = 0
    assert "EPI is not supported" in cli("recon", "scan.h5", "-o", "out.h5")[2]
