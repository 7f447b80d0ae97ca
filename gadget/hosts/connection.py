"""An MRD connection over TCP."""

import math
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ismrmrd import Acquisition

from gadget.mrd.byte_reader import ByteReader
from gadget.mrd.decoding import read_messages
from gadget.mrd.encoding import StreamItem, encode_message
from gadget.mrd.protocol import Message, MessageId

_LINGER_TIMEOUT_S = 5
# The rest of a failed scan is read for at most this long.
DRAIN_TIMEOUT_S = 600
# A producer waits while this much is queued for sending.
MAX_UNSENT_BYTES = 2**25
# The header, meta attributes and Python objects of one queued item.
_ITEM_OVERHEAD_BYTES = 4096


class MrdConnection:
    """Sends from a separate thread, so that a peer that does not read never blocks a solve.

    Args:
        tcp_socket: a connected socket.
        timeout_s: the limit on each read and write, or None for no limit.
        max_bytes: the limit on the total size of the input.
    """

    def __init__(self, tcp_socket: socket.socket, timeout_s: float | None, max_bytes: float = math.inf) -> None:
        self.socket, self._is_broken = tcp_socket, False
        tcp_socket.settimeout(timeout_s)
        with suppress(OSError):  # the peer may have disconnected, which the first read reports
            tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._file = tcp_socket.makefile("rb", 2**16)
        self.reader = ByteReader(self._file.read, max_bytes)
        self.messages, self.has_read_close = self._read_messages(), False
        self._sender = ThreadPoolExecutor(1)
        self._unsent_bytes, self._sent = 0, threading.Condition()

    @property
    def is_broken(self) -> bool:
        """Whether the peer is known to have disconnected. A half-close does not count."""
        self._is_broken = self._is_broken or self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
        return self._is_broken

    def send(self, item: StreamItem) -> None:
        """Queue `item` without blocking. It is dropped if the connection is broken or closed."""
        with self._sent, suppress(RuntimeError):  # closed in the meantime
            self._sender.submit(self._write_item, item)
            self._unsent_bytes += _count_bytes(item)

    def wait_until_sent(self, max_unsent_bytes: int, timeout_s: float | None = None) -> bool:
        """Return whether the send queue shrank to `max_unsent_bytes`, or the connection broke, within `timeout_s`."""
        with self._sent:
            return self._sent.wait_for(lambda: self._unsent_bytes <= max_unsent_bytes or self._is_broken, timeout_s)

    def stop_reading(self) -> None:
        """Make every read return the end of the stream. Thread-safe."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def finish_sending(self) -> None:
        """Send the close message after the queued items, and wait until it is sent."""
        self.send(Message(MessageId.CLOSE))
        self._sender.shutdown()

    def close(self) -> None:
        """Discard pending input and close. Unread input would cause a reset, and the peer could lose messages."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        self.discard_input(_LINGER_TIMEOUT_S)
        self.abort()

    def discard_input(self, idle_timeout_s: float) -> None:
        """Discard unparsed bytes until the stream ends or is idle for `idle_timeout_s`."""
        end_time = time.monotonic() + DRAIN_TIMEOUT_S
        with suppress(OSError), selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            while selector.select(idle_timeout_s) and self.socket.recv(2**20) and time.monotonic() < end_time:
                pass

    def abort(self) -> None:
        """Close immediately, and drop the queued items."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._sender.shutdown(cancel_futures=True)
        with self._sent:
            self._is_broken = True
            self._sent.notify_all()
        self._file.close()
        self.socket.close()

    def _read_messages(self) -> Iterator[Acquisition | Message]:
        yield from read_messages(self.reader)
        self.has_read_close = True

    def _write_item(self, item: StreamItem) -> None:
        try:
            if not self._is_broken:
                self.socket.sendall(encode_message(item))
        except OSError:
            self._is_broken = True
        finally:
            with self._sent:
                self._unsent_bytes -= _count_bytes(item)
                self._sent.notify_all()


def _count_bytes(item: StreamItem) -> int:
    return _ITEM_OVERHEAD_BYTES + (len(item.body) if isinstance(item, Message) else item.data.nbytes)
