"""Streaming output to a named pipe or standard output."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import ismrmrd

from gadget.mrd.protocol import Message
from gadget.sinks.checks import is_pipe
from gadget.sinks.registry import OutputFormat
from gadget.sinks.spool import AnyImage, ImageSpool, StoredImage
from gadget.sources.source import STDIO_PATH
from zsdugp.errors import OutputError

_READER_TIMEOUT_S = 3
_MAX_QUEUED_BYTES = 2**25


class _IncompleteStream(Exception):
    """Ends the stream without its close message."""


class PipeWriter:
    """Writes in a thread and spools to disk, because the reader may send the whole input before it opens the pipe."""

    def __init__(self, path: Path, output_format: OutputFormat, header: Message) -> None:
        self.image_count = 0
        self._path, self._header = path, header
        self._write_stream = output_format.load_module().write_stream
        self._queue: SimpleQueue[AnyImage | _IncompleteStream | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._write_images, daemon=True)
        self._spool: ImageSpool | None = None
        self._appended_bytes, self._written_bytes = 0, 0  # of the images in memory; each has one writing thread
        self._error: Exception | None = None

    def check_target(self) -> None:
        """A pipe replaces nothing."""

    def append(self, image: ismrmrd.Image) -> None:
        self._raise_write_error()
        if not self.image_count:
            self._thread.start()
        self.image_count += 1
        if self._appended_bytes - self._written_bytes < _MAX_QUEUED_BYTES:
            self._appended_bytes += image.data.nbytes
            self._queue.put(image)
            return
        try:
            self._spool = self._spool or ImageSpool()
            self._queue.put(self._spool.store(image))
        except OSError as error:
            raise OutputError(f"cannot buffer images for {self._path}: {error.strerror}; read it sooner") from None

    def commit(self, is_complete: bool = True) -> None:
        """Wait until the reader has received every image. An incomplete stream gets no close message."""
        if self.image_count:
            self._queue.put(None if is_complete else _IncompleteStream())
            self._thread.join()
        if self._spool is not None:
            self._spool.close()
        self._raise_write_error()

    def _raise_write_error(self) -> None:
        if isinstance(error := self._error, OSError):
            raise OutputError(f"cannot write to {self._path}: {error.strerror}; check the program that reads it")
        if error is not None:
            raise error

    def _write_images(self) -> None:
        try:
            with open(1, "wb", closefd=False) if self._path == STDIO_PATH else self._path.open("wb") as file:
                self._write_stream(file, self._header, self._dequeue_images())
        except _IncompleteStream:
            pass
        except Exception as error:
            self._error = error

    def _dequeue_images(self) -> Iterator[ismrmrd.Image]:
        while (item := self._queue.get()) is not None:
            if isinstance(item, _IncompleteStream):
                raise item
            if isinstance(item, StoredImage):
                yield item.load()
            else:
                yield item
                self._written_bytes += item.data.nbytes


def close_fifo(path: Path) -> None:
    """Send end-of-file if `path` is a named pipe, so that its reader, even one that opens it late, does not block."""
    deadline = time.monotonic() + _READER_TIMEOUT_S
    while path != STDIO_PATH and is_pipe(path) and time.monotonic() < deadline:
        with suppress(OSError):
            return os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        time.sleep(0.05)
