"""Bounded reads from a byte stream that may be truncated or have invalid length fields."""

import math
from collections.abc import Callable

from zsdugp.errors import InputError

_CHUNK_BYTES = 2**20


class ByteReader:
    """Reads exact byte counts, and raises `InputError` if the stream ends, fails or exceeds its limit.

    Args:
        read: Returns the requested number of bytes, or fewer only at the end of the stream.
        max_bytes: The limit of `byte_count`, the total that has been read.
    """

    def __init__(self, read: Callable[[int], bytes], max_bytes: float = math.inf) -> None:
        self._read, self.max_bytes, self.byte_count = read, max_bytes, 0

    def read_bytes(self, size: int) -> bytes:
        """Return the next `size` bytes. Memory is allocated in chunks, as the bytes arrive."""
        if self.byte_count + size > self.max_bytes:
            raise InputError(
                f"the scan passes the limit of {self.max_bytes / 1e9:g} GB, or a length field in it is damaged; "
                "send it again, or raise the server's --max-gigabytes"
            )
        chunks = []
        for start in range(0, size, _CHUNK_BYTES):
            chunk_size = min(size - start, _CHUNK_BYTES)
            try:
                chunks.append(self._read(chunk_size))
            except TimeoutError:
                raise InputError(
                    f"read timed out at byte {self.byte_count}, before the MRD close message; run the scan again"
                ) from None
            except OSError as error:
                raise InputError(
                    f"read failed at byte {self.byte_count} ({error.strerror or error}); send the stream again"
                ) from None
            self.byte_count += len(chunks[-1])
            if len(chunks[-1]) < chunk_size:
                raise InputError(
                    f"the stream ends after {self.byte_count} bytes, before its close message; send or copy it again"
                )
        return b"".join(chunks)

    def read_uint(self, size: int) -> int:
        """Return the next `size` bytes as a little-endian unsigned integer."""
        return int.from_bytes(self.read_bytes(size), "little")
