"""A frame: the readouts of one slice or volume at one time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ismrmrd import Acquisition

from gadget.assembly.grid import Grid, plan_grid
from gadget.assembly.kspace_centre import PeakTracker, find_forward_echo_offset
from gadget.mrd.header import EncodingSpace
from gadget.mrd.multiband import BandReference
from gadget.mrd.readouts import get_line_counters, get_slice_position_mm, is_calibration_only
from gadget.mrd.vendors import VendorConventions


class FrameKey(NamedTuple):
    """The counters that identify a frame. Contrasts are solved together."""

    space: int
    repetition: int
    set: int
    phase: int
    slice: int

    @classmethod
    def from_readout(cls, readout: Acquisition) -> FrameKey:
        counters = readout.idx
        return cls(readout.encoding_space_ref, counters.repetition, counters.set, counters.phase, counters.slice)


@dataclass(frozen=True)
class Frame:
    """The input readouts of one reconstruction."""

    key: FrameKey
    space: EncodingSpace
    conventions: VendorConventions
    peak_tracker: PeakTracker  # of its whole encoding space
    contrasts: list[list[Acquisition]]  # in the order of their counters
    reference: list[Acquisition]  # of all contrasts, for the coil maps; empty if the image lines contain the ACS
    is_time_averaged: bool  # whether the reference is the mean of several frames
    noise: list[Acquisition]
    phase_reference: Frame | None  # the first frame of this slice, whose virtual coil gives all of them one phase
    last_readout_index: int  # in the scan

    @property
    def coil_count(self) -> int:
        return self.contrasts[0][0].active_channels

    @cached_property
    def bands(self) -> list[BandReference]:
        """One reference line of each simultaneous slice of a multiband frame, in spatial order, and otherwise none."""
        return list({line.idx.contrast: line for line in self.reference if isinstance(line, BandReference)}.values())

    @property
    def caipi_shifts(self) -> list[float] | None:
        return [band.caipi_shift for band in self.bands] or None

    @property
    def slice_keys(self) -> list[FrameKey]:
        """The keys of its images: one for each band, or its own."""
        return [self.key._replace(slice=band.slice_index) for band in self.bands] or [self.key]

    @property
    def image_count(self) -> int:
        return len(self.contrasts) * len(self.slice_keys)

    @cached_property
    def forward_echo_offset(self) -> int | None:
        return find_forward_echo_offset(self)

    @cached_property
    def grid(self) -> Grid:
        return plan_grid(self)

    @cached_property
    def is_volume(self) -> bool:
        """Whether the readouts have several partitions, regardless of the header's matrix."""
        return len({readout.idx.kspace_encode_step_2 for readouts in self.contrasts for readout in readouts}) > 1

    @cached_property
    def is_empty(self) -> bool:
        return not any(readout.data.any() for readouts in self.contrasts for readout in readouts)

    @cached_property
    def averages(self) -> list[int]:
        """The average counters of a single-coil frame whose averages all have the same lines, and otherwise none."""
        if self.coil_count > 1:
            return []
        lines = defaultdict(set)
        for readouts in self.contrasts:
            for readout in readouts:
                lines[readout.idx.average].add((readout.idx.contrast, *get_line_counters(readout)))
        first, *others = lines.values()
        return sorted(lines) if others and all(other == first for other in others) else []


class FrameStatistics(NamedTuple):
    """The counts that are retained after a frame is released."""

    key: FrameKey
    contrast_count: int
    line_count: int  # over all contrasts

    @classmethod
    def from_frame(cls, frame: Frame) -> FrameStatistics:
        readouts = [readout for contrast in frame.contrasts for readout in contrast if not is_calibration_only(readout)]
        lines = {(readout.idx.contrast, *get_line_counters(readout)) for readout in readouts}
        return cls(frame.key, len(frame.contrasts), len(lines))


def group_by_contrast(readouts: Iterable[Acquisition]) -> list[list[Acquisition]]:
    """Return the `readouts` of each contrast, in the order of `idx.contrast`."""
    groups = defaultdict(list)
    for readout in readouts:
        groups[readout.idx.contrast].append(readout)
    return [groups[contrast] for contrast in sorted(groups)]


def get_sort_key(frame: Frame) -> tuple[tuple[int, ...], float, int]:
    """Return a key that orders each `frame` by its counters, and slices by their positions."""
    return frame.key[:-1], get_slice_position_mm(frame.contrasts[0][0]), frame.key.slice
