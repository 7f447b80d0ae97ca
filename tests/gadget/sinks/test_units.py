"""Output files preserve positions in mm and the scale of the pixel values."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest

from gadget.sinks.hdf5 import write_scan
from tests.helpers import make_acquisitions
from tests.scans import (
    GROUND_TRUTH,
    KSPACE,
    assert_images_close,
    make_partial_fourier_scan,
    make_scan_header,
)

SENSE_FLAGS = ("--method", "sense", "--quiet")


def test_nifti_affine_has_voxel_size_and_position(cli):
    """Reported in ismrmrd#248."""
    write_scan(Path("scan.h5"), make_scan_header(fov=(5, 128, 56)), make_partial_fourier_scan(position=(10, 20, 30)))
    assert cli("recon", "scan.h5", "-o", "out.nii", *SENSE_FLAGS)[0] == 0
    assert nibabel.load("out.nii").affine.tolist() == [[-1, 0, 0, 18], [0, -2, 0, 44], [0, 0, 5, 30], [0, 0, 0, 1]]


def test_dicom_preserves_contrast_of_small_values(cli):
    """Reported in SIRF#987."""
    lines = make_acquisitions(1e-7 * KSPACE) + make_acquisitions(5e-8 * KSPACE, slice=1, position=(0, 0, 1))
    write_scan(Path("scan.h5"), make_scan_header(), lines)
    assert cli("recon", "scan.h5", "-o", "out.dcm", *SENSE_FLAGS)[0] == 0
    for path, level in zip(sorted(Path("out.dcm").iterdir()), (1e-7, 5e-8), strict=True):
        dataset = pydicom.dcmread(path)
        slope = dataset.RealWorldValueMappingSequence[0].RealWorldValueSlope
        assert_images_close(dataset.pixel_array * slope, level * GROUND_TRUTH)
        assert 100 <= dataset.WindowWidth < 1000
        expected_width = np.quantile(dataset.pixel_array, 0.995) * dataset.RescaleSlope * 1e-7 / level
        assert dataset.WindowWidth == pytest.approx(expected_width, rel=0.01)
