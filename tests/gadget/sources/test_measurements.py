"""Inputs with several measurements or images give the scan with its noise, or an error."""

import struct
from pathlib import Path

import h5py
import ismrmrd
import numpy as np
import pytest

import zsdugp
from gadget.cli.inputs import read_input
from gadget.sinks.hdf5 import write_scan
from tests.helpers import make_acquisition, make_acquisitions, make_random_complex, nrmse
from tests.scans import GROUND_TRUTH, KSPACE, NOISE, make_scan_header, reconstruct_images
from tests.streams import CLOSE, encode_acquisitions, encode_text

ZERO_FILL = zsdugp.Settings(method="zero-fill")
LINES = make_acquisitions(KSPACE[:3], range(30, 34))
NOISE_SAMPLES = make_random_complex(3, 16).astype(np.complex64)


def make_labelled_header(coil_names, protocol_name="scan"):
    labels = "".join(f"<coilLabel><coilName>{name}</coilName></coilLabel>" for name in coil_names)
    protocol = f"</patientPosition><protocolName>{protocol_name}</protocolName>"
    return make_scan_header(replace=("<relativeRec", f"{labels}<relativeRec", "</patientPosition>", protocol))


def write_measurements(path, layout, measurements):
    if layout != "groups":
        separator = CLOSE if layout == "streams" else b""
        path.write_bytes(
            separator.join(encode_text(3, xml) + encode_acquisitions(lines) for xml, lines in measurements) + CLOSE
        )
        return
    for index, (xml, lines) in enumerate(measurements):
        write_scan(part_path := path.with_name(f"part_{index}.h5"), xml, lines)
        with h5py.File(part_path) as part, h5py.File(path, "a") as file:
            part.copy("dataset", file, f"dataset_{index}" if index else "dataset")


@pytest.mark.parametrize("layout", ["headers", "streams", "groups"])
@pytest.mark.parametrize("protocol_name", ["noise", "AdjCoilSens"])
def test_adjustment_noise_is_transferred_in_channel_order_of_scan(tmp_path, layout, protocol_name):
    adjustment = [make_acquisition(NOISE_SAMPLES, flags=NOISE)] + LINES * (protocol_name == "AdjCoilSens")
    scan_xml = make_labelled_header("cab")
    measurements = [(make_labelled_header("abc", protocol_name), adjustment), (scan_xml, LINES)]
    write_measurements(tmp_path / "scan", layout, measurements)

    message, (noise, *lines) = read_input(tmp_path / "scan")

    assert (message.body, lines) == (scan_xml, LINES)
    np.testing.assert_array_equal(noise.data, NOISE_SAMPLES[[2, 0, 1]])


@pytest.mark.parametrize("layout", ["headers", "streams", "groups"])
def test_second_scan_is_rejected(tmp_path, layout):
    write_measurements(tmp_path / "scan", layout, [(make_scan_header(), LINES)] * 2)
    with pytest.raises(zsdugp.InputError, match=r"second scan|2 scans"):
        list(read_input(tmp_path / "scan")[1])


def test_second_array_in_npy_file_is_rejected(tmp_path):
    with (tmp_path / "scan.npy").open("wb") as file:
        np.save(file, KSPACE)
        np.save(file, KSPACE)
    with pytest.raises(zsdugp.InputError, match="second array"):
        read_input(tmp_path / "scan.npy")


def test_ndarray_message_is_skipped(tmp_path):
    array_message = struct.pack("<4H2Q", 1030, 5, 0, 2, 2, 3) + bytes(24)
    (path := Path(tmp_path, "scan")).write_bytes(
        encode_text(3, make_scan_header()) + array_message + encode_acquisitions(LINES) + CLOSE + bytes(8)
    )
    assert list(read_input(path)[1]) == LINES


@pytest.mark.parametrize("user_index", range(8))
def test_repeated_lines_with_different_user_counters_are_rejected(user_index):
    lines = make_acquisitions(KSPACE) + make_acquisitions(KSPACE)
    for line in lines[64:]:
        line.idx.user[user_index] = 1
    if user_index in (5, 6):
        assert len(reconstruct_images(make_scan_header(), lines, ZERO_FILL)) == 1
    else:
        with pytest.raises(zsdugp.InputError, match=rf"idx.user\[{user_index}\]"):
            reconstruct_images(make_scan_header(), lines, ZERO_FILL)


@pytest.mark.parametrize("defect", [None, "no trajectory", "ramp sampling", "centric order"])
def test_trajectory_other_is_accepted_only_on_cartesian_grid(defect):
    kx, ky, lines = np.linspace(-0.5, 0.5, 56), np.linspace(-0.5, 0.5, 64), []
    for line in range(64):
        coordinates = (
            np.sin(kx) if defect == "ramp sampling" else kx,
            (abs(ky) if defect == "centric order" else ky)[line],
        )
        trajectory = None if defect == "no trajectory" else np.stack(np.broadcast_arrays(*coordinates), 1, dtype="f4")
        lines.append(ismrmrd.Acquisition.from_array(KSPACE[:, line].copy(), trajectory))
        lines[-1].idx.kspace_encode_step_1 = line
    xml = make_scan_header(replace=("cartesian", "other"))
    if defect:
        with pytest.raises(zsdugp.InputError, match="non-Cartesian"):
            reconstruct_images(xml, lines, ZERO_FILL)
    else:
        assert nrmse(abs(reconstruct_images(xml, lines, ZERO_FILL)[0, 0]), GROUND_TRUTH) < 0.03
