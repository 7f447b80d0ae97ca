"""The messages of the MRD streaming protocol, with Gadgetron's additions. All numbers are little-endian."""

from enum import IntEnum
from typing import NamedTuple


class MessageId(IntEnum):
    CONFIG_NAME = 1
    CONFIG_TEXT = 2
    HEADER = 3
    CLOSE = 4
    TEXT = 5
    ERROR = 8
    ACQUISITION = 1008
    IMAGE = 1022
    RECON_DATA = 1023
    IMAGE_ARRAY = 1024
    WAVEFORM = 1026
    ND_ARRAY = 1030
    BUCKET = 1050


class Message(NamedTuple):
    """Any message except an acquisition. A text's `body` excludes its length prefix and terminator."""

    id: MessageId
    body: bytes = b""

    @property
    def text(self) -> str:
        return self.body.decode("utf-8-sig", errors="replace")


# The messages that are valid only before the data of a scan.
PREAMBLE_IDS = (MessageId.CONFIG_NAME, MessageId.CONFIG_TEXT, MessageId.HEADER)
# The bytes that may follow the end of a stream.
PADDING = b"\0 \r\n"
CONFIG_NAME_BYTES = 1024
# The size of the length prefix of each text message.
LENGTH_BYTES = {MessageId.CONFIG_TEXT: 4, MessageId.HEADER: 4, MessageId.TEXT: 4, MessageId.ERROR: 8}


def get_message_id(item: object) -> MessageId:
    """Return the id of `item`, which is a `Message` or an acquisition."""
    return item.id if isinstance(item, Message) else MessageId.ACQUISITION


def make_log_message(level: str, text: str) -> Message:
    """Return a text message for a scanner's log, with `text` prefixed by `level`."""
    return Message(MessageId.TEXT, f"{level:8} {text}".encode(errors="replace"))
