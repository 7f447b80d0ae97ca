"""Offline replay of a recording of `serve --save-raw`, through the session code that served it."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ismrmrd import Image

from gadget.config import HostSettings
from gadget.hosts.client import receive_images
from gadget.hosts.connection import MrdConnection
from gadget.hosts.raw_archive import is_recording
from gadget.hosts.session import Session
from gadget.mrd.byte_reader import ByteReader
from gadget.mrd.decoding import read_header, read_messages
from gadget.mrd.protocol import Message
from gadget.sources.b0_maps import read_b0_map
from zsdugp.config.limits import get_physical_memory_bytes
from zsdugp.errors import InputError

if TYPE_CHECKING:
    from zsdugp import Prior


class _ReplaySession(Session):
    def log_report(self, unexpected_error: Exception | None) -> None:
        """Log nothing, because the caller gets the error."""


@dataclass(frozen=True)
class RecordedScan:
    """A recording, and the state of the server that wrote it."""

    path: Path
    version: str
    settings: dict[str, Any]  # those that were given to the server
    prior_path: Path | None
    b0_map_path: Path | None
    header: Message
    offset: int  # of the client's first byte

    @classmethod
    def from_file(cls, path: Path) -> "RecordedScan":
        """Read the start of the recording `path`, or raise `InputError`."""
        try:
            if not path.is_file() or not is_recording(path):
                raise InputError("it is not a file of `serve --save-raw`; give other raw data to `zsdugp recon`")
            with path.open("rb") as file:
                messages = read_messages(ByteReader(file.read))
                description, offset = json.loads(next(messages).body), file.tell()
                header = read_header(messages)
            prior_path, b0_map_path = (description[key] and Path(description[key]) for key in ("prior", "b0_map"))
            version, settings = description["zsdugp_recording"], dict(description["settings"])
            return cls(path, version, settings, prior_path, b0_map_path, header, offset)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None

    def replay_images(self, settings: HostSettings, prior: "Prior | None") -> Iterator[Image]:
        """Yield the images that a server with the defaults `settings` and `prior` sends, or raise its error."""
        b0_map = None if self.b0_map_path is None else read_b0_map(self.b0_map_path)
        client_socket, server_socket = socket.socketpair()
        session = _ReplaySession(MrdConnection(server_socket, None), settings, "replay", prior=prior)
        session.max_image_bytes, session.b0_map = get_physical_memory_bytes(), b0_map

        def send_recording() -> None:
            with suppress(OSError), self.path.open("rb") as file:
                client_socket.sendfile(file, self.offset)
            with suppress(OSError):
                client_socket.shutdown(socket.SHUT_WR)

        threads = [threading.Thread(target=target) for target in (session.run, send_recording)]
        connection = MrdConnection(client_socket, None)
        for thread in threads:
            thread.start()
        try:
            yield from receive_images(connection.messages, "the replay")
        finally:
            session.stop("the replay was interrupted")
            connection.abort()
            for thread in threads:
                thread.join()
