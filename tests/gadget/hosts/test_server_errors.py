"""An error ends only its own scan, and the server continues to serve others."""

import gc
import socket
import struct
import threading
import time
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.streams import (
    CLOSE,
    Response,
    encode_acquisitions,
    encode_config_name,
    encode_request,
    encode_text,
    make_stream_scan,
    open_connection,
    send_request,
)
from zsdugp.methods import zs_dugp

HEADER, ACQUISITIONS = make_stream_scan(gains=(1,))
PREAMBLE = encode_config_name() + encode_text(3, HEADER)
VALID_REQUEST = encode_request(HEADER, ACQUISITIONS, "zero-fill")


def encode_acquisition_header(sample_count, coil_count, flags=0):
    head = ACQUISITIONS[1].getHead()
    head.number_of_samples, head.active_channels, head.flags = sample_count, coil_count, flags
    return struct.pack("<H", 1008) + bytes(head)


def serves_valid_scan(address):
    return len(send_request(address, VALID_REQUEST).get_series()) == 1


@given(st.integers(0, len(VALID_REQUEST) - 1) | st.integers(1020, 3500))
def test_truncation_at_any_byte_is_an_error(server, length):
    gc.freeze()
    response = send_request(server, VALID_REQUEST[:length])
    assert "before its close message" in response.error
    assert not response.get_series()


@given(st.integers(0, len(VALID_REQUEST)) | st.integers(1020, 3500), st.binary(min_size=1, max_size=30))
def test_random_bytes_at_any_offset_end_with_close(server, offset, random_bytes):
    gc.freeze()
    response = send_request(server, VALID_REQUEST[:offset] + random_bytes + VALID_REQUEST[offset:])
    assert response.is_closed
    assert not any("the reconstruction failed" in line for line in response.texts)


@pytest.mark.parametrize(
    ("stream", "expected_error"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "neither ISMRMRD HDF5 nor an MRD stream"),
        (encode_config_name() + struct.pack("<HI", 3, 2**32 - 1), "over the limit"),
        (encode_config_name() + struct.pack("<HI", 3, 2**24), "before its close message"),
        (PREAMBLE + encode_acquisition_header(65535, 65535), "declares 65535 coils"),
        (PREAMBLE + encode_acquisition_header(65535, 256), "before its close message"),
        (PREAMBLE + encode_acquisition_header(40, 4, flags=1 << 53), "compression"),
        (PREAMBLE + struct.pack("<HQ", 1023, 2**63), "damaged"),
        (PREAMBLE + struct.pack("<H4Q", 1023, 1, 2, 60000, 60000), "passes the limit of 1 GB"),
        (PREAMBLE + struct.pack("<HHH", 1022, 1, 5) + b"\xff" * 194, "damaged"),
        (PREAMBLE + struct.pack("<H", 1026) + b"\xff" * 40, "declares 65535 channels"),
        (PREAMBLE + struct.pack("<H", 1050), "buckets"),
        (PREAMBLE + encode_acquisitions(ACQUISITIONS[:3]) + PREAMBLE, "second header"),
        (encode_config_name() + encode_acquisitions(ACQUISITIONS) + CLOSE, "no XML header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_declared_size_causes_no_allocation(server, stream, expected_error):
    assert serves_valid_scan(server)
    tracemalloc.start()
    try:
        assert expected_error in send_request(server, stream).error
        assert tracemalloc.get_traced_memory()[1] < 1e7
    finally:
        tracemalloc.stop()
    assert serves_valid_scan(server)


def test_early_error_reaches_client_that_sends_before_reading(server):
    assert "unknown setting" in send_request(server, encode_request(HEADER, ACQUISITIONS * 500, nonsense=1)).error


def test_scan_above_size_limit_is_rejected(start_server):
    address = start_server(max_scan_bytes=2 * len(VALID_REQUEST))
    assert "--max-gigabytes" in send_request(address, encode_request(HEADER, ACQUISITIONS * 3)).error
    assert serves_valid_scan(address)


@pytest.mark.parametrize("length", [0, 500, len(PREAMBLE), len(VALID_REQUEST) - 2])
def test_idle_client_times_out_without_blocking_others(start_server, length):
    address = start_server(timeout_s=0.5)
    with open_connection(address) as idle_client, idle_client.makefile("rb") as file:
        idle_client.sendall(VALID_REQUEST[:length])
        assert serves_valid_scan(address)
        assert "read timed out" in Response().read_until_close(file).error


def test_scan_above_concurrency_limit_is_rejected_until_slot_is_free(start_server):
    address = start_server(max_scan_count=1)
    with open_connection(address), open_connection(address) as first, first.makefile("rb") as file:
        first.sendall(VALID_REQUEST[:-2])
        response = Response().read_message(file)
        assert "busy with 1 scans" in send_request(address, VALID_REQUEST).error
        first.sendall(CLOSE)
        assert len(response.read_until_close(file).get_series()) == 1
    assert serves_valid_scan(address)


def test_solve_is_cancelled_after_client_disconnects(server, monkeypatch):
    has_started, has_stopped = threading.Event(), threading.Event()

    def solve_until_cancelled(problem, settings, context):
        has_started.set()
        try:
            for _ in range(6000):
                context.end_step(0)
                time.sleep(0.01)
        finally:
            has_stopped.set()

    monkeypatch.setattr(zs_dugp, "solve", solve_until_cancelled)
    with open_connection(server) as connection:
        connection.sendall(encode_request(HEADER, ACQUISITIONS))
        assert has_started.wait(60)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert has_stopped.wait(30)
    assert serves_valid_scan(server)
