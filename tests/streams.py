"""MRD byte streams for tests, encoded and decoded independently of `gadget.mrd`."""

import io
import json
import socket
import struct
from dataclasses import dataclass, field
from functools import cache

import ismrmrd
import numpy as np

import zsdugp
from gadget.sources.acquisition_queue import AcquisitionQueue
from gadget.sources.simulated import simulate_acquisitions, simulate_header
from tests.helpers import simulate_head_scan
from tests.scans import run_pipeline
from zsdugp.simulation.patterns import Pattern

CLOSE = struct.pack("<H", 4)
PATTERN = Pattern(2, 6 / 8, n_calibration_lines=16)
GAINS = (1, 0.25, 2)


@cache
def make_stream_scan(shape=(48, 40), coil_count=4, gains=GAINS):
    """Return an XML header and acquisitions: a noise scan, then one slice for each of `gains`."""
    simulated = simulate_head_scan(shape, coil_count)
    kspace = np.stack([simulated.kspace + (gain - 1) * simulated.clean_kspace for gain in gains])
    pattern = PATTERN if coil_count > 1 else Pattern(1, 6 / 8)
    return simulate_header(shape, pattern), tuple(simulate_acquisitions(kspace, simulated.noise[:, :256], pattern))


def add_encoding_limits(header, **maxima):
    """Return `header` with encoding limits from 0 to the given maximum for each named counter."""
    limits = "".join(f"<{key}><minimum>0</minimum><maximum>{value}</maximum></{key}>" for key, value in maxima.items())
    return header.replace(b"</encodingLimits>", f"{limits}</encodingLimits>".encode())


class SingleItemQueue(AcquisitionQueue):
    """Gives one acquisition per blocking `take`, which simulates a scanner slower than the reconstruction."""

    def __init__(self, acquisitions):
        self.remaining, self.has_ended = list(acquisitions), False

    def take(self, wait):
        self.has_ended = wait and not self.remaining
        return [self.remaining.pop(0)] if wait and self.remaining else []


def reconstruct_offline(header, acquisitions, **settings):
    images = run_pipeline(header, list(acquisitions), zsdugp.Settings(**settings))
    return np.stack([image.data[0, 0] for image in images])


def encode_text(message_id, body):
    body = body.encode() if isinstance(body, str) else body
    return struct.pack("<HI", message_id, len(body)) + body


def encode_config_name(config="zsdugp"):
    return struct.pack("<H1024s", 1, config.encode())


def encode_parameters(**values):
    return encode_text(5, json.dumps({"version": "1.1.0", "parameters": values}) + "\0")


def encode_configuration(**values):
    properties = "".join(f'<property name="{key}" value="{value}" />' for key, value in values.items())
    return encode_text(2, f'<?xml version="1.0"?>\n<configuration>{properties}</configuration>')


def encode_acquisitions(acquisitions):
    return b"".join(struct.pack("<H", 1008) + acquisition.to_bytes() for acquisition in acquisitions)


def encode_waveform():
    waveform = ismrmrd.Waveform.from_array(np.arange(12, dtype=np.uint32).reshape(2, 6))
    return struct.pack("<H", 1026) + waveform.to_bytes()


def encode_request(header=None, acquisitions=None, config="zsdugp", **values):
    """Return all bytes that a scanner sends, with `values` as its JSON parameters."""
    default_header, default_acquisitions = make_stream_scan()
    preamble = encode_config_name(config) + encode_text(3, header or default_header) + encode_parameters(**values)
    return preamble + encode_acquisitions(default_acquisitions if acquisitions is None else acquisitions) + CLOSE


@dataclass
class Response:
    images: list = field(default_factory=list)
    texts: list = field(default_factory=list)  # message id 5
    errors: list = field(default_factory=list)  # message id 8
    waveforms: list = field(default_factory=list)
    header: bytes | None = None
    is_closed: bool = False

    def get_series(self, index=0):
        return [image for image in self.images if image.image_series_index == index]

    def get_pixels(self, index=0):
        return np.stack([image.data[0, 0] for image in self.get_series(index)])

    @property
    def error(self):
        (error,) = [line for line in self.texts if line.startswith("ERROR    ")] + self.errors
        return error

    def read_message(self, file):
        (message_id,) = struct.unpack("<H", file.read(2))
        if message_id == 1022:
            self.images.append(ismrmrd.Image.deserialize_from(file.read))
        elif message_id == 1026:
            self.waveforms.append(ismrmrd.Waveform.deserialize_from(file.read))
        elif message_id == 3:
            self.header = file.read(*struct.unpack("<I", file.read(4)))
        elif message_id == 5:
            self.texts.append(file.read(*struct.unpack("<I", file.read(4))).decode())
        elif message_id == 8:
            self.errors.append(file.read(*struct.unpack("<Q", file.read(8))).decode())
        else:
            assert message_id == 4
            self.is_closed = True
        return self

    def read_until_close(self, file):
        while not self.is_closed:
            self.read_message(file)
        assert file.read(1) == b""
        return self


def parse_response(stream):
    return Response().read_until_close(io.BytesIO(stream))


def exchange_messages(connection, stream):
    """Send all of `stream` before reading the response, as a single-threaded client does."""
    with connection, connection.makefile("rb") as file:
        connection.sendall(stream)
        connection.shutdown(socket.SHUT_WR)
        return Response().read_until_close(file)


def open_connection(address):
    return socket.create_connection(address, timeout=120)


def send_request(address, stream):
    return exchange_messages(open_connection(address), stream)


def compute_scaled_nrmse(actual, expected):
    """Return the magnitude NRMSE of `actual`, after a least-squares fit of its scale to `expected`."""
    actual = abs(actual).astype(float)
    return np.linalg.norm(actual * np.vdot(actual, expected) / np.vdot(actual, actual) - expected) / np.linalg.norm(
        expected
    )


def force_single_slice_batches(monkeypatch):
    monkeypatch.setattr("gadget.pipeline.batching.get_batch_size", lambda *_: 1)
    monkeypatch.setattr("zsdugp.execution.executors.get_thread_count", lambda _: 1)
