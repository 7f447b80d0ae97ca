"""Scans that would give a plausible but wrong image are rejected."""

from pathlib import Path

import ismrmrd
import numpy as np
import pytest

import zsdugp
from gadget.mrd.builders import make_header
from gadget.sinks.hdf5 import write_scan
from tests.gadget.assembly.helpers import RANDOM_KSPACE, assemble_scan
from tests.helpers import make_acquisitions, make_header_xml, simulate_volume_kspace
from tests.scans import (
    CALIBRATION_ONLY,
    KSPACE,
    REVERSE,
    make_scan_header,
    make_volume_acquisitions,
    reconstruct_images,
    reconstruct_single_image,
)

MULTIBAND = "<multiband><multiband_factor>2</multiband_factor></multiband>"


@pytest.mark.parametrize(
    ("header", "extra", "message"),
    [
        ({"extra": "<trajectory>radial</trajectory>"}, [], "'radial'"),
        ({"extra": f"<parallelImaging>{MULTIBAND}</parallelImaging>"}, [], "multiband"),
        ({}, make_acquisitions(RANDOM_KSPACE, [3], flags=REVERSE), "EPI"),
        ({}, make_acquisitions(RANDOM_KSPACE, kspace_encode_step_2=1), "3D"),
        ({}, make_acquisitions(RANDOM_KSPACE[:1], [3]), "numbers of channels"),
        ({}, make_acquisitions(RANDOM_KSPACE, position=(0, 0, 10)), "10.0 mm apart"),
        ({}, make_acquisitions(RANDOM_KSPACE, position=(9, 0, 0), average=1), "9.0 mm apart"),
        ({}, make_acquisitions(RANDOM_KSPACE, [3], position=(np.nan, 0, 0)), "position is NaN"),
        ({}, make_acquisitions(RANDOM_KSPACE, [3], phase_dir=(0, 0, 1)), "different directions"),
        ({}, make_acquisitions(RANDOM_KSPACE * np.nan, [3]), "acquisition 24 holds NaN"),
        ({}, make_acquisitions(RANDOM_KSPACE, [3], encoding_space_ref=2), "encoding space 2"),
        ({}, make_acquisitions(RANDOM_KSPACE, [3], discard_post=16), "no samples"),
        ({"centre": 100}, [], "outside the encoded matrix"),
        ({"recon": (60000, 60000)}, [], "4096"),
    ],
)
def test_unsupported_or_inconsistent_scan_is_rejected(header, extra, message):
    with pytest.raises(zsdugp.InputError, match=message):
        assemble_scan(make_header_xml((24, 16), **header), make_acquisitions(RANDOM_KSPACE) + extra)


@pytest.mark.parametrize(("angle_rad", "message"), [(np.pi, "EPI"), (0.2, "non-Cartesian")])
def test_non_cartesian_trajectory_with_cartesian_header_is_rejected(angle_rad, message):
    lines = []
    for line in range(64):
        trajectory = np.arange(-28, 28)[:, None] * [np.cos(angle_rad * line), np.sin(angle_rad * line)]
        lines.append(ismrmrd.Acquisition.from_array(KSPACE[:, line].copy(), trajectory.astype(np.float32)))
    with pytest.raises(zsdugp.InputError, match=message):
        reconstruct_images(make_scan_header(), lines)


def test_equal_slice_and_partition_counters_are_rejected():
    lines = make_volume_acquisitions(simulate_volume_kspace()[None])
    for line in lines:
        line.idx.slice = line.idx.kspace_encode_step_2
    with pytest.raises(zsdugp.InputError, match="may be a volume or slices"):
        reconstruct_single_image(make_header((12, 40, 36), (12, 40, 36)), lines)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (make_acquisitions(KSPACE, flags=CALIBRATION_ONLY), "no image data"),
        (make_acquisitions(KSPACE, range(0, 64, 2)), "coil maps"),
    ],
)
def test_scan_that_gives_no_image_fails_without_output(cli, lines, message):
    """Reported in gadgetron#870."""
    write_scan(Path("scan.h5"), make_scan_header(mode="separate"), lines)
    status, _, errors = cli("recon", "scan.h5", "-o", "out.h5")
    assert (status, message in errors, Path("out.h5").exists()) == (1, True, False)
