"""Quantitative maps in every output format."""

import shutil
import subprocess
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image

from gadget.sinks.hdf5 import write_scan
from tests.qalas_scans import (
    FAST_OPTIONS,
    HEADER,
    MAP_NAMES,
    make_qalas_acquisitions,
    reconstruct_maps,
)
from tests.streams import parse_response


def read_dicom():
    files = [pydicom.dcmread(path) for path in sorted(Path("out.dcm").iterdir())][5:]
    assert [file.SeriesDescription for file in files] == list(MAP_NAMES)
    assert files[0].RealWorldValueMappingSequence[0].MeasurementUnitsCodeSequence[0].CodeValue == "ms"
    if shutil.which("dciodvfy"):
        assert b"Error" not in subprocess.run(["dciodvfy", files[0].filename], capture_output=True).stderr
    return [file.pixel_array * float(file.RescaleSlope) for file in files[:2]]


def read_hdf5():
    with h5py.File("out.h5") as file:
        return [file[f"dataset/image_{index}/data"][0, 0, 0] for index in (1, 2)]


READERS = {
    "out.h5": read_hdf5,
    "out.bin": lambda: [parse_response(Path("out.bin").read_bytes()).get_pixels(index)[0] for index in (1, 2)],
    "out.dcm": read_dicom,
    "out.nii.gz": lambda: [nibabel.load(f"out_{name}.nii.gz").get_fdata().T[0] for name in MAP_NAMES][:2],
    "out.npy": lambda: [np.load(f"out_{name}.npy")[0, 0] for name in MAP_NAMES][:2],
}


@pytest.mark.parametrize("name", READERS)
def test_every_format_holds_milliseconds(cli, name):
    write_scan(Path("scan.h5"), HEADER, make_qalas_acquisitions())
    for _ in range(2):
        assert cli("recon", "scan.h5", "-o", name, *FAST_OPTIONS) == (0, "", "")
    np.testing.assert_allclose(READERS[name](), reconstruct_maps()[:2], atol=0.1)


def test_png_maps_are_in_colour_and_unrelated_map_files_are_not_overwritten(cli):
    write_scan(Path("scan.h5"), HEADER, make_qalas_acquisitions())
    for _ in range(2):
        assert cli("recon", "scan.h5", "-o", "out.png", *FAST_OPTIONS)[0] == 0
    with Image.open("out_maps.png") as figure:
        assert np.ptp(np.asarray(figure)[..., :3], axis=2).max() > 100
    Path("out_T2map.nii").write_text("user data")
    status, _, errors = cli("recon", "scan.h5", "-o", "out.nii", *FAST_OPTIONS)
    assert (status, "out_T2map.nii exists" in errors) == (1, True)
    assert [path.name for path in Path().glob("*.nii")] == ["out_T2map.nii"]
