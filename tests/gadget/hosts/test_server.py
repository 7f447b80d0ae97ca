"""Images, settings and concurrency of the MRD server."""

import json
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ismrmrd
import numpy as np
import pytest

import zsdugp
from gadget.pipeline import scheduler
from tests.helpers import make_acquisitions, make_header_xml, simulate_head_scan
from tests.streams import (
    CLOSE,
    GAINS,
    Response,
    add_encoding_limits,
    compute_scaled_nrmse,
    encode_acquisitions,
    encode_config_name,
    encode_configuration,
    encode_parameters,
    encode_request,
    encode_text,
    encode_waveform,
    force_single_slice_batches,
    make_stream_scan,
    open_connection,
    reconstruct_offline,
    send_request,
)
from zsdugp.methods import adaptive, zs_dugp

HEADER, ACQUISITIONS = make_stream_scan()
HEADER_MESSAGE, DATA = encode_text(3, HEADER), encode_acquisitions(ACQUISITIONS)


def get_applied_settings(response):
    return json.loads(response.get_series()[0].meta["zsdugp_settings"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_previews_precede_final_images_that_equal_recon(server, device):
    response = send_request(server, encode_request(pixels="float", device=device))
    assert [(image.image_series_index, image.image_index) for image in response.images] == [
        (series, index) for series in (100, 0) for index in (1, 2, 3)
    ]
    np.testing.assert_array_equal(
        response.get_pixels(), reconstruct_offline(HEADER, ACQUISITIONS, preset="fast", device=device)
    )
    assert 0.01 < compute_scaled_nrmse(response.get_pixels(100), response.get_pixels()) < 0.3
    preview, final = response.images[0].meta, response.images[-1].meta
    assert (preview["SeriesDescriptionAdditional"], preview["zsdugp_method"]) == ("PREVIEW", "sense")
    assert final["SeriesDescriptionAdditional"] == final["SequenceDescriptionAdditional"] == "ZSDUGP"
    assert (final["DataRole"], final["Keep_image_geometry"], final["zsdugp_shortened"]) == ("Image", "1", "0")
    assert [float(cosine) for cosine in final["ImageRowDir"] + final["ImageColumnDir"]] == [1, 0, 0, 0, 1, 0]
    assert not response.texts


@pytest.mark.parametrize(("bits_stored", "max_value"), [(None, 4095), (10, 1023), (16, 32767)])
def test_scanner_receives_integers_with_common_scale(server, bits_stored, max_value):
    parameter = f"<userParameterLong><name>BitsStored</name><value>{bits_stored}</value></userParameterLong>"
    bits = parameter if bits_stored else ""
    header = HEADER.replace(b"</ismrmrdHeader>", f"<userParameters>{bits}</userParameters></ismrmrdHeader>".encode())
    response = send_request(server, encode_request(header, config="pocs"))
    assert (response.get_pixels().dtype, response.get_pixels().max()) == (np.int16, max_value)
    (scale,) = {float(image.meta["zsdugp_scale"]) for image in response.get_series()}
    np.testing.assert_allclose(
        response.get_pixels(), scale * reconstruct_offline(HEADER, ACQUISITIONS, method="pocs"), atol=0.51
    )
    ((centre, width),) = {(image.meta["WindowCenter"], image.meta["WindowWidth"]) for image in response.get_series()}
    assert 0.5 * max_value < float(width) <= max_value
    assert float(centre) == pytest.approx(float(width) / 2, rel=1e-4)
    levels = response.get_pixels(100).max((1, 2))
    np.testing.assert_allclose(levels / levels[0], GAINS, rtol=0.1)


def test_previews_are_not_clipped_for_any_slice_order(server):
    after_noise = send_request(server, encode_request(*make_stream_scan(gains=(0, 1, 2)), config="sense"))
    assert len(after_noise.get_series(100)) == 3
    overflowing = send_request(server, encode_request(*make_stream_scan(gains=(1, 50, 30)), config="sense"))
    assert [image.image_series_index for image in overflowing.images[:3]] == [100, 101, 101]
    assert max(image.data.max() for image in after_noise.images + overflowing.images) <= 4095


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_slices_are_previewed_and_fitted_while_the_scan_runs(server, monkeypatch, device):
    fits, is_fitting, may_finish = [], threading.Event(), threading.Event()

    def solve_when_released(problem, settings, context):
        fits.append(len(problem.kspace))
        is_fitting.set()
        while not may_finish.wait(0.01):
            context.end_step(0)
        return adaptive.solve(problem, settings, context)

    monkeypatch.setattr(zs_dugp, "solve", solve_when_released)
    force_single_slice_batches(monkeypatch)
    response, header = Response(), add_encoding_limits(HEADER, slice=2)
    with open_connection(server) as connection, connection.makefile("rb") as file:
        connection.sendall(
            encode_config_name() + encode_text(3, header) + encode_parameters(pixels="float", device=device)
        )
        for index in range(3):
            connection.sendall(encode_acquisitions(line for line in ACQUISITIONS if line.idx.slice == index))
            assert response.read_message(file).images[-1].slice == index
            assert index == 0 or is_fitting.wait(60)  # the central slice is solved first
        assert fits == [1]
        may_finish.set()
        connection.sendall(CLOSE)
        response.read_until_close(file)
    assert fits == [1, 1, 1]
    np.testing.assert_array_equal(
        response.get_pixels(), reconstruct_offline(HEADER, ACQUISITIONS, preset="fast", device=device)
    )


@pytest.mark.parametrize(
    ("preamble", "expected"),
    [
        (encode_config_name("pocs"), {"method": "pocs"}),
        (encode_config_name("pocs") + encode_parameters(config="homodyne", customconfig=""), {"method": "homodyne"}),
        (
            encode_config_name("sense") + encode_parameters(config="best", method="pocs"),
            {"method": "pocs", "preset": "best"},
        ),
        (
            encode_config_name("sense") + encode_parameters(maxCoils="3", phase_window=8, preview="False"),
            {"max_coils": 3, "phase_window": 8},
        ),
        (encode_config_name("sense") + encode_text(5, "INFO a line of the scanner's log"), {"method": "sense"}),
        (encode_text(2, "pocs"), {"method": "pocs"}),
        (encode_parameters(method="pocs"), {"method": "pocs"}),
    ],
)
def test_config_names_and_parameters_select_settings(server, preamble, expected):
    length = 1026 if preamble[0] == 1 else len(preamble) if preamble[0] == 2 else 0
    response = send_request(
        server,
        preamble[:length] + HEADER_MESSAGE + preamble[length:] + encode_waveform() + DATA + CLOSE,
    )
    assert expected.items() <= get_applied_settings(response).items()
    assert bool(response.get_series(100)) == (b"False" not in preamble)
    assert not response.waveforms


@pytest.mark.parametrize("config", ["../../settings.yaml", "this", "<b>&\n"])
def test_unknown_config_name_only_warns(server, config, tmp_path, monkeypatch):
    response = send_request(server, encode_request(config=config, method="sense"))
    assert len(response.get_series()) == 3
    assert [line[:8] for line in response.texts] == ["WARNING "]
    assert "this" not in sys.modules


def test_chain_xml_supplies_gadget_properties(server):
    inner = "<configuration><property><name>method</name><value> pocs </value></property></configuration>"
    chain = f"<configuration><version>2</version><stream><external>{inner}</external></stream></configuration>"
    assert (
        get_applied_settings(send_request(server, encode_text(2, chain) + HEADER_MESSAGE + DATA + CLOSE))["method"]
        == "pocs"
    )


@pytest.mark.parametrize(
    ("values", "remedy"),
    [
        (encode_parameters(presett="fast"), "did you mean 'preset'"),
        (encode_parameters(timeBudget=-1), "time_budget cannot be"),
        (encode_parameters(maxCoils=4, max_coils=5), "more than once"),
        (encode_text(5, '{"parameters": {"seed": 1, "seed": 2}}'), "more than once"),
        (encode_text(5, '{"parameters": {'), "not valid JSON"),
        (encode_text(5, '{"preset": "fast"}'), "no object named parameters"),
        (encode_parameters(device="cuda:63"), "not available"),
    ],
)
def test_invalid_parameter_is_named_in_error(server, values, remedy):
    response = send_request(server, encode_config_name() + HEADER_MESSAGE + values + DATA + CLOSE)
    assert remedy in response.error
    assert not response.images


def test_client_cannot_override_server_device(start_server):
    assert "runs on the device cpu" in send_request(start_server(device="cpu"), encode_request(device="auto")).error


def test_time_budget_shortens_fit_and_is_reported(server):
    response = send_request(server, encode_request(timeBudget=0.001, pixels="float", preset="best"))
    assert all("shortened" in image.meta["ImageComments"] for image in response.get_series())
    assert {image.meta["zsdugp_shortened"] for image in response.get_series()} == {"1"}
    assert "time budget shortened" in response.texts[0]
    assert compute_scaled_nrmse(response.get_pixels(), reconstruct_offline(HEADER, ACQUISITIONS, preset="fast")) < 0.1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_time_budget_is_met_while_another_scan_is_solved(server, device):
    budgeted_request = encode_request(timeBudget=1e-4, pixels="float", device=device)
    expected = send_request(server, budgeted_request).get_pixels()
    with open_connection(server) as other, other.makefile("rb") as file:
        other.sendall(encode_request(method="paper", paperSteps=100_000, device=device))
        Response().read_message(file)
        for _ in range(3):
            np.testing.assert_array_equal(send_request(server, budgeted_request).get_pixels(), expected)
        other.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def test_parameters_are_accepted_anywhere_before_data(server):
    header, pocs, rest = (
        HEADER_MESSAGE,
        encode_parameters(method="pocs"),
        DATA + CLOSE,
    )
    for preamble in (encode_config_name() + pocs + header, encode_config_name() + header + encode_waveform() + pocs):
        assert get_applied_settings(send_request(server, preamble + rest))["method"] == "pocs"
    assert (
        "arrived after the data"
        in send_request(
            server, encode_config_name() + header + encode_acquisitions(ACQUISITIONS[:2]) + pocs + rest
        ).error
    )


@pytest.mark.parametrize("error", [RuntimeError("no convergence"), zsdugp.ZsdugpError("no convergence")])
def test_previews_are_delivered_when_solve_fails(server, monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(zs_dugp, "solve", raise_error)
    force_single_slice_batches(monkeypatch)
    response = send_request(server, encode_request())
    assert (len(response.get_series(100)), response.get_series()) == (3, [])
    assert "no convergence" in response.error


def test_only_imaging_scans_require_images(server):
    for imageless_request in (encode_request(acquisitions=ACQUISITIONS[:1]), encode_config_name() + CLOSE, CLOSE):
        assert send_request(server, imageless_request) == Response(is_closed=True)
    assert "no acquisitions" in send_request(server, encode_request(acquisitions=[])).error
    calibration = make_acquisitions(
        simulate_head_scan((48, 40), 4).kspace, range(16, 32), flags=[ismrmrd.ACQ_IS_PARALLEL_CALIBRATION]
    )
    assert "no image data" in send_request(server, encode_request(acquisitions=calibration)).error


def test_patient_details_are_not_logged(server, caplog):
    caplog.set_level("DEBUG")
    header, lines = make_header_xml((48, 40)), make_acquisitions(simulate_head_scan((48, 40), 1).kspace)
    assert send_request(server, encode_request(header, lines, "sense")).images
    assert send_request(server, encode_request(header[:-5], lines)).error
    assert "1 image in" in caplog.text
    assert "Private" not in caplog.text


def test_concurrent_scans_are_solved_in_one_thread(server, monkeypatch):
    threads, solve_frames = [], scheduler.solve_with_extra_series
    expected = reconstruct_offline(HEADER, ACQUISITIONS, method="adaptive", preset="fast")
    monkeypatch.setattr(
        scheduler, "solve_with_extra_series", lambda *args: threads.append(threading.get_ident()) or solve_frames(*args)
    )
    with ThreadPoolExecutor(4) as clients:
        requests = [encode_request(method="adaptive", pixels="float")] * 4
        for response in clients.map(send_request, [server] * 4, requests):
            np.testing.assert_array_equal(response.get_pixels(), expected)
    assert threads == threads[:1] * 4


def test_warning_is_sent_only_to_its_client(server):
    with open_connection(server) as other, other.makefile("rb") as file:
        other.sendall(encode_request(config="sense")[:-2])
        response = Response().read_message(file)
        assert (
            "higher than the number of coils"
            in send_request(server, encode_request(method="sense", maxCoils=1)).texts[0]
        )
        other.sendall(CLOSE)
        assert not response.read_until_close(file).texts


def test_connect_mode_uses_gadget_protocol(server):
    response = send_request(
        server,
        encode_configuration(method="pocs") + HEADER_MESSAGE + encode_waveform() + DATA + CLOSE,
    )
    np.testing.assert_array_equal(response.get_pixels(), reconstruct_offline(HEADER, ACQUISITIONS, method="pocs"))
    assert len(response.waveforms) == 1
    rejected = send_request(server, encode_configuration(iterations=5) + HEADER_MESSAGE + DATA + CLOSE)
    assert ("unknown setting 'iterations'" in rejected.errors[0], rejected.texts) == (True, [])


def test_recorded_client_has_lower_nrmse_than_grappa_with_pocs(server, reference_data):
    recorded = (reference_data / "gadgetron/client_to_server.bin").read_bytes()
    response = send_request(
        server, encode_config_name("balanced") + recorded[6 + int.from_bytes(recorded[2:6], "little") :]
    )
    assert compute_scaled_nrmse(response.get_pixels(), np.load(reference_data / "gadgetron/truth.npz")["rss"]) < 0.123


def test_serve_binds_loopback_and_notifies_clients_on_sigterm():
    command = [sys.executable, "-c", "from gadget.cli.main import main; main()", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            (port,) = re.findall(r"listening on 127\.0\.0\.1:(\d+)", process.stderr.readline())
            with open_connection(("127.0.0.1", int(port))) as connection, connection.makefile("rb") as file:
                connection.sendall(encode_request(method="paper"))
                response = Response().read_message(file)
                process.terminate()
                assert "the server is stopping" in response.read_until_close(file).error
            stdout, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, stdout, "Traceback" in stderr) == (128 + signal.SIGTERM, "", False)


def test_port_in_use_is_an_error(server, cli, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    status, _, stderr = cli("serve", "--port", server[1])
    assert (status, "choose another --host or --port" in stderr) == (1, True)
