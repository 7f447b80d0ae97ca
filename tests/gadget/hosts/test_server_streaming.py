"""Dynamic series, volumes and idle or non-reading clients on the MRD server."""

import socket
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from gadget.sinks.hdf5 import write_scan
from tests.helpers import make_acquisitions, make_header_xml, read_pixels, simulate_head_scan, simulate_volume_kspace
from tests.scans import make_scan_header, make_volume_acquisitions
from tests.streams import (
    CLOSE,
    Response,
    encode_config_name,
    encode_request,
    encode_text,
    open_connection,
    reconstruct_offline,
    send_request,
)

SHAPE = (16, 16)
KSPACE = simulate_head_scan(SHAPE, 1).kspace
HEADER = make_header_xml(SHAPE)
SERIES = [line for index in range(4) for line in make_acquisitions((1 + index) * KSPACE, repetition=index)]
FLOAT_IMAGES = {"config": "zero-fill", "preview": False, "pixels": "float"}


@pytest.fixture(scope="module")
def single_scan_server(start_server):
    return start_server(max_scan_count=1)


def test_repetitions_arrive_before_close_and_equal_recon(server):
    with open_connection(server) as connection, connection.makefile("rb") as file:
        connection.sendall(encode_request(HEADER, SERIES, **FLOAT_IMAGES)[: -len(CLOSE)])
        response = Response().read_message(file).read_message(file).read_message(file)
        connection.sendall(CLOSE)
        np.testing.assert_array_equal(
            response.read_until_close(file).get_pixels(), reconstruct_offline(HEADER, SERIES, method="zero-fill")
        )


def test_send_writes_the_repetitions_before_an_error(server, cli):
    write_scan(Path("scan.h5"), HEADER, SERIES + make_acquisitions(np.nan * KSPACE, repetition=4))
    status, _, errors = cli("send", "scan.h5", "-o", "out.h5", "--port", server[1], "--method", "zero-fill")
    assert (status, "NaN" in errors) == (1, True)
    np.testing.assert_array_equal(read_pixels("out.h5"), reconstruct_offline(HEADER, SERIES, method="zero-fill"))


def test_scanner_receives_volume_as_positioned_2d_images(server):
    kspace = simulate_volume_kspace()
    lines = make_volume_acquisitions(kspace[None], position=(1, 2, 3), slice_dir=(0, 0, -1))
    xml = make_scan_header(kspace.shape, fov=(24, 40, 36))
    (volume,) = send_request(server, encode_request(xml, lines, split_volumes=False, **FLOAT_IMAGES)).images
    response = send_request(server, encode_request(xml, lines, **FLOAT_IMAGES))
    np.testing.assert_array_equal(response.get_pixels(), volume.data[0])
    assert [tuple(image.position) for image in response.images] == [(1, 2, 15 - 2 * index) for index in range(12)]
    assert [(image.slice, image.image_index, image.field_of_view[2]) for image in response.images] == [
        (index, index + 1, 2) for index in range(12)
    ]


def test_idle_connections_are_evicted_and_block_no_scan(single_scan_server, monkeypatch):
    monkeypatch.setattr("gadget.hosts.server._MAX_IDLE_CONNECTIONS", 2)
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(single_scan_server)) for _ in range(2)]
        for connection in connections:
            connection.sendall(encode_config_name() + encode_text(3, HEADER))
        assert len(send_request(single_scan_server, encode_request(HEADER, SERIES, **FLOAT_IMAGES)).images) == 4
        assert (
            "idle connections" in Response().read_until_close(stack.enter_context(connections[0].makefile("rb"))).error
        )


def test_unread_images_keep_their_slot_and_are_delivered_later(single_scan_server, monkeypatch):
    monkeypatch.setattr("gadget.hosts.session.MAX_UNSENT_BYTES", 0)
    monkeypatch.setattr("gadget.hosts.session._STALL_TIMEOUT_S", 0.01)
    monkeypatch.setattr("gadget.sources.acquisition_queue._MAX_QUEUED_BYTES", 0)
    xml = make_header_xml(SHAPE, (1024, 1024), fov=SHAPE, recon_fov=SHAPE)
    with open_connection(single_scan_server) as connection, connection.makefile("rb") as file:
        connection.sendall(encode_request(xml, SERIES, **FLOAT_IMAGES))
        connection.recv(1, socket.MSG_PEEK)
        assert "busy" in send_request(single_scan_server, encode_request(HEADER, SERIES)).error
        assert len(Response().read_until_close(file).images) == 4
