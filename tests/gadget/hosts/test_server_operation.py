"""The log line, the recordings, the PACS spool and the HTTP endpoint of a server."""

import json
import os
import re
import shutil
import socket
import stat
import time
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from gadget.config import HostSettings
from gadget.hosts.monitoring import Metrics, MonitoringServer
from gadget.hosts.pacs_spool import PacsSpool
from gadget.hosts.raw_archive import RawArchive, Recording
from gadget.hosts.server import ServerServices
from gadget.sinks.pacs import PacsClient
from tests.streams import encode_request, make_stream_scan, parse_response, send_request

REQUEST = encode_request(method="zero-fill", preview=False)


def wait_until(condition):
    end_time = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < end_time
        time.sleep(0.01)
    return result


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def send_http_request(monitoring, path):
    connection = HTTPConnection(*monitoring.server_address)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.fixture(scope="module", autouse=True)
def skip_warm_up():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gadget.hosts.server._warm_up", lambda _: None)
        yield


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    settings = HostSettings(preset="fast", matrix="64x64")
    return ServerServices(raw_archive=RawArchive(tmp_path_factory.mktemp("server") / "raw", 1e6, settings, None))


@pytest.fixture(scope="module")
def server(start_server, services):
    return start_server(services=services, matrix="64x64")


@pytest.fixture
def record_scan(server, services, caplog):
    """A function that sends a stream, and returns the response, its one log line and the finished recording."""

    def send_stream(stream):
        caplog.clear()
        with caplog.at_level("INFO", "gadget"):
            response = send_request(server, stream)
        (line,) = caplog.messages
        path = services.raw_archive.directory / re.search(r" raw=(\S+)", line)[1]
        wait_until(path.exists)
        return response, line, path

    return send_stream


def test_log_line_describes_the_scan_and_escapes_the_protocol_name(record_scan):
    name = 't1 "a"\nERROR\u2028\u009b'
    elements = f"<protocolName>{name}</protocolName></measurementInformation>"
    header = make_stream_scan()[0].replace(b"</measurementInformation>", elements.encode())
    _, line, _ = record_scan(encode_request(header, method="zero-fill", device="cpu"))
    assert line.isprintable()
    assert re.match(r"scan \d+: 3 images in", line)
    assert f"protocol={json.dumps(name)} method=zero-fill preset=fast device=cpu" in line
    assert "matrix=40x48x1 coils=4 acceleration=2 partial_fourier=1x0.75" in line
    assert re.findall(r"(\w+_s)=\d", line) == ["first_image_s", "receive_s", "latency_s"]


def test_replay_equals_the_response_with_server_and_client_settings(record_scan, cli):
    response, _, path = record_scan(stream := encode_request(config="pocs", phaseWindow=16))
    assert path.read_bytes().endswith(stream)
    assert (get_mode(path), get_mode(path.parent)) == (0o600, 0o700)
    assert cli("replay", path, "-o", "out.bin", "-q") == (0, "", "")
    images = parse_response(Path("out.bin").read_bytes()).images
    assert [image.data.shape for image in response.get_series()] == [(1, 1, 64, 64)] * 3
    for image, expected in zip(images, response.images, strict=True):
        np.testing.assert_array_equal(image.data, expected.data, strict=True)
        assert image.meta["zsdugp_settings"] == expected.meta["zsdugp_settings"]
    assert cli("recon", path, "-o", "other.npy", "--method", "zero-fill")[0] == 0
    assert "not a file of `serve --save-raw`" in cli("replay", "out.bin", "-o", "again.h5")[2]


@pytest.mark.parametrize(
    "stream",
    [encode_request(smoothing=99), REQUEST[:-50], REQUEST[:-2] + b"\xff" * 200_000],
    ids=["invalid_setting", "truncated", "damaged"],
)
def test_failed_scan_is_saved_completely_and_replays_its_error(record_scan, cli, stream):
    response, line, path = record_scan(stream)
    error = response.error.partition("zsdugp: ")[2].rstrip("\0")
    assert ("failed after" in line, json.dumps(error) in line, path.read_bytes().endswith(stream)) == (True,) * 3
    status, _, errors = cli("replay", path, "-o", "out.h5")
    assert (status, errors.count("\n"), error in errors) == (1, 1, True)


def test_oversized_scan_is_served_and_deletes_no_recording(server, services, record_scan, caplog):
    path = record_scan(REQUEST)[2]
    before = set(path.parent.iterdir())
    assert send_request(server, b"GET / HTTP/1.0\r\n\r\n").error
    header, acquisitions = make_stream_scan(gains=(1,) * 30)
    assert len(send_request(server, encode_request(header, acquisitions, "zero-fill", preview=False)).images) == 30
    wait_until(lambda: "exceeds --save-raw-gigabytes" in caplog.text)
    assert set(path.parent.iterdir()) == before
    assert services.metrics.registry.get_sample_value("zsdugp_save_raw_failures_total") == 1


def test_quota_deletes_only_the_oldest_recordings(tmp_path):
    def save_recording(archive):
        recording = Recording(archive)
        recording.append(bytes(4000))
        assert recording.commit() is None
        return recording.path

    oldest = save_recording(RawArchive(tmp_path, 1e6, HostSettings(), None))
    copy, link, other = (tmp_path / f"zsdugp-20200101T000000Z-{name}.bin" for name in ("copy", "0" * 8, "1" * 8))
    shutil.copy(oldest, copy)
    link.symlink_to(copy)
    other.write_bytes(bytes(20_000))
    shutil.copy(oldest, oldest.with_suffix(".partial"))
    for path in (oldest, oldest.with_suffix(".partial"), copy, other):
        os.utime(path, (0, 0))
    archive = RawArchive(tmp_path, 10_000, HostSettings(), None)
    newest = [save_recording(archive) for _ in range(2)]
    assert set(tmp_path.iterdir()) == {copy, link, other, *newest}


def test_spool_keeps_a_scan_until_the_pacs_has_stored_it(start_server, tmp_path, monkeypatch, caplog):
    from tests.pacs import start_receiver

    metrics, directory = Metrics(), tmp_path / "spool"
    with start_receiver() as receiver:
        receiver.statuses = [0, 0xA700]
        spool = PacsSpool(PacsClient(receiver.address), directory, metrics)
        address = start_server(services=ServerServices(metrics, pacs_spool=spool))
        assert send_request(address, REQUEST[:-50]).error
        response = send_request(address, encode_request(method="zero-fill"))
        wait_until(lambda: "will be sent again" in caplog.text)
        (scan_directory,) = directory.iterdir()
        assert (get_mode(scan_directory), len(list(scan_directory.iterdir()))) == (0o700, 3)
        assert metrics.registry.get_sample_value("zsdugp_pacs_pending_scans") == 1

        receiver.statuses = [0xA700]  # as after a restart: the first attempt fails, and the periodic one succeeds
        monkeypatch.setattr("gadget.hosts.pacs_spool._RETRY_INTERVAL_S", 0.01)
        with PacsSpool(PacsClient(receiver.address), directory, Metrics()).send_in_background():
            wait_until(lambda: not scan_directory.exists())
    datasets = sorted(receiver.datasets.values(), key=lambda dataset: dataset.InstanceNumber)
    np.testing.assert_allclose(
        [dataset.pixel_array * 4095.0 / 32767 for dataset in datasets], response.get_pixels(), atol=0.1
    )

    directory.rmdir()
    response = send_request(address, REQUEST)
    assert (len(response.images), "will not reach the PACS" in response.texts[0]) == (3, True)


def test_http_endpoint_reports_health_and_scans(start_server):
    services = ServerServices()
    with MonitoringServer(services.metrics, "127.0.0.1", None, 0) as monitoring, monitoring.serve_in_background():
        assert send_http_request(monitoring, "/health")[0] == 503
        address = start_server(services=services)
        assert send_request(address, REQUEST).images
        assert send_request(address, REQUEST[:-50]).error
        assert [send_http_request(monitoring, path)[0] for path in ("/health", "/other")] == [200, 404]
        lines = send_http_request(monitoring, "/metrics")[1].splitlines()
    assert {
        'zsdugp_scans_total{outcome="completed"} 1.0',
        'zsdugp_scans_total{outcome="failed"} 1.0',
        "zsdugp_images_total 3.0",
        "zsdugp_active_scans 0.0",
        "zsdugp_scan_latency_seconds_count 1.0",
    } <= set(lines)


def test_metrics_port_in_use_is_an_error_only_if_requested(cli, monkeypatch, caplog):
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with MonitoringServer(Metrics(), "127.0.0.1", None, port - 10_000) as monitoring:
            monitoring.log_address()
        assert f"port {port} is not available" in caplog.text
        status, _, errors = cli("serve", "--port", 0, "--metrics-port", port)
    assert (status, "--metrics-port" in errors) == (1, True)


def test_serve_validates_its_directories(cli, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    Path("file").touch()
    assert "cannot write to --save-raw file" in cli("serve", "--port", 0, "--save-raw", "file")[2]
    assert "give both --pacs and --pacs-spool" in cli("serve", "--port", 0, "--pacs-spool", "spool")[2]
