"""The gadget as the `gadgetron` package starts it, with these tests acting as the Gadgetron server."""

import site
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.streams import (
    CLOSE,
    Response,
    compute_scaled_nrmse,
    encode_acquisitions,
    encode_configuration,
    encode_text,
    encode_waveform,
    exchange_messages,
    make_stream_scan,
    reconstruct_offline,
)

HEADER, ACQUISITIONS = make_stream_scan()
HEADER_MESSAGE, DATA = encode_text(3, HEADER), encode_acquisitions(ACQUISITIONS)
HAS_HOOK = any(Path(directory, "zsdugp_gadget.pth").exists() for directory in site.getsitepackages())


@contextmanager
def start_gadget():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        command = [sys.executable, "-m", "gadgetron", str(listener.getsockname()[1]), "gadget", "run"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                with listener.accept()[0] as connection:
                    connection.settimeout(120)
                    yield connection
                stdout, stderr = process.communicate(timeout=60)
            finally:
                process.kill()
    assert (process.returncode, stdout, b"Traceback" in stderr or b"Private" in stderr) == (0, b"", False), stderr


def replay_stream(stream):
    with start_gadget() as connection:
        return exchange_messages(connection, stream)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_pixels_equal_recon_and_waveforms_are_forwarded(device):
    preamble = encode_configuration(preset="fast", seed=3, device=device) + HEADER_MESSAGE
    response = replay_stream(preamble + encode_waveform() + DATA + CLOSE)
    expected = reconstruct_offline(HEADER, ACQUISITIONS, preset="fast", seed=3, device=device)
    np.testing.assert_array_equal(response.get_pixels(), expected)
    assert [struct.pack("<H", 1026) + item.to_bytes() for item in response.waveforms] == [encode_waveform()]
    assert (len(response.get_series(100)), response.texts, response.errors) == (3, [], [])


def test_error_is_sent_before_gadgetron_closes():
    with start_gadget() as connection, connection.makefile("rb") as file:
        connection.sendall(encode_configuration(method="magic") + HEADER_MESSAGE + DATA)
        response = Response().read_message(file)
        assert "method cannot be 'magic'" in response.errors[0]
        connection.sendall(encode_acquisitions(ACQUISITIONS * 200) + CLOSE)
        response.read_until_close(file)


def test_truncated_stream_ends_the_process():
    assert "before its close" in replay_stream(encode_configuration() + HEADER_MESSAGE + DATA[:5000]).errors[0]


@pytest.mark.skipif(not HAS_HOOK, reason="an editable install lacks the start-up hook")
def test_startup_hook_lets_gadget_read_the_preamble():
    assert "before its close" in replay_stream(encode_configuration() + HEADER_MESSAGE[:50]).errors[0]
    patient = b"<subjectInformation><patientBirthdate>Private</patientBirthdate></subjectInformation><measurementI"
    header = encode_text(3, HEADER.replace(b"<measurementI", patient, 1))
    assert replay_stream(encode_configuration(method="pocs") + header + DATA + CLOSE).images


def test_noise_measurement_consumed_upstream_closes_cleanly():
    config = encode_text(2, '<?xml version="1.0"?>\n')
    assert replay_stream(config + HEADER_MESSAGE + CLOSE) == Response(is_closed=True)


def load_recording(directory, name):
    stream = (directory / f"gadgetron/{name}.server_to_gadget.bin").read_bytes()
    return encode_configuration() + stream[6 + int.from_bytes(stream[2:6], "little") :]


def test_recorded_streams_have_lower_nrmse_than_grappa_with_pocs(reference_data):
    truth = np.load(reference_data / "gadgetron/truth.npz")["rss"]
    results = [
        replay_stream(load_recording(reference_data, name)).get_pixels()
        for name in ("a_raw", "b_preprocessed", "c_recondata")
    ]
    assert max(compute_scaled_nrmse(pixels, truth) for pixels in results) < 0.123
    assert compute_scaled_nrmse(results[1], results[2]) < 0.01


def test_image_input_is_rejected_with_remedy(reference_data):
    assert "before the reconstruction" in replay_stream(load_recording(reference_data, "d_grappa_imagearray")).errors[0]
