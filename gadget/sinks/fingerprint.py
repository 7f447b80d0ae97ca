"""Scan fingerprints, which keep the output of one scan from overwriting that of another."""

import gzip
import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from gadget.mrd.protocol import Message
from gadget.sources.statistics import AcquisitionStatistics

_PATTERN = re.compile(rb"zsdugp-scan-[0-9a-f]{16}")
_CHUNK_BYTES, _OVERLAP_BYTES = 2**20, 64


@dataclass(frozen=True)
class ScanIdentity:
    """The scan that an output belongs to. Until all samples are read, each digest is a prefix of its final value."""

    input_path: Path
    header: Message  # its `body` is the XML header
    statistics: AcquisitionStatistics

    @property
    def fingerprint(self) -> str:
        """A digest of the header and the samples, to be stored in the output file."""
        return f"zsdugp-scan-{self._compute_digest(self.header.body)}"

    @property
    def file_prefix(self) -> str:
        """The start of each file name in an output directory. This digest also covers the input's file name."""
        return self._compute_digest(os.fsencode(self.input_path.name) + self.header.body)

    def _compute_digest(self, content: bytes) -> str:
        checksum = f"{self.statistics.checksum:08x}" if self.statistics.is_checksum_final else ""
        return sha256(content).hexdigest()[:8] + checksum


def has_fingerprint(path: Path, prefix: str = "") -> bool:
    """Return whether the plain or gzip file `path` holds a fingerprint, and its first one starts with `prefix`."""
    with suppress(OSError, EOFError, zlib.error), path.open("rb") as raw_file:
        is_compressed = raw_file.peek(2)[:2] == b"\x1f\x8b"
        file, overlap = gzip.GzipFile(fileobj=raw_file) if is_compressed else raw_file, b""
        while chunk := file.read(_CHUNK_BYTES):
            if match := _PATTERN.search(overlap + chunk):
                return match[0].decode().startswith(prefix)
            overlap = chunk[-_OVERLAP_BYTES:]
    return False
