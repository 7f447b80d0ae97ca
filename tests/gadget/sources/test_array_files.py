"""BART's .cfl and plain MATLAB files."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import savemat

import gadget
import zsdugp
from tests.helpers import simulate_coil_volume, simulate_head_scan, simulate_volume_kspace

KSPACE = simulate_head_scan((24, 20), 4).kspace * (np.arange(24) > 6)[:, None]  # (coil, y, x)


def write_cfl(base_name, array, dimensions):
    Path(f"{base_name}.hdr").write_text(
        f"# Dimensions\r\n{' '.join(map(str, dimensions))} \r\n# Command\r\nphantom\r\n"
    )
    array.astype("<c8").tofile(f"{base_name}.cfl")


def write_hdf5_mat(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in variables.items():
            file[name] = np.rec.fromarrays([array.real.T, array.imag.T], names="real,imag")
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def read_arrays(path):
    return np.stack([frame.kspace for frame in gadget.read_kspace(path)])


@pytest.mark.parametrize("name", ["scan.cfl", "scan.hdr", "scan"])
def test_cfl_dimensions_become_contrasts_repetitions_and_slices(tmp_path, name):
    gains = np.arange(1, 13).reshape(2, 3, 2, 1, 1, 1)  # slice, time, echo
    write_cfl(tmp_path / "scan", gains * KSPACE, [20, 24, 1, 4, 1, 2, 1, 1, 1, 1, 3, 1, 1, 2])
    frames = gadget.read_kspace(tmp_path / name)
    assert len(frames) == 6
    for frame in frames:
        expected = gains[frame.counters["slice"], frame.counters["repetition"]] * KSPACE
        np.testing.assert_allclose(frame.kspace[:, :, 0], expected, rtol=1e-5)


def test_cfl_without_readout_dimension_is_a_slice(tmp_path):
    write_cfl(tmp_path / "scan", KSPACE, [1, 20, 24, 4])
    np.testing.assert_allclose(read_arrays(tmp_path / "scan.cfl")[0, 0, :, 0], KSPACE, rtol=1e-6)


@pytest.mark.parametrize(
    ("dimensions", "message"),
    [([20, 24, 1, 5], "implies"), ([20, 24, 1, 1, 4], "dimension 4"), (["x"], "Dimensions"), (None, "is missing")],
)
def test_invalid_cfl_is_rejected(cli, dimensions, message):
    write_cfl("scan", KSPACE, dimensions or [])
    if dimensions is None:
        Path("scan.hdr").unlink()
    status, _, errors = cli("recon", "scan.cfl", "-o", "out.h5")
    assert (status, message in errors, Path("out.h5").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("write", "name", "kspace", "index"),
    [
        (savemat, "raw", KSPACE, np.s_[0, 0, :, 0]),
        (savemat, "kspace", simulate_coil_volume(8, (24, 20))[0] * np.hanning(9)[:8, None, None] ** 8, np.s_[0, 0]),
        (write_hdf5_mat, "kspace", KSPACE[0], np.s_[0, 0, 0, 0]),
        (write_hdf5_mat, "raw", simulate_volume_kspace(), np.s_[0, 0, 0]),
    ],
)
def test_matlab_array_has_the_readout_first(tmp_path, write, name, kspace, index):
    write(tmp_path / "scan.mat", {name: kspace.T})
    np.testing.assert_allclose(read_arrays(tmp_path / "scan.mat")[index], kspace, atol=1e-4 * abs(kspace).max())


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"kspace": simulate_head_scan((24, 20), 8).kspace}, "no central peak"),
        ({"kspace": np.stack([KSPACE.T] * 2, -1)}, "no central peak"),
        ({"first": KSPACE.T, "second": KSPACE.T}, "holds no k-space"),
        ({"kspace": abs(KSPACE.T)}, "holds no k-space"),
    ],
)
def test_ambiguous_matlab_file_is_rejected(tmp_path, variables, message):
    savemat(tmp_path / "scan.mat", variables)
    with pytest.raises(zsdugp.InputError, match=message):
        gadget.read_kspace(tmp_path / "scan.mat")
