"""The image does not depend on how a converter has written the scan."""

import json
from pathlib import Path

import numpy as np
import pytest

import zsdugp
from gadget.sinks.hdf5 import write_scan
from tests.helpers import (
    add_noise,
    fft,
    ifft,
    make_acquisition,
    make_acquisitions,
    make_header_xml,
    nrmse,
    read_pixels,
    rss,
    simulate_head_scan,
)
from tests.scans import (
    ADAPTIVE,
    KSPACE,
    PARTIAL_FOURIER_LINES,
    REVERSE,
    SHAPE,
    assert_images_close,
    enlarge_fov,
    flip_about_origin,
    make_partial_fourier_scan,
    make_scan_header,
    reconstruct_magnitude,
    reconstruct_single_image,
)

PADDED = np.pad(KSPACE, ((0, 0), (0, 0), (3, 5)), "edge")
# The header's arguments and the acquisitions of each variant.
VARIANTS = {
    "small units": ({}, make_partial_fourier_scan(KSPACE * 1e-12)),
    "large units": ({}, make_partial_fourier_scan(KSPACE * 1e12)),
    "random order": ({}, make_acquisitions(KSPACE, np.random.default_rng(0).permutation(PARTIAL_FOURIER_LINES))),
    "counted from zero": ({"centre": 12}, make_acquisitions(KSPACE[:, 20:])),
    "no centre": ({"centre": 0}, make_acquisitions(KSPACE[:, 20:])),
    "Philips": ({"centre": 22}, make_acquisitions(KSPACE[:, 20:])),
    "GE": ({"matrix": (44, 56), "fov": SHAPE, "recon": SHAPE}, make_acquisitions(KSPACE[:, 20:])),
    "metres": ({"fov": (0.064, 0.056)}, make_partial_fourier_scan()),
    "reversed": ({}, make_partial_fourier_scan(KSPACE[..., ::-1], flags=REVERSE, center_sample=27)),
    "discarded ends": ({}, make_partial_fourier_scan(PADDED, discard_pre=3, discard_post=5, center_sample=31)),
    "uneven averages": (
        {},
        make_partial_fourier_scan(0.5 * KSPACE)[:20]
        + make_partial_fourier_scan(1.5 * KSPACE, average=1)[:20]
        + make_partial_fourier_scan()[20:],
    ),
    "segments": ({}, [make_acquisition(KSPACE[:, line], line, segment=line % 4) for line in PARTIAL_FOURIER_LINES]),
    "zero channel": ({}, make_partial_fourier_scan(np.concatenate([KSPACE, 0 * KSPACE[:1]]))),
    "oversampled": ({"matrix": (64, 112), "recon": SHAPE}, make_partial_fourier_scan(enlarge_fov(KSPACE, (64, 112)))),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_equivalent_scans_give_same_default_image(name):
    (header_arguments, lines), settings = VARIANTS[name], zsdugp.Settings(preset="fast")
    scale = {"small units": 1e-12, "large units": 1e12}.get(name, 1)
    actual = reconstruct_magnitude(make_scan_header(**header_arguments), lines, settings=settings) / scale
    expected = reconstruct_magnitude(make_scan_header(), make_partial_fourier_scan(), settings=settings)
    assert_images_close(actual, expected)


@pytest.mark.parametrize("average_count", [2, 11])
def test_single_coil_averages_are_aligned_and_give_noise_level(average_count):
    clean, lines = simulate_head_scan((64, 56), 1).clean_kspace, []
    for average, drift in enumerate(np.linspace(-1, 1, average_count)):
        copy = add_noise(clean, 0.05 * average_count**0.5, average) * np.exp(1j * drift)
        copy[:, 50] *= average != 1  # a line that the console dropped
        lines += make_acquisitions(copy, average=average)
    image = reconstruct_single_image(make_header_xml((64, 56)), lines, ADAPTIVE)
    assert nrmse(abs(image.data[0, 0]), rss(clean)) < 0.06
    assert json.loads(image.meta["zsdugp_tuning"])["noise_std"] == pytest.approx(0.05, rel=0.1)


def test_lines_with_equal_counters_are_averaged_with_warning(caplog):
    """Reported in nexus-console#80."""
    xml = make_scan_header(replace=("<y>64<", "<y> 64.0\n<"))
    assert_images_close(reconstruct_magnitude(xml, make_partial_fourier_scan() * 2), tolerance=1e-6)
    assert "set idx.contrast or idx.repetition" in caplog.text


def test_siemens_images_are_flipped():
    """Reported in mrpro#828."""
    lines = make_partial_fourier_scan(fft(np.array([flip_about_origin(coil) for coil in ifft(KSPACE)])))
    assert_images_close(reconstruct_magnitude(make_scan_header(vendor="Siemens Healthineers"), lines), tolerance=0.08)


def test_incomplete_header_is_accepted_and_repairs_are_listed_once(cli):
    """Reported in mrpro#1005."""
    position, trajectory = "<patientPosition>HFS</patientPosition>", "<trajectory>cartesian</trajectory>"
    xml = make_scan_header(replace=(position, "<new>1</new>", trajectory, ""))
    write_scan(Path("scan.h5"), xml, make_partial_fourier_scan() + make_partial_fourier_scan(repetition=1))
    errors = cli("recon", "scan.h5", "-o", "out.h5", "--method", "adaptive", "--preset", "fast")[2]
    assert (errors.count("no patientPosition"), errors.count("no trajectory")) == (1, 1)
    assert_images_close(read_pixels("out.h5")[1], tolerance=1e-6)
