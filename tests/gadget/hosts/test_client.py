"""`zsdugp send`."""

import io
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import h5py
import ismrmrd
import nibabel
import numpy as np
import pytest

import gadget
from gadget.sinks.hdf5 import write_scan
from gadget.sources.measurements import transfer_adjustments
from gadget.sources.simulated_shading import ShadedScan
from tests.helpers import read_pixels
from tests.scans import KSPACE
from tests.streams import CLOSE, encode_acquisitions, encode_text, encode_waveform, make_stream_scan
from tests.twix_files import encode_measurement, encode_multi_raid, make_blocks

HEADER, ACQUISITIONS = make_stream_scan()


@pytest.fixture
def run_send(cli, server):
    write_scan(Path("scan.h5"), HEADER, ACQUISITIONS)
    return lambda *options, port=server[1]: cli("send", "scan.h5", "-o", "sent.h5", "--port", port, *options)


@pytest.mark.parametrize("options", [[], ["--complex", "--method", "pocs"]])
def test_send_writes_previews_and_pixels_equal_to_recon(cli, run_send, options):
    assert run_send(*options, "-q") == (0, "", "")
    assert cli("recon", "scan.h5", "-o", "recon.h5", "--preset", "fast", *options)[0] == 0
    np.testing.assert_array_equal(read_pixels("sent.h5"), read_pixels("recon.h5"))
    with h5py.File("sent.h5") as file:
        assert sorted(file["dataset"]) == ["image_0", "image_100", "xml"]


def test_server_error_becomes_command_error(run_send):
    status, _, stderr = run_send("--device", "cuda:63")
    assert (status, "reported: zsdugp: device cuda:63" in stderr, Path("sent.h5").exists()) == (1, True, False)


def test_noise_measurement_succeeds_without_output(run_send):
    write_scan(Path("scan.h5"), HEADER, ACQUISITIONS[:1])
    assert (run_send()[0], Path("sent.h5").exists()) == (0, False)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_noise_measurement_unblocks_fifo_reader(run_send):
    write_scan(Path("scan.h5"), HEADER, ACQUISITIONS[:1])
    os.mkfifo("sent.h5")
    with subprocess.Popen(["cat", "sent.h5"], stdout=subprocess.PIPE) as reader:
        try:
            assert run_send()[0] == 0
            assert reader.communicate(timeout=20)[0] == b""
        finally:
            reader.kill()


def test_connection_failure_gives_remedy(run_send):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        status, _, stderr = run_send(port=reserved.getsockname()[1])
    assert (status, "start the server" in stderr) == (1, True)


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        (CLOSE, "neither images nor an error"),
        (b"", "truncated"),
        (encode_text(5, "[Stream/external] ERROR: it \x1b[2J failed") + CLOSE, "reported: it [2J failed"),
    ],
    ids=["empty", "truncated", "gadgetron"],
)
def test_whole_scan_is_sent_and_invalid_response_is_reported(run_send, response, expected_error):
    spiral = ismrmrd.Acquisition.from_array(ACQUISITIONS[1].data, np.ones((40, 2), np.float32))
    with closing(ismrmrd.Dataset("scan.h5")) as dataset:
        dataset.append_acquisition(spiral)
        dataset.append_waveform(ismrmrd.Waveform.from_bytes(encode_waveform()[2:]))
    expected_suffix = encode_acquisitions([*ACQUISITIONS, spiral]) + CLOSE

    def receive_scan():
        received = io.BytesIO()
        with listener.accept()[0] as connection:
            while not received.getvalue().endswith(expected_suffix) and received.write(connection.recv(2**20)):
                pass
            connection.sendall(response)
        return received.getvalue()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        received = thread.submit(receive_scan)
        status, _, stderr = run_send("--timeout", 30, port=listener.getsockname()[1])
    assert (status, expected_error in stderr) == (1, True)
    assert received.result().endswith(encode_waveform()[-48:] + expected_suffix)


def test_integer_nifti_scales_back_to_input_units(run_send):
    for pixels in ("float", "integer"):
        assert run_send("-o", f"{pixels}.nii", "--pixels", pixels, "--method", "sense")[0] == 0
    exact, rounded = (nibabel.load(f"{pixels}.nii") for pixels in ("float", "integer"))
    assert rounded.get_data_dtype().kind in "iu"
    np.testing.assert_allclose(rounded.get_fdata(), exact.get_fdata(), atol=exact.get_fdata().max() / 4000)


def test_send_reads_twix(cli, server):
    pytest.importorskip("twixtools", reason="the extra `siemens` is not installed")
    Path("scan.dat").write_bytes(encode_multi_raid(encode_measurement(make_blocks(KSPACE[:2, 24:40, 12:44]))))
    assert cli("send", "scan.dat", "-o", "sent.h5", "--port", server[1], "--method", "zero-fill")[0] == 0
    assert cli("recon", "scan.dat", "-o", "recon.h5", "--method", "zero-fill")[0] == 0
    np.testing.assert_array_equal(read_pixels("sent.h5"), read_pixels("recon.h5"))


def test_integer_extra_series_of_corrected_scan_keep_their_units_in_nifti(cli, server):
    scan, settings = ShadedScan(is_mirrored=True), {"method": "homodyne", "extra_series": "phase,difference"}
    xml, prescan_xml = scan.make_headers()
    xml, prescan = transfer_adjustments([(prescan_xml, scan.make_prescan())], xml)
    write_scan(Path("scan.h5"), xml, prescan + scan.make_readouts()[12:])
    options = "--method", settings["method"], "--extra-series", settings["extra_series"], "--pixels", "integer"

    assert cli("send", "scan.h5", "-o", "out.nii", "--port", server[1], "--quiet", *options) == (0, "", "")

    images = gadget.reconstruct_file("scan.h5", np.float32, **settings)
    assert images[0].meta["zsdugp_intensity_correction"] == "prescan"
    for name, image in zip(("out", "out_phase", "out_difference"), images, strict=True):
        actual = nibabel.load(f"{name}.nii").get_fdata().T
        np.testing.assert_allclose(actual, image.data[0], atol=1e-3 * abs(image.data).max())
