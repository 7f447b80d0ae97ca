"""Sequential encoding of MRD streams.

`ismrmrd.ProtocolSerializer` is not used: ismrmrd 1.14.0 lacks it, and it can write neither a header's original bytes
nor Gadgetron's error message. The library does serialise the bodies of acquisitions and images.
"""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import ismrmrd

from gadget.mrd.protocol import CONFIG_NAME_BYTES, LENGTH_BYTES, Message, MessageId

StreamItem: TypeAlias = Message | ismrmrd.Image | ismrmrd.Acquisition


def encode_message(item: StreamItem) -> bytes:
    """Return the bytes of `item` in a stream, starting with its message id."""
    if not isinstance(item, Message):
        item = Message(MessageId.IMAGE if isinstance(item, ismrmrd.Image) else MessageId.ACQUISITION, item.to_bytes())
    body = item.body
    if item.id == MessageId.TEXT:
        body += b"\0"  # scanners read it as a C string
    if item.id in LENGTH_BYTES:
        body = len(body).to_bytes(LENGTH_BYTES[item.id], "little") + body
    if item.id == MessageId.CONFIG_NAME:
        body = body[: CONFIG_NAME_BYTES - 1].ljust(CONFIG_NAME_BYTES, b"\0")
    return item.id.to_bytes(2, "little") + body


def encode_stream(header_xml: bytes, items: Iterable[StreamItem]) -> Iterator[bytes]:
    """Yield the encoded messages of a whole stream: `header_xml`, `items` and the close message."""
    yield encode_message(Message(MessageId.HEADER, header_xml))
    yield from map(encode_message, items)
    yield encode_message(Message(MessageId.CLOSE))
