"""Reading of a command's scan and auxiliary files."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gadget.cli.watchdog import exit_on_read_timeout
from gadget.mrd.protocol import Message
from zsdugp.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from ismrmrd import Acquisition

    from gadget.assembly.auxiliary_inputs import AuxiliaryInputs, Measurement
    from zsdugp.config.settings import Settings


def read_input(
    path: Path, with_waveforms: bool = False, on_timeout: Callable[[], None] | None = None
) -> tuple[Message, Iterable[Acquisition | Message]]:
    """Return the header message and the following items: a list, or an iterator for a stream or a large series.

    Args:
        path: A file, a named pipe, or `-` for standard input.
        with_waveforms: Whether to read the waveforms of an HDF5 file.
        on_timeout: Called before the process exits, if reading a corrupt file hangs.
    """
    from gadget.sources.registry import open_scan
    from gadget.sources.source import InputFile

    return open_scan(InputFile(path, with_waveforms, lambda: exit_on_read_timeout(path, on_timeout)))


@dataclass(frozen=True)
class AuxiliaryPaths:
    """The files of `--noise`, `--reference`, `--maps`, `--b1`, `--prior`, `--b0-map` and `--b0-scan`."""

    noise: Path | None = None
    reference: Path | None = None
    maps: Path | None = None
    b1: Path | None = None
    prior: Path | None = None
    b0_map: Path | None = None
    b0_scan: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [path for path in vars(self).values() if path is not None]

    def read_inputs(self, settings: Settings) -> AuxiliaryInputs:
        """Read the files. Raw data pass through the acquisition stages, with `settings`."""
        from gadget.assembly.auxiliary_inputs import AuxiliaryInputs
        from gadget.sources.b0_maps import read_b0_map
        from zsdugp import Prior

        if self.noise is not None and self.noise.suffix.lower() == ".npy":
            raise InputError("--noise takes raw data; save noise samples with their scan, as `noise` in a .npz")
        return AuxiliaryInputs(
            _read_measurement(self.noise, settings),
            _read_measurement(self.reference, settings),
            None if self.maps is None else _read_array(self.maps, "maps").astype("complex64"),
            None if self.b1 is None else _read_array(self.b1, "b1"),
            None if self.prior is None else Prior.load(self.prior),
            None if self.b0_map is None else read_b0_map(self.b0_map),
            _read_measurement(self.b0_scan, settings),
        )


def _read_array(path: Path, name: str) -> np.ndarray:
    from gadget.sources.numpy_files import load_arrays

    try:
        with path.open("rb") as file:
            return load_arrays(file, name)[name]
    except (OSError, InputError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _read_measurement(path: Path | None, settings: Settings) -> Measurement | None:
    from gadget.mrd.decoding import filter_acquisitions
    from gadget.mrd.header import parse_header
    from gadget.preprocessing.chain import preprocess_acquisitions

    if path is None:
        return None
    header, messages = read_input(path)
    acquisitions = preprocess_acquisitions(header.body, filter_acquisitions(messages), settings)
    return parse_header(header.body), list(acquisitions)
