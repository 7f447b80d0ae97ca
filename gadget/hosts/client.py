"""A client for MRD servers: `zsdugp serve` and Gadgetron."""

import json
import logging
import re
import socket
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from itertools import chain
from typing import Any
from xml.etree.ElementTree import ParseError

import ismrmrd

from gadget.hosts.connection import MAX_UNSENT_BYTES, MrdConnection
from gadget.mrd.encoding import StreamItem
from gadget.mrd.protocol import Message, MessageId, get_message_id
from zsdugp.errors import InputError, ZsdugpError, describe_error

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 10
# Gadgetron prefixes the gadget's position in its chain.
_LOG_LINE_PATTERN = re.compile(r"(\[.*?\] )?(?P<level>ERROR|CRITICAL|WARNING):? +(?P<text>.*)", re.DOTALL)


class ServerError(ZsdugpError):
    """The server reported an error. The images received before it are valid."""


def send_scan(
    address: tuple[str, int],
    config: Message,
    header_xml: bytes,
    parameters: dict[str, Any],
    data: Iterable[StreamItem],
    timeout: float,
) -> Iterator[ismrmrd.Image]:
    """Yield the images of every series as they arrive, while a thread reads and sends `data`.

    Args:
        address: the server's host and port.
        config: the first message, with a configuration name or a chain.
        header_xml: the ISMRMRD XML header.
        parameters: settings by name, sent as JSON.
        data: the acquisitions and waveforms.
        timeout: the limit on each read and write, in seconds.

    Raises:
        ServerError: the server sent an error message.
    """
    server_name = f"{address[0]}:{address[1]}"
    try:
        connection = MrdConnection(socket.create_connection(address, _CONNECT_TIMEOUT_S), timeout)
    except (OSError, UnicodeError) as error:
        raise ZsdugpError(
            f"cannot connect to {server_name} ({error}); start the server, or check --host and --port"
        ) from None
    text = Message(MessageId.TEXT, json.dumps({"version": "1.1.0", "parameters": parameters}).encode())
    read_errors: list[Exception] = []

    def send_items() -> None:
        try:
            for item in chain([config, Message(MessageId.HEADER, header_xml), text], data, [Message(MessageId.CLOSE)]):
                connection.send(item)
                connection.wait_until_sent(MAX_UNSENT_BYTES)
        except Exception as error:
            read_errors.append(error)
            connection.wait_until_sent(0)
            with suppress(OSError):  # the server sees a truncated scan, and returns its complete repetitions
                connection.socket.shutdown(socket.SHUT_WR)

    threading.Thread(target=copy_context().run, args=(send_items,), daemon=True).start()
    try:
        yield from receive_images(connection.messages, server_name)
    except ZsdugpError as error:
        raise type(error)(describe_error(read_errors[0] if read_errors else error)) from None
    finally:
        connection.abort()
    if read_errors:
        raise read_errors[0]


def receive_images(messages: Iterator[ismrmrd.Acquisition | Message], server_name: str) -> Iterator[ismrmrd.Image]:
    """Yield the images among `messages`, log the warnings, and finally raise the errors of `server_name`."""
    errors = []
    try:
        for message in messages:
            if get_message_id(message) == MessageId.IMAGE:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # ismrmrd 1.14 warns about its own use of `matrix_size`
                    image = ismrmrd.Image.from_bytes(message.body)
                yield image
            elif get_message_id(message) == MessageId.ERROR:
                errors.append(_sanitise_text(message.text))
            elif get_message_id(message) == MessageId.TEXT and (match := _LOG_LINE_PATTERN.match(message.text)):
                if match["level"] == "WARNING":
                    logger.warning("%s", _sanitise_text(match["text"]))
                else:
                    errors.append(_sanitise_text(match["text"]))
    except (InputError, ParseError, ValueError, AssertionError) as error:
        if not errors:
            raise ZsdugpError(
                f"the response of {server_name} is truncated or is not MRD; see its log ({error})"
            ) from None
    if errors:
        raise ServerError(f"{server_name} reported: {'; '.join(errors)}")


def _sanitise_text(text: str) -> str:
    """Remove control characters, which a terminal would interpret."""
    return " ".join("".join(char if char.isprintable() else " " for char in text[:2000]).split())
