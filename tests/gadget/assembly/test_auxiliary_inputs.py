"""Noise, a reference or coil maps from another file."""

from pathlib import Path

import numpy as np
import pytest

from gadget.sinks.hdf5 import write_scan
from tests.helpers import (
    make_acquisition,
    make_acquisitions,
    nrmse,
    read_pixels,
    simulate_head_scan,
)
from tests.scans import (
    CALIBRATION_ONLY,
    GROUND_TRUTH,
    KSPACE,
    NOISE,
    SENSE,
    SHAPE,
    enlarge_fov,
    make_partial_fourier_scan,
    make_scan_header,
    reconstruct_magnitude,
)
from zsdugp.simulation.scanner import simulate_coil_maps

FAST_FLAGS = ("--method", "adaptive", "--preset", "fast", "--quiet")
SENSE_FLAGS = ("--method", "sense", "--quiet")


def test_external_reference_or_maps_calibrate_scan(cli):
    reference = make_acquisitions(enlarge_fov(5 * KSPACE[:, 20:44, 16:40], (24, 48)), flags=CALIBRATION_ONLY)
    write_scan(Path("reference.h5"), make_scan_header((24, 48), (64, 112), (24, 24), SHAPE), reference)
    maps = simulate_coil_maps((32, 28), 6)
    np.save("maps.npy", maps / np.linalg.norm(maps, axis=0))
    np.save("wide.npy", np.pad(np.load("maps.npy"), ((0, 0), (0, 0), (14, 14))))
    write_scan(Path("scan.h5"), make_scan_header(), make_acquisitions(KSPACE, range(0, 64, 2)))
    assert "over that FOV" in cli("recon", "scan.h5", "-o", "out.h5", "--maps", "wide.npy")[2]

    oversampled_lines = make_acquisitions(enlarge_fov(KSPACE, (64, 112)), range(0, 64, 2))
    write_scan(Path("scan.h5"), make_scan_header((64, 112), recon=SHAPE), oversampled_lines)
    for flags in (("--reference", "reference.h5"), ("--maps", "maps.npy"), ("--maps", "wide.npy")):
        assert cli("recon", "scan.h5", "-o", "out.h5", *flags, *FAST_FLAGS) == (0, "", "")
        assert nrmse(read_pixels("out.h5")[0], GROUND_TRUTH) < 0.04


def test_external_noise_is_matched_by_coil_name(cli):
    """Reported in gadgetron#560."""

    def make_xml(coil_names, elements=""):
        labels = "".join(f"<coilLabel><coilName>{name}</coilName></coilLabel>" for name in coil_names)
        position = "</patientPosition>"
        return make_scan_header(replace=("<relativeRec", f"{labels}<relativeRec", position, position + elements))

    noise = simulate_head_scan(SHAPE, 6, 200).noise * np.arange(1, 7)[:, None] / 4
    dependency = "<measurementDependency><dependencyType>Noise</dependencyType></measurementDependency>"
    write_scan(Path("scan.h5"), make_xml("abcdef", dependency), make_partial_fourier_scan())
    write_scan(Path("noise.h5"), make_xml("fedcba"), [make_acquisition(noise[::-1], flags=NOISE)])
    status, _, errors = cli("recon", "scan.h5", "-o", "alone.h5", *SENSE_FLAGS)
    assert (status, "give it as --noise" in errors) == (0, True)
    assert cli("recon", "scan.h5", "-o", "out.h5", "--noise", "noise.h5", *SENSE_FLAGS) == (0, "", "")
    lines = [make_acquisition(noise, flags=NOISE), *make_partial_fourier_scan()]
    expected = reconstruct_magnitude(make_scan_header(), lines, settings=SENSE)
    assert nrmse(read_pixels("out.h5")[0], expected) < 1e-6 < nrmse(read_pixels("alone.h5")[0], expected)


@pytest.mark.parametrize(
    ("flag", "xml", "lines", "message"),
    [
        ("--reference", make_scan_header(), make_acquisitions(KSPACE[:4]), "has 4 channels"),
        ("--reference", make_scan_header(), make_acquisitions(KSPACE, position=(0, 0, 9)), "no slice with the"),
        ("--reference", make_scan_header(fov=(128, 56)), make_acquisitions(KSPACE), "same FOV"),
        ("--noise", make_scan_header(), make_acquisitions(KSPACE), "no readout flagged"),
        ("--noise", make_scan_header(), [make_acquisition(KSPACE[:4, 0], flags=NOISE)], "has 4 channels"),
        ("--maps", make_scan_header(), make_acquisitions(KSPACE), "not a NumPy file"),
    ],
    ids=range(6),
)
def test_incompatible_auxiliary_file_is_rejected(cli, flag, xml, lines, message):
    write_scan(Path("scan.h5"), make_scan_header(), make_partial_fourier_scan())
    write_scan(Path("other.h5"), xml, lines)
    status, _, errors = cli("recon", "scan.h5", "-o", "out.h5", flag, "other.h5")
    assert (status, message in errors, Path("out.h5").exists()) == (1, True, False)
