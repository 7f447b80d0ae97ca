"""ISMRMRD HDF5 files from other writers, and the cost of reading them."""

import shutil
import subprocess

import h5py
import numpy as np
import pytest

from gadget.sinks.hdf5 import write_scan
from gadget.sources.hdf5 import read_scan
from tests.helpers import (
    make_acquisitions,
    nrmse,
    read_pixels,
)
from tests.scans import (
    KSPACE,
    make_scan_header,
)


@pytest.mark.skipif(not shutil.which("ismrmrd_generate_cartesian_shepp_logan"), reason="ismrmrd-tools are not on PATH")
@pytest.mark.parametrize("options", ["", "-a 2", "-a 4 -w 24 -C"])
def test_ismrmrd_generator_file_matches_its_phantom(cli, options):
    command = f"ismrmrd_generate_cartesian_shepp_logan -m 64 -n 0.01 {options} -o scan.h5"
    subprocess.run(command.split(), check=True, capture_output=True)
    assert cli("recon", "scan.h5", "-o", "out.h5", "-q", "--preset", "fast") == (0, "", "")
    with h5py.File("scan.h5") as file:
        phantom, maps = (np.squeeze(file[f"dataset/{name}"][()].view(np.complex64)) for name in ("phantom", "csm"))
    assert max(nrmse(image, np.linalg.norm(phantom * maps, axis=0)) for image in read_pixels("out.h5")) < 0.06


def test_real_cartesian_scan_is_reconstructed_and_epi_is_rejected(cli, reference_data):
    files = reference_data / "data/files"
    assert cli("recon", files / "siemens_skyra_r3.h5", "-o", "out.h5", "-q") == (0, "", "")
    (pixels,) = read_pixels("out.h5")
    assert pixels.shape == (144, 192)
    assert pixels[:15].mean() < 0.03 * pixels[60:80, 30:70].mean()
    assert "EPI" in cli("recon", files / "koma_epi.mrd", "-o", "epi.h5")[2]


def test_acquisitions_are_read_in_blocks(tmp_path, monkeypatch):
    """Reported in ismrmrd-python#65."""
    write_scan(tmp_path / "scan.h5", make_scan_header(), make_acquisitions(KSPACE) * 5)
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *arguments: reads.append(1) or read(*arguments))
    assert len(read_scan(tmp_path / "scan.h5").acquisitions) == 320
    assert len(reads) < 5
