"""The directories in which a server keeps patient data, and the names of its entries there."""

import secrets
import time
from pathlib import Path
from tempfile import TemporaryFile

from zsdugp.errors import OutputError

ENTRY_PATTERN = r"zsdugp-[0-9]{8}T[0-9]{6}Z-[0-9a-f]{8}"


def make_entry_name() -> str:
    """Return a unique name that matches `ENTRY_PATTERN`, sorts by UTC time, and contains no text of a client."""
    return f"zsdugp-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"


def make_private_directory(directory: Path, option: str) -> None:
    """Create `directory` for this user alone unless it exists. Raise `OutputError`, naming `option`, if unwritable."""
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OutputError(
            f"cannot write to {option} {directory}: {error.strerror}; name a writable directory"
        ) from None
