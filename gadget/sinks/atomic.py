"""Atomic creation and replacement of output files and directories."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import BinaryIO

from zsdugp.errors import OutputError

_STAGING_PREFIX = ".zsdugp-"
_STAGING_PATTERN = _STAGING_PREFIX + "[a-z0-9_]" * 8  # the names that `mkdtemp` generates
_LOCK_NAME = ".zsdugp.lock"


@contextmanager
def write_atomically(path: Path, check_target: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. Enter it before computing, to fail early.

    `check_target` is called before the block and before the replacement, and may raise to protect `path`.
    """
    with _stage_output(path) as (temporary, target):
        if target.exists() and not target.is_file():
            raise OutputError(f"the output {path} is a directory or a device; give the name of a file")
        check_target()
        yield temporary
        check_target()
        if target.exists():
            shutil.copymode(target, temporary)  # preserves restricted permissions
        temporary.replace(target)


@contextmanager
def write_directory_atomically(path: Path, check_target: Callable[[], None]) -> Iterator[Path]:
    """Like `write_atomically`, for a directory that the block creates."""
    with _stage_output(path) as (temporary, target):
        if Path.cwd().is_relative_to(target):
            raise OutputError(f"the output directory {path} is in use as the working directory; name a new one")
        check_target()
        yield temporary
        check_target()
        if target.exists():
            shutil.copymode(target, temporary)
            target.replace(temporary.with_name(f"earlier {temporary.name}"))
        temporary.replace(target)


@contextmanager
def _stage_output(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a path in a staging directory beside the target, and the target."""
    try:
        target = Path(os.path.realpath(path))  # `resolve` raises on a symbolic link loop
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_directories(target.parent)
        with _create_staging_directory(target.parent) as directory:
            yield directory / (path.name if path.name not in ("", "..") else "output"), target
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def _create_staging_directory(parent: Path) -> Iterator[Path]:
    """The directory is locked while this process runs. The system releases the lock even after SIGKILL."""
    while True:
        with ExitStack() as stack:
            directory = Path(mkdtemp(prefix=_STAGING_PREFIX, dir=parent))
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            try:
                lock_file = stack.enter_context((directory / _LOCK_NAME).open("ab"))
                _lock_exclusively(lock_file)
            except (FileNotFoundError, BlockingIOError):
                continue  # another process found it before it was locked, and is removing it
            except OSError:
                pass  # without lock support, no other process can lock and remove it either
            if directory.exists():
                yield directory
                return


def _remove_stale_directories(parent: Path) -> None:
    """Remove the staging directories of killed processes, which can hold patient data."""
    for directory in parent.glob(_STAGING_PATTERN):
        if not directory.is_symlink():
            with suppress(OSError), (directory / _LOCK_NAME).open("ab") as lock_file:
                _lock_exclusively(lock_file)
                shutil.rmtree(directory, ignore_errors=True)
                lock_file.close()  # NFS and Windows keep a file while it is open
                shutil.rmtree(directory, ignore_errors=True)


def _lock_exclusively(file: BinaryIO) -> None:
    """Raise `OSError` if another open file holds the lock."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
