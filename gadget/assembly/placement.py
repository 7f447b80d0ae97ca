"""Positions of readouts on a frame's grid, and their mask. Reconstruction and `inspect` share it, without torch."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from ismrmrd import Acquisition

from gadget.assembly.frames import Frame
from gadget.assembly.grid import Grid
from gadget.mrd.readouts import find_measured_samples, orient_readouts
from zsdugp.config.settings import Settings
from zsdugp.operators.masks import find_measured_lines

# This many readouts, evenly spaced, show whether the sampling along x has gaps.
_GAP_TEST_READOUT_COUNT = 64


class PlacedLine(NamedTuple):
    """A readout with its position relative to the k-space centre."""

    readout: Acquisition
    offsets: list[int]  # (z, y)
    samples: np.ndarray  # (coil, sample), trimmed and in the direction of increasing kx
    centre_index: int  # of the sample at kx = 0
    is_on_grid: bool
    has_data: bool  # a line of zeros was not acquired


class SamplingMask(NamedTuple):
    """The acquired part of one contrast's encoded grid."""

    lines: np.ndarray  # boolean (z, y)
    columns: np.ndarray  # boolean (x,): from the first to the last acquired sample
    is_scattered: bool  # whether the readouts have gaps within `columns`


def place_readouts(
    readouts: Sequence[Acquisition], frame: Frame, centre: Sequence[int] | None = None
) -> Iterator[PlacedLine]:
    """Yield the `readouts` of one contrast on the grid of `frame`. `centre` overrides its centre counters (z, y)."""
    offsets, is_on_grid = frame.grid.compute_offsets(readouts, centre)
    lines = orient_readouts(readouts, frame.forward_echo_offset, frame.grid.echo_shift)
    for readout, line_offsets, (samples, centre_index), is_line_on_grid in zip(
        readouts, offsets.tolist(), lines, is_on_grid.tolist(), strict=True
    ):
        has_data = bool(samples[0, samples.shape[1] // 2] or samples.any())
        yield PlacedLine(readout, line_offsets, samples, centre_index, is_line_on_grid, has_data)


def stack_lines(lines: Sequence[PlacedLine], column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples (line, coil, x) of `lines`, centred in `column_count` columns, and their mask (line, x)."""
    if all((line.samples.shape[1], line.centre_index) == (column_count, column_count // 2) for line in lines):
        rows = np.stack([line.samples for line in lines]).astype(np.complex64, copy=False)
        if rows[:, 0].all():  # the fast path for complete readouts
            return rows, np.ones((len(lines), column_count), bool)
    rows = np.zeros((len(lines), len(lines[0].samples), column_count), np.complex64)
    for row, line in zip(rows, lines, strict=True):
        start = column_count // 2 - line.centre_index
        samples = line.samples[:, max(-start, 0) : column_count - start]
        row[:, max(start, 0) : max(start, 0) + samples.shape[1]] = samples
    return rows, find_measured_samples(np.asarray(rows.any(1)))


def drop_filled_readouts(readouts: list[Acquisition], grid: Grid, settings: Settings) -> list[Acquisition]:
    """Return `readouts` without those outside `settings.acquired_fraction`, which the console has extrapolated."""
    if settings.acquired_fraction == 1:
        return readouts
    axis = 0 if grid.encoded_shape[0] > 1 else 1
    size = grid.encoded_shape[axis]
    rows = (grid.compute_offsets(readouts)[0][:, axis] + size // 2).clip(0, size - 1)
    has_data = np.isin(np.arange(size), rows[[readout.data.any() for readout in readouts]])
    return list(compress(readouts, find_measured_lines(has_data, settings)[rows])) or readouts


def compute_sampling_mask(frame: Frame, readouts: list[Acquisition], settings: Settings) -> SamplingMask:
    """Return the mask of `readouts`, one contrast of `frame`, without copying all their samples."""
    grid = frame.grid
    lines = list(place_readouts(drop_filled_readouts(readouts, grid, settings), frame))
    lines = [line for line in lines if line.has_data] or lines
    line_mask = np.zeros(grid.line_shape, bool)
    offsets = np.array([line.offsets for line in lines if line.is_on_grid], int).reshape(-1, 2)
    line_mask[tuple((offsets + grid.line_shape // 2).T)] = True

    if is_scattered := _is_scattered(lines):
        extent_lines = [line._replace(samples=line.samples[:1]) for line in lines]
    elif lines[0].has_data:  # the outer samples of a weak line may be rounded to zero
        extent_lines = [max(lines, key=lambda line: abs(line.samples[0]).max())]
    else:
        extent_lines = [lines[0]._replace(samples=np.ones_like(lines[0].samples))]
    is_acquired = stack_lines(extent_lines, grid.encoded_shape[2])[1].any(0)
    columns = np.logical_or.accumulate(is_acquired) & np.logical_or.accumulate(is_acquired[::-1])[::-1]
    return SamplingMask(line_mask, columns, is_scattered)


def _is_scattered(lines: Sequence[PlacedLine]) -> bool:
    """Return whether most lines skip samples between their first and last."""
    stride = len(lines) // _GAP_TEST_READOUT_COUNT + 1
    masks = (find_measured_samples(line.samples.any(0)[None])[0] for line in lines[::stride])
    has_gaps = [np.diff(np.flatnonzero(mask)).max(initial=1) > 1 for mask in masks if mask.any()]
    return bool(2 * sum(has_gaps) > len(has_gaps))
