"""The interface of an input format."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from ismrmrd import Acquisition

from gadget.mrd.protocol import Message
from zsdugp.errors import InputError

STDIO_PATH = Path("-")


@dataclass
class InputFile:
    """A regular file, a named pipe or standard input, and the options for reading it.

    Attributes:
        path: `STDIO_PATH` stands for standard input.
        with_waveforms: Whether the caller uses waveforms. If not, a source may skip them.
        watchdog: Returns a context manager for library calls that can hang on a damaged file.
    """

    path: Path
    with_waveforms: bool = False
    watchdog: Callable[[], AbstractContextManager[None]] = nullcontext
    _stream: BufferedReader | None = field(default=None, init=False)

    @property
    def is_regular_file(self) -> bool:
        """Whether a library may open `path` itself. A pipe can be read only once, through `stream`."""
        # `Path.is_file` raises on a directory without search permission.
        return self.path != STDIO_PATH and os.path.isfile(self.path) and os.access(self.path, os.R_OK)  # noqa: PTH113

    @property
    def stream(self) -> BufferedReader:
        """The bytes of the input. It is opened read-only at the first access."""
        if self._stream is None:
            self._stream = open(0, "rb", closefd=False) if self.path == STDIO_PATH else self.path.open("rb")  # noqa: SIM115
            if self._stream.isatty():
                raise InputError("it is a terminal; pipe an MRD stream into it, or name a file")
        return self._stream

    def peek_prefix(self) -> bytes:
        """Return the first bytes without consuming them: a buffer's worth of a file, but maybe only one of a pipe."""
        return self.stream.peek(1)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()


@dataclass(frozen=True)
class Source:
    """One input format.

    Attributes:
        name: The name of the format in messages.
        detect: Returns whether an input has this format, and consumes none of its bytes.
        read: Returns the header message, then the acquisitions and any other messages. A list marks a scan that is
            complete in memory, and an iterator is read on demand. It raises `InputError` for invalid input, and the
            registry adds the path to the message.
    """

    name: str
    detect: Callable[[InputFile], bool]
    read: Callable[[InputFile], Iterable[Acquisition | Message]]

    @classmethod
    def from_prefixes(
        cls, name: str, prefixes: tuple[bytes, ...], read_file: Callable[[BinaryIO], Iterable[Acquisition | Message]]
    ) -> Source:
        """Return the source of a format that starts with one of `prefixes`, and whose bytes `read_file` decodes."""
        return cls(name, lambda file: file.peek_prefix().startswith(prefixes), lambda file: read_file(file.stream))
