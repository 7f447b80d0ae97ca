"""MRD version 1 streams in a file or a pipe."""

import os
import select
import stat
from collections.abc import Iterator
from io import BufferedReader

from ismrmrd import Acquisition

from gadget.mrd.byte_reader import ByteReader
from gadget.mrd.decoding import read_messages
from gadget.mrd.protocol import PADDING, PREAMBLE_IDS, Message, MessageId
from gadget.sources.measurements import merge_adjustments
from gadget.sources.source import InputFile, Source
from zsdugp.errors import InputError

_NEXT_STREAM_TIMEOUT_S = 1


def read_stream(file: BufferedReader) -> Iterator[Acquisition | Message]:
    """Yield the messages of the scan in `file`, with the noise of any adjustment measurements that precede it."""
    return merge_adjustments(_read_concatenated_streams(file))


def _starts_with_message_id(file: InputFile) -> bool:
    """An empty input matches too, and is then reported as a truncated stream."""
    prefix = file.peek_prefix()[:2]
    return any(message_id.to_bytes(2, "little").startswith(prefix) for message_id in MessageId)


def _read_concatenated_streams(file: BufferedReader) -> Iterator[Acquisition | Message]:
    """Yield the messages of every MRD stream in `file`. Only padding may follow the last."""
    reader = ByteReader(file.read)
    yield from read_messages(reader)
    while (next_bytes := _peek_after_close(file)).strip(PADDING):
        if next_bytes[0] not in (*PREAMBLE_IDS, MessageId.TEXT, MessageId.CLOSE):
            raise InputError(
                f"data without a header follow the close message at byte {reader.byte_count}; "
                "put each scan in its own file"
            )
        yield from read_messages(reader)


def _peek_after_close(file: BufferedReader) -> bytes:
    """Return the next bytes. It has a timeout, since a pipe's writer may stay open until it has read the images."""
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return file.peek(1)
    if os.name != "posix":
        return b""
    os.set_blocking(file.fileno(), False)
    try:
        if not file.peek(1):
            select.select([file], [], [], _NEXT_STREAM_TIMEOUT_S)
        return file.peek(1)
    finally:
        os.set_blocking(file.fileno(), True)


SOURCE = Source("MRD stream", _starts_with_message_id, lambda file: read_stream(file.stream))
