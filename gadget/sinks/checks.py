"""Validation of an output path and of the image layout, before the reconstruction starts."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import ismrmrd

from gadget.sinks.fingerprint import has_fingerprint
from gadget.sinks.registry import FORMATS, DirectoryPath, OutputFormat, select_file_format, select_pipe_format
from gadget.sources.source import STDIO_PATH
from zsdugp.errors import OutputError


def check_output(
    path: Path, input_paths: Sequence[Path], format_name: str | None = None, is_complex: bool = False
) -> OutputFormat:
    """Return the format of an output, or raise `OutputError` if writing it would fail or destroy other data.

    Args:
        path: A file, a directory, a named pipe, or `-` for standard output.
        input_paths: Files that must not be overwritten.
        format_name: The value of `--format`. None selects the format by suffix.
        is_complex: Whether complex pixels will be written.
    """
    if path == STDIO_PATH and os.isatty(1):
        raise OutputError("standard output is a terminal; pipe it to a program, or give -o a file")
    for input_path in input_paths:
        with suppress(OSError):
            if STDIO_PATH not in (path, input_path) and path.samefile(input_path):
                raise OutputError(f"the output {path} is the input; choose another name")
    output_format = select_pipe_format(format_name) if is_pipe(path) else select_file_format(path, format_name)
    if isinstance(path, DirectoryPath) and not output_format.is_directory and not is_pipe(path):
        raise OutputError(f"{path}{os.sep} names a directory; give the name of a file")
    if is_complex and not output_format.supports_complex:
        suffixes = ", ".join(entry.suffixes[0] for entry in FORMATS if entry.supports_complex)
        raise OutputError(
            f"{output_format.name} holds only magnitudes; do not request complex pixels, or write one of {suffixes}"
        )
    # `Path.is_file` would raise `PermissionError` in an unreadable directory.
    is_nonempty_file = os.path.isfile(path) and path.stat().st_size  # noqa: PTH113
    is_occupied = os.path.lexists(path) if output_format.is_directory else is_nonempty_file
    if is_occupied and not is_zsdugp_output(path, output_format):
        raise OutputError(f"{path} exists and is not an earlier output of zsdugp; choose another name, or delete it")
    return output_format


def check_layout(output_format: OutputFormat, images: Iterable[ismrmrd.Image]) -> None:
    """Raise `OutputError` if `output_format` cannot hold the shapes and positions of `images`."""
    if check := getattr(output_format.load_module(), "check_layout", None):
        check(list(images))


def is_zsdugp_output(path: Path, output_format: OutputFormat) -> bool:
    """Return whether zsdugp wrote the existing `path` in `output_format`."""
    return getattr(output_format.load_module(), "is_zsdugp_output", has_fingerprint)(path)


def is_pipe(path: Path) -> bool:
    """Return whether `path` is a named pipe or `-`."""
    with suppress(OSError):
        return path == STDIO_PATH or path.is_fifo()
    return False
