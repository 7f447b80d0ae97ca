"""Encoding and decoding of MRD messages, including Gadgetron's ReconData and readouts that it has cropped."""

import io
import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zsdugp
from gadget.config import HostSettings
from gadget.hosts.requests import apply_request, parse_parameters
from gadget.mrd.byte_reader import ByteReader
from gadget.mrd.decoding import read_messages
from gadget.mrd.encoding import encode_message
from gadget.mrd.protocol import Message, MessageId
from tests.helpers import (
    fft,
    ifft,
    make_acquisition,
    make_acquisitions,
    make_header_xml,
    make_random_complex,
    nrmse,
    rss,
    simulate_head_scan,
)
from tests.streams import CLOSE, reconstruct_offline

KSPACE = simulate_head_scan((32, 48), 2).kspace
OVERSAMPLED_HEADER = make_header_xml((32, 96), (32, 48), fov=(32, 96), recon_fov=(32, 48))


def decode_stream(stream):
    return list(read_messages(ByteReader(io.BytesIO(stream).read)))


def encode_array(shape, content):
    return struct.pack(f"<{len(shape) + 1}Q", len(shape), *shape[::-1]) + content


def encode_recon_data(lines, row_count=32, last_row=31):
    """Return the ReconData message that BucketToBufferGadget makes from the centred `lines` of one slice."""
    samples, heads = np.zeros((2, row_count, 48), np.complex64), [bytes(340)] * row_count
    for line in lines:
        kept = slice(line.discard_pre, 48 - line.discard_post)
        samples[:, line.idx.kspace_encode_step_1, kept] = line.data[:, kept]
        heads[line.idx.kspace_encode_step_1] = bytes(line.getHead())
    sampling = struct.pack("<6f16H", *[0] * 6, 48, 32, 1, 48, 32, 1, 0, 24, 47, 0, 16, last_row, 0, 0, 0, 0)
    buffer = encode_array((1, 1, 1, 2, 1, row_count, 48), samples.tobytes()) + b"\0\0"
    return (
        struct.pack("<HQ", 1023, 1) + buffer + encode_array((1, 1, 1, 1, row_count), b"".join(heads)) + sampling + b"\0"
    )


TEXT_MESSAGES = st.builds(
    Message,
    st.sampled_from([MessageId.CONFIG_NAME, MessageId.CONFIG_TEXT, MessageId.HEADER, MessageId.TEXT, MessageId.ERROR]),
    st.text("aé<{ ").map(str.encode),
)
ACQUISITIONS = st.builds(
    lambda coils, samples: make_acquisition(make_random_complex(coils, samples)), st.integers(0, 3), st.integers(0, 9)
)


@given(st.lists(TEXT_MESSAGES | ACQUISITIONS, max_size=6))
def test_messages_round_trip(items):
    decoded = decode_stream(b"".join(map(encode_message, items)) + CLOSE)
    assert list(map(encode_message, decoded)) == list(map(encode_message, items))


@given(st.lists(st.tuples(st.integers(0, 75) | st.integers(24650, 24700) | st.integers(0, 35600), st.integers(0, 255))))
def test_corrupted_recon_data_is_rejected_or_has_bounded_size(changes):
    stream = bytearray(encode_recon_data(make_acquisitions(KSPACE)) + CLOSE)
    for index, value in changes:
        stream[index] = value
    with suppress(zsdugp.InputError):
        assert sum(line.data.nbytes for line in decode_stream(stream) if not isinstance(line, Message)) < 5 * len(
            stream
        )


JSON_TOKENS = ['{"parameters":', "{", "}", "[", '"seed":', '"config":', "1", "null", ","]
XML_TOKENS = ["<", "<configuration>", "</configuration>", '<property name="seed"', ' value="2"', "/>"]


@given(st.lists(st.sampled_from(JSON_TOKENS + XML_TOKENS)).map("".join))
def test_arbitrary_request_text_gives_settings_or_settings_error(text):
    with suppress(zsdugp.SettingsError):
        parameters = parse_parameters(Message(MessageId.TEXT, text.encode()))
        settings = apply_request(HostSettings(), Message(MessageId.CONFIG_TEXT, text.encode()), parameters)
        assert settings.seed in (0, 1, 2, 11)


def test_recon_data_decodes_to_original_acquisitions():
    lines = make_acquisitions(np.where(np.arange(48) >= 10, KSPACE, 0), range(8, 32, 2), discard_pre=10)
    assert [line.to_bytes() for line in decode_stream(encode_recon_data(lines) + CLOSE)] == [
        line.to_bytes() for line in lines
    ]


def test_buffer_with_dropped_lines_is_rejected():
    with pytest.raises(zsdugp.InputError, match="has dropped lines"):
        decode_stream(encode_recon_data(make_acquisitions(KSPACE, range(8, 24)), row_count=24) + CLOSE)


@pytest.mark.parametrize(("pre_count", "post_count"), [(0, 0), (24, 0), (0, 24)])
def test_upstream_padding_and_oversampling_removal_preserve_image(pre_count, post_count):
    oversampled = fft(np.pad(ifft(KSPACE, (-1,)), [(0, 0), (0, 0), (24, 24)]), (-1,))
    raw = make_acquisitions(oversampled[..., pre_count : 96 - post_count], center_sample=48 - pre_count)
    oversampled[..., :pre_count] = oversampled[..., 96 - post_count :] = 0
    cropped_kspace = fft(ifft(oversampled, (-1,))[..., 24:72], (-1,))
    cropped = make_acquisitions(cropped_kspace, discard_pre=pre_count // 2, discard_post=post_count // 2)
    actual, expected = (reconstruct_offline(OVERSAMPLED_HEADER, lines, method="pocs") for lines in (cropped, raw))
    assert nrmse(actual, expected) < 1e-4


def test_asymmetric_echo_of_recon_length_is_not_treated_as_cropped():
    oversampled = fft(np.pad(ifft(KSPACE, (-1,)), [(0, 0), (0, 0), (8, 8)]), (-1,))
    header = make_header_xml((32, 64), (32, 48), fov=(32, 64), recon_fov=(32, 48))
    (image,) = reconstruct_offline(header, make_acquisitions(oversampled[..., 16:], center_sample=16), method="pocs")
    assert nrmse(image, rss(KSPACE)) < 0.15


def test_upstream_crop_to_odd_length_does_not_shift_image():
    image = ifft(KSPACE, (-1,))[..., :47]
    header = make_header_xml((32, 94), (32, 47), fov=(32, 94), recon_fov=(32, 47))
    cropped = fft(np.pad(image, [(0, 0), (0, 0), (24, 23)])[..., (94 - 47) // 2 :][..., :47], (-1,))
    actual = reconstruct_offline(header, make_acquisitions(cropped), method="zero-fill")[0]
    assert nrmse(actual, rss(fft(image, (-1,)))) < 0.05
