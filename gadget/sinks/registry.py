"""The registry of output formats. It imports no heavy library, because `--help` lists it."""

import os
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from zsdugp.errors import OutputError


@dataclass(frozen=True)
class OutputFormat:
    """An output format and its capabilities."""

    name: str  # the value of `--format`, and the name of the module in `gadget.sinks.formats`
    description: str  # for help texts and error messages
    suffixes: tuple[str, ...]  # in lower case; outputs that are named after their inputs get the first
    supports_complex: bool = False  # otherwise complex pixels are refused
    supports_map_series: bool = False  # otherwise each map and extra series gets a file, such as NAME_T1map.nii
    combines_maps: bool = False  # without `supports_map_series`: all maps go to one file, NAME_maps.png
    has_sidecars: bool = False  # its module defines `make_sidecars`
    supports_streaming: bool = False  # it can be written to a pipe while the scan runs
    keeps_previews: bool = False  # a server's previews are stored with the final images
    is_directory: bool = False  # `write_images` creates a directory, whose file names start with `scan.file_prefix`
    header_suffix: str = ""  # of a second file, from `make_header_file`, which holds the fingerprint

    def load_module(self) -> ModuleType:
        """Import the format's module. `gadget.sinks.formats` documents its functions."""
        return import_module(f"gadget.sinks.formats.{self.name}")


_MRD_CAPABILITIES: dict[str, Any] = {"supports_complex": True, "supports_map_series": True, "keeps_previews": True}
# The first is the default for an output directory.
FORMATS = [
    OutputFormat("ismrmrd", "ISMRMRD", (".h5", ".hdf5", ".mrd"), **_MRD_CAPABILITIES),
    OutputFormat("stream", "an MRD stream", (".bin", ".stream"), **_MRD_CAPABILITIES, supports_streaming=True),
    OutputFormat("dicom", "a DICOM directory", (".dcm", ".dicom"), supports_map_series=True, is_directory=True),
    OutputFormat("nifti", "NIfTI", (".nii.gz", ".nii"), supports_complex=True, has_sidecars=True),
    OutputFormat("numpy", "NumPy", (".npy",), supports_complex=True),
    OutputFormat("cfl", "BART", (".cfl",), supports_complex=True, header_suffix=".hdr"),
    OutputFormat("png", "a PNG montage", (".png",), combines_maps=True),
]


class DirectoryPath(type(Path())):  # type: ignore[misc]
    """A path that was given with a trailing slash, which `Path` drops."""


def parse_output_path(text: str) -> Path:
    """Return `text` as a path; as a `DirectoryPath` if it ends in a slash."""
    return DirectoryPath(text) if text.endswith(("/", os.sep)) else Path(text)


def get_format(name: str | None) -> OutputFormat:
    """Return the format called `name`, or the default format for None."""
    return next(entry for entry in FORMATS if name in (None, entry.name))


def find_format_by_suffix(path: Path) -> OutputFormat | None:
    """Return the format that the suffix of `path` implies, if any."""
    return next((entry for entry in FORMATS if path.name.lower().endswith(entry.suffixes)), None)


def select_file_format(path: Path, format_name: str | None) -> OutputFormat:
    """Return the format of the file or directory `path`, from its suffix and the `--format` value `format_name`."""
    implied = find_format_by_suffix(path)
    if implied and format_name not in (None, implied.name):
        raise OutputError(
            f"the suffix of {path.name} implies {implied.name}, but --format is {format_name}; change one"
        )
    if not implied and format_name is None:
        suffixes = ", ".join(entry.suffixes[0] for entry in FORMATS)
        raise OutputError(
            f"the format of {path.name} is unknown; end its name in {suffixes}, or give --format, "
            "or add a trailing slash for a directory"
        )
    return implied or get_format(format_name)


def select_pipe_format(format_name: str | None) -> OutputFormat:
    """Return the streaming format called `format_name`, or the first one for None."""
    candidates = [entry for entry in FORMATS if entry.supports_streaming]
    for entry in candidates:
        if format_name in (None, entry.name):
            return entry
    descriptions = " or ".join(entry.description for entry in candidates)
    raise OutputError(f"--format is {format_name}, but a pipe takes only {descriptions}; write to a file")
