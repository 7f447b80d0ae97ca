from pathlib import Path

import nibabel
import numpy as np
import pytest

import gadget
import zsdugp
from gadget.sinks.hdf5 import write_scan
from tests.helpers import fft, make_acquisitions, read_pixels
from tests.regression.cases import make_slice
from tests.scans import make_scan_header

OBLIQUE = dict(
    zip(
        ("read_dir", "phase_dir", "slice_dir"),
        map(tuple, np.array([[8, 4, 1], [-4, 7, 4], [1, -4, 8]]) / 9),
        strict=True,
    )
)


@pytest.mark.parametrize("vendor", ["", "SIEMENS"])
def test_affine_locates_a_point_where_the_nifti_output_has_it(cli, vendor):
    image = np.zeros((1, 40, 32))
    image[0, 14, 21] = 1
    header = make_scan_header((40, 32), fov=(5, 80, 96), recon=(30, 32), recon_fov=(5, 60, 96), vendor=vendor)
    write_scan(Path("scan.h5"), header, make_acquisitions(fft(image), position=(10, -20, 30), **OBLIQUE))
    assert cli("recon", "scan.h5", "-o", "out.nii", "--method", "zero-fill", "-q")[0] == 0
    expected = nibabel.load("out.nii")

    def locate_peak(pixels, affine):
        return affine @ [*np.unravel_index(pixels.argmax(), pixels.shape), 1]

    (frame,) = gadget.read_kspace("scan.h5")
    result = zsdugp.reconstruct(frame.kspace, frame.mask, frame.calibration, noise=frame.noise, method="zero-fill")
    assert result.image.shape == (1, 1, 40, 32)
    np.testing.assert_allclose(
        locate_peak(abs(result.image[0]).T, frame.affine), locate_peak(expected.get_fdata(), expected.affine), atol=1e-3
    )


def test_reconstruct_file_returns_the_images_of_the_command(cli):
    np.save("scan.npy", make_slice()[0, :, 0])
    assert cli("recon", "scan.npy", "-o", "out.h5", "--method", "pocs", "--complex", "-q")[0] == 0
    (image,) = gadget.reconstruct_file("scan.npy", method="pocs")
    np.testing.assert_array_equal(image.data[0], read_pixels("out.h5"))
    assert image.meta["zsdugp_method"] == "pocs"
