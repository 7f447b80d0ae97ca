"""Readouts are sorted by their flags and counters into noise, calibration data and frames."""

from pathlib import Path

import h5py
import ismrmrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zsdugp
from gadget.sinks.hdf5 import write_scan
from tests.gadget.assembly.helpers import RANDOM_KSPACE, assemble_scan, assert_placed
from tests.helpers import make_acquisition, make_acquisitions, make_header_xml, read_pixels
from tests.scans import (
    CALIBRATION_ONLY,
    KSPACE,
    assert_images_close,
    make_partial_fourier_scan,
    make_scan_header,
    reconstruct_magnitude,
)


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 5), min_size=1, max_size=8, unique=True))
def test_readouts_with_different_counters_stay_separate(counters):
    names = ("slice", "repetition", "set", "phase", "contrast")
    acquisitions = [
        make_acquisition(np.full((1, 8), index + 1), 4, **dict(zip(names, values, strict=True)))
        for index, values in enumerate(counters)
    ]
    actual = {
        tuple(getattr(lines[0].idx, name) for name in names): kspace.real.max()
        for assembled in assemble_scan(make_header_xml((8, 8)), acquisitions)
        for lines, kspace in zip(assembled.frame.contrasts, assembled.kspace, strict=True)
    }
    assert actual == {values: index + 1 for index, values in enumerate(counters)}


def test_each_counter_and_encoding_space_gives_an_image(cli):
    xml = make_scan_header().decode()
    encoding = xml[xml.index("<encoding>") : xml.index("</ismrmrdHeader>")]
    xml = xml.replace(encoding, encoding + encoding.replace("<y>64<", "<y>32<").replace("<center>32<", "<center>16<"))
    lines = make_acquisitions(KSPACE[:2, 16:48], encoding_space_ref=1)
    for index, values in enumerate(np.ndindex(*[2] * 5)):
        counters = dict(zip(("repetition", "set", "phase", "slice", "contrast"), values, strict=True))
        lines += make_acquisitions(KSPACE[:2] * (index + 1), position=(0, 0, counters["slice"]), **counters)
    write_scan(Path("scan.h5"), xml.encode(), lines)
    assert cli("recon", "scan.h5", "-o", "out.h5", "--method", "zero-fill")[0] == 0
    levels = read_pixels("out.h5").mean((1, 2))
    np.testing.assert_allclose(levels / levels[0], np.arange(1, 33), rtol=0.02)
    with h5py.File("out.h5") as file:
        assert file["dataset/image_1/data"].shape == (1, 1, 1, 32, 56)
    assert "form no single array" in cli("recon", "scan.h5", "-o", "out.nii", "--method", "zero-fill")[2]


@pytest.mark.parametrize("flag", [19, 23, 24, 26, 27, 28, 29, 30, 31])
def test_non_imaging_readouts_are_ignored(flag):
    lines = [make_acquisition(np.ones((5, 40)), 12, [flag]), *make_acquisitions(RANDOM_KSPACE)]
    (assembled,) = assemble_scan(make_header_xml((24, 16)), lines)
    assert_placed(assembled, RANDOM_KSPACE)


@pytest.mark.parametrize("flag", [ismrmrd.ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA, ismrmrd.ACQ_IS_NOISE_MEASUREMENT])
def test_body_coil_readouts_are_ignored(flag):
    """Reported in mrpro#309."""
    lines = make_acquisitions(KSPACE[:2], flags=[flag]) + make_partial_fourier_scan()
    assert_images_close(reconstruct_magnitude(make_scan_header(), lines), tolerance=1e-6)


def test_noise_scans_are_pooled_and_scaled_to_bandwidth():
    flags = [ismrmrd.ACQ_IS_NOISE_MEASUREMENT, ismrmrd.ACQ_IS_DUMMYSCAN_DATA]
    noise = [make_acquisition(np.ones((2, 30)), 0, flags, sample_time_us=20, center_sample=0)] * 2
    (assembled,) = assemble_scan(make_header_xml((24, 16)), noise + make_acquisitions(RANDOM_KSPACE, sample_time_us=5))
    np.testing.assert_allclose(assembled.noise, np.full((2, 60), 2))


def test_scan_without_image_data_is_rejected():
    with pytest.raises(zsdugp.InputError, match="no image data"):
        assemble_scan(make_header_xml((24, 16)), make_acquisitions(RANDOM_KSPACE, flags=CALIBRATION_ONLY))
