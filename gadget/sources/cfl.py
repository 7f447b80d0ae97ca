"""BART's k-space files: complex64 samples in NAME.cfl, first dimension fastest, and the dimensions in NAME.hdr."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.builders import make_header
from gadget.mrd.protocol import Message, MessageId
from gadget.sources.kspace_arrays import check_stack_shape, make_slice_readouts
from gadget.sources.source import InputFile, Source
from zsdugp.errors import InputError

# Average, slice, time, echo, coil, z, y and x in https://github.com/mrirecon/bart/blob/master/src/misc/mri.h
_DIMENSIONS = 14, 13, 10, 5, 3, 2, 1, 0
_DIMENSION_COUNT = 16
_MAX_HEADER_BYTES = 2**16


def _get_base_name(path: Path) -> str:
    """BART's commands name a pair of files without its suffixes."""
    return str(path).removesuffix(path.suffix if path.suffix in (".cfl", ".hdr") else "")


def _detect_cfl(file: InputFile) -> bool:
    return file.path.suffix == ".cfl" or (
        (file.path.suffix == ".hdr" or not os.path.lexists(file.path))
        and os.path.lexists(f"{_get_base_name(file.path)}.cfl")
    )


def _read_items(file: InputFile) -> Iterator[Message | Acquisition]:
    base_name = _get_base_name(file.path)
    samples_path = Path(f"{base_name}.cfl")
    byte_count, shape = samples_path.stat().st_size, _read_shape(Path(f"{base_name}.hdr"))
    if byte_count != 8 * math.prod(shape):
        raise InputError(
            f"it has {byte_count} bytes, but its .hdr file implies {8 * math.prod(shape)}; write both files again"
        )
    if shape[-1] == 1:  # a ky-kz plane at one readout position
        shape = (*shape[:-3], 1, *shape[-3:-1])
    average_count, slice_count, repetition_count, *frame_shape = shape
    check_stack_shape((slice_count, *frame_shape))
    if max(average_count, repetition_count) >= 2**16:
        raise InputError("it has over 65535 averages or time points; check the order of its dimensions")
    samples = np.memmap(samples_path, "<c8", "r", shape=shape)
    yield Message(MessageId.HEADER, make_header(shape[-3:], shape[-3:]))
    for repetition, slice_index, average in np.ndindex(repetition_count, slice_count, average_count):
        for readout in make_slice_readouts(samples[average, slice_index, repetition], slice_index, shape[-3]):
            readout.idx.repetition, readout.idx.average = repetition, average
            yield readout


def _read_shape(path: Path) -> tuple[int, ...]:
    """Return (average, slice, time, echo, coil, z, y, x)."""
    if not path.is_file():
        raise InputError(f"{path.name} is missing; keep it beside the .cfl file")
    with path.open("rb") as file:
        match = re.search(rb"# Dimensions\s+((?:[1-9]\d{0,8}[ \t]*)+)[\r\n]", file.read(_MAX_HEADER_BYTES) + b"\n")
    if match is None:
        raise InputError(f"{path.name} has no valid `# Dimensions` line; write the files with BART or writecfl")
    sizes = [*map(int, match[1].split()), *[1] * _DIMENSION_COUNT]
    for dimension, size in enumerate(sizes):
        if size > 1 and dimension not in _DIMENSIONS:
            raise InputError(
                f"its dimension {dimension} has size {size}; use 0 to 2 for k-space, 3 for coils, 5 for contrasts, "
                "10 for time, 13 for slices and 14 for averages (`bart transpose`)"
            )
    return tuple(sizes[dimension] for dimension in _DIMENSIONS)


SOURCE = Source("BART .cfl", _detect_cfl, _read_items)
