"""Recording of the bytes that a server receives, within a disk quota.

A recording is an MRD stream: one text message with the server's own settings, and then all that the client sent.
"""

import json
import os
import re
import socket
import stat
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import zsdugp
from gadget.config import HostSettings
from gadget.hosts.private_files import ENTRY_PATTERN, make_entry_name, make_private_directory
from gadget.mrd.encoding import encode_message
from gadget.mrd.protocol import LENGTH_BYTES, Message, MessageId

_SIGNATURE = b'{"zsdugp_recording"'
_SIGNATURE_OFFSET = 2 + LENGTH_BYTES[MessageId.TEXT]


def is_recording(path: Path) -> bool:
    """Return whether the file `path` starts with the text message of a recording."""
    with path.open("rb") as file:
        return file.read(_SIGNATURE_OFFSET + len(_SIGNATURE))[_SIGNATURE_OFFSET:] == _SIGNATURE


class RawArchive:
    """The recordings in `directory`.

    Args:
        directory: is created if necessary. Only recordings are ever deleted from it.
        quota_bytes: the limit on the finished recordings, and separately on the running ones. An old recording is
            therefore deleted only for a new one that is complete and fits.
        settings: the server's defaults.
        prior_path: the server's saved network weights.
        b0_map_path: the server's B0 map.
    """

    def __init__(
        self,
        directory: Path,
        quota_bytes: float,
        settings: HostSettings,
        prior_path: Path | None,
        b0_map_path: Path | None = None,
    ) -> None:
        make_private_directory(directory, "--save-raw")
        self.directory, self.quota_bytes = directory, quota_bytes
        self.running_sizes: dict[Path, int] = {}  # in bytes
        self.lock = threading.Lock()
        description = {
            "zsdugp_recording": zsdugp.__version__,
            "settings": settings.model_dump(mode="json", exclude_unset=True),
            "prior": prior_path and str(prior_path.absolute()),
            "b0_map": b0_map_path and str(b0_map_path.absolute()),
        }
        self.first_message = encode_message(Message(MessageId.TEXT, json.dumps(description).encode()))

    def enforce_quota(self, newest_path: Path) -> None:
        """Delete the oldest recordings, including partial ones of a killed server, but never `newest_path`."""
        entries = []
        for path in self.directory.iterdir():
            if re.fullmatch(rf"{ENTRY_PATTERN}\.(bin|partial)", path.name) and path not in self.running_sizes:
                with suppress(OSError):  # it belongs to another user, or another server has deleted it
                    if stat.S_ISREG((status := path.lstat()).st_mode) and is_recording(path):
                        entries.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total_bytes > self.quota_bytes and path != newest_path:
                path.unlink(missing_ok=True)
                total_bytes -= size


class Recording:
    """The file of one connection in `archive`. An error discards the file, and does not affect the scan."""

    def __init__(self, archive: RawArchive) -> None:
        self.path = archive.directory / f"{make_entry_name()}.bin"
        self._error: str | None = None
        self._archive, self._partial_path = archive, self.path.with_suffix(".partial")
        self._file: BinaryIO | None = None

    def append(self, data: bytes | memoryview) -> None:
        """Write `data`. The file is created with the first bytes."""
        if self._error is not None or not data:
            return
        archive = self._archive
        try:
            if self._file is None:
                self._file = open(self._partial_path, "xb", opener=_open_private)  # noqa: SIM115
                data = archive.first_message + data
            with archive.lock:
                archive.running_sizes[self._partial_path] = self._file.tell() + len(data)
                if sum(archive.running_sizes.values()) > archive.quota_bytes:
                    raise OSError(f"it exceeds --save-raw-gigabytes {archive.quota_bytes / 1e9:g}")
            self._file.write(data)
            self._file.flush()  # a scan that kills the server is the one to keep
        except OSError as error:
            self._error = error.strerror or str(error)
            self.discard()

    def commit(self) -> str | None:
        """Give the file its final name, or return why there is no file."""
        try:
            if self._file is not None:
                self._file.close()
                with self._archive.lock:
                    del self._archive.running_sizes[self._partial_path]
                    self._archive.enforce_quota(self._partial_path)
                    self._partial_path.rename(self.path)
        except OSError as error:
            self._error = error.strerror
            self.discard()
        return self._error

    def discard(self) -> None:
        """Delete the file."""
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
            with suppress(OSError):
                self._partial_path.unlink()
            with self._archive.lock:
                self._archive.running_sizes.pop(self._partial_path, None)
            self._file = None


class RecordingSocket(socket.socket):
    """Takes over `tcp_socket`, and appends every received byte to `recording`, also those that are never parsed."""

    def __init__(self, tcp_socket: socket.socket, recording: Recording) -> None:
        super().__init__(fileno=tcp_socket.detach())
        self._recording = recording

    def recv(self, *arguments: Any) -> bytes:
        self._recording.append(data := super().recv(*arguments))
        return data

    def recv_into(self, buffer: Any, *arguments: Any) -> int:
        byte_count = super().recv_into(buffer, *arguments)
        self._recording.append(memoryview(buffer)[:byte_count])
        return byte_count


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
