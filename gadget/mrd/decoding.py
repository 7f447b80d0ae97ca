"""Sequential decoding of MRD streams.

The reader of the `ismrmrd` package is not used: its allocations are not bounded, and its header parser rejects
real scans that violate the schema.
"""

import ctypes
import math
from collections.abc import Iterable, Iterator

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.byte_reader import ByteReader
from gadget.mrd.protocol import CONFIG_NAME_BYTES, LENGTH_BYTES, PREAMBLE_IDS, Message, MessageId, get_message_id
from gadget.mrd.readouts import make_flag_mask
from gadget.mrd.recon_data import read_recon_data
from zsdugp.config.limits import MAX_COILS, MAX_SAMPLES
from zsdugp.errors import InputError

MAX_TEXT_BYTES = 2**24
MISSING_HEADER_ERROR = "the stream has no XML header before its data; send the header first"
HDF5_STREAM_ERROR = "this is HDF5, which can be read only as a file; give its path"
_COMPRESSION_FLAGS = make_flag_mask(ismrmrd.ACQ_COMPRESSION1, ismrmrd.ACQ_COMPRESSION2)
_PIXEL_BYTES = {1: 2, 2: 2, 3: 4, 4: 4, 5: 4, 6: 8, 7: 8, 8: 16}  # by the header's data_type
_MAX_AXIS_COUNT = 32
_SKIP_BLOCK_SIZE = 2**16
_UNSUPPORTED_MESSAGE_ERRORS = {
    MessageId.IMAGE_ARRAY: "the chain sends reconstructed images; put zsdugp before the reconstruction",
    MessageId.BUCKET: "the chain sends buckets; remove AcquisitionAccumulateTriggerGadget, or add BucketToBufferGadget",
}
# By the first two bytes, which in an MRD stream are the id of the first message.
_FORMAT_ERRORS = {
    b"ya": "this is an MRD v2 stream, which a connection cannot carry; give it to `zsdugp recon` or `zsdugp send`",
    b"\x89H": HDF5_STREAM_ERROR,
}
_UNKNOWN_FORMAT_ERROR = "this is neither ISMRMRD HDF5 nor an MRD stream; send the scan with `zsdugp send`"


def read_messages(reader: ByteReader) -> Iterator[Acquisition | Message]:
    """Yield the messages of `reader` that precede the close message. ReconData are split into acquisitions."""
    while (message_id := reader.read_uint(2)) != MessageId.CLOSE:
        if message_id == MessageId.ACQUISITION:
            yield _read_acquisition(reader)
        elif message_id == MessageId.RECON_DATA:
            yield from read_recon_data(reader)
        elif message_id == MessageId.CONFIG_NAME:
            yield Message(MessageId.CONFIG_NAME, reader.read_bytes(CONFIG_NAME_BYTES).partition(b"\0")[0])
        elif message_id in LENGTH_BYTES:
            text = _read_text(reader, LENGTH_BYTES[MessageId(message_id)])
            yield Message(MessageId(message_id), text.removesuffix(b"\0"))
        elif message_id == MessageId.WAVEFORM:
            yield Message(MessageId.WAVEFORM, _read_waveform(reader))
        elif message_id == MessageId.IMAGE:
            yield Message(MessageId.IMAGE, _read_image(reader))
        elif message_id == MessageId.ND_ARRAY:
            _skip_array(reader)
        elif message_id in _UNSUPPORTED_MESSAGE_ERRORS:
            raise InputError(_UNSUPPORTED_MESSAGE_ERRORS[MessageId(message_id)])
        elif reader.byte_count == 2:
            raise InputError(_FORMAT_ERRORS.get(message_id.to_bytes(2, "little"), _UNKNOWN_FORMAT_ERROR))
        else:
            raise InputError(
                f"the stream is damaged: message id {message_id} at byte {reader.byte_count - 2}; send it again"
            )


def read_header(messages: Iterator[Acquisition | Message]) -> Message:
    """Consume `messages` up to the XML header, and return it. Only configuration and text may precede it."""
    for message in messages:
        if isinstance(message, Message) and message.id == MessageId.HEADER:
            return message
        if get_message_id(message) not in (*PREAMBLE_IDS, MessageId.TEXT):
            break
    raise InputError(MISSING_HEADER_ERROR)


def filter_acquisitions(messages: Iterable[Acquisition | Message]) -> Iterator[Acquisition]:
    """Yield the acquisitions among `messages`, which follow the header."""
    for message in messages:
        if not isinstance(message, Message):
            yield message
        elif message.id in PREAMBLE_IDS:
            raise InputError("the stream holds a second header or configuration; send each scan separately")


def _read_text(reader: ByteReader, length_bytes: int) -> bytes:
    if (length := reader.read_uint(length_bytes)) > MAX_TEXT_BYTES:
        raise InputError(
            f"a text message declares {length:,} bytes, over the limit of 16 MB; it is damaged, so send it again"
        )
    return reader.read_bytes(length)


def _read_acquisition(reader: ByteReader) -> Acquisition:
    head = ismrmrd.AcquisitionHeader.from_buffer_copy(reader.read_bytes(ctypes.sizeof(ismrmrd.AcquisitionHeader)))
    coil_count, sample_count, dimension_count = head.active_channels, head.number_of_samples, head.trajectory_dimensions
    if head.flags & _COMPRESSION_FLAGS:
        raise InputError("the acquisitions are compressed, which is not supported; turn the client's compression off")
    if max(coil_count, dimension_count) > MAX_COILS:
        raise InputError(
            f"an acquisition declares {coil_count} coils and {dimension_count} trajectory dimensions, "
            f"and the limit is {MAX_COILS}; check the sender"
        )
    trajectory = np.frombuffer(reader.read_bytes(4 * sample_count * dimension_count), np.float32)
    samples = np.frombuffer(reader.read_bytes(8 * coil_count * sample_count), np.complex64)
    samples_shape, trajectory_shape = (coil_count, sample_count), (sample_count, dimension_count)
    return Acquisition(head, samples.reshape(samples_shape), trajectory.reshape(trajectory_shape))


def _read_waveform(reader: ByteReader) -> bytes:
    head_bytes = reader.read_bytes(ctypes.sizeof(ismrmrd.WaveformHeader))
    head = ismrmrd.WaveformHeader.from_buffer_copy(head_bytes)
    if head.channels > MAX_COILS:
        raise InputError(
            f"a waveform declares {head.channels} channels, and the limit is {MAX_COILS}; check the sender"
        )
    return head_bytes + reader.read_bytes(4 * head.channels * head.number_of_samples)


def _skip_array(reader: ByteReader) -> None:
    data_type, _version, axis_count = (reader.read_uint(2) for _ in range(3))
    element_count = math.prod(reader.read_uint(8) for _ in range(min(axis_count, _MAX_AXIS_COUNT)))
    if data_type not in _PIXEL_BYTES or axis_count > _MAX_AXIS_COUNT or element_count > MAX_SAMPLES:
        raise InputError(
            f"an NDArray message before byte {reader.byte_count} has an invalid type or shape; send it again"
        )
    for start in range(0, element_count, _SKIP_BLOCK_SIZE):
        reader.read_bytes(min(element_count - start, _SKIP_BLOCK_SIZE) * _PIXEL_BYTES[data_type])


def _read_image(reader: ByteReader) -> bytes:
    head_bytes = reader.read_bytes(ctypes.sizeof(ismrmrd.ImageHeader))
    head = ismrmrd.ImageHeader.from_buffer_copy(head_bytes)
    pixel_count = head.channels * math.prod(head.matrix_size)
    if head.data_type not in _PIXEL_BYTES or pixel_count > MAX_SAMPLES:
        raise InputError(
            f"an image declares {pixel_count:,} pixels of type {head.data_type}; it is damaged, so send it again"
        )
    meta = _read_text(reader, 8)
    pixels = reader.read_bytes(pixel_count * _PIXEL_BYTES[head.data_type])
    return head_bytes + len(meta).to_bytes(8, "little") + meta + pixels
