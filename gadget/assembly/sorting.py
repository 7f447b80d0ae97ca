"""Sorting of readouts into noise, calibration data and frames."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import filterfalse

import numpy as np
from ismrmrd import Acquisition

from gadget.assembly.calibration_lines import is_calibration_embedded, lacks_acs, select_reference
from gadget.assembly.cardiac_phases import drop_incomplete_phases
from gadget.assembly.frames import Frame, FrameKey, FrameStatistics, get_sort_key, group_by_contrast
from gadget.assembly.kspace_centre import PeakTracker
from gadget.assembly.time_average import TimeAverage
from gadget.assembly.validation import check_readouts, check_slice_counters, check_space, warn_if_truncated
from gadget.mrd.header import Header
from gadget.mrd.multiband import BandReference, make_reference_error
from gadget.mrd.readouts import (
    NON_IMAGING_FLAGS,
    compute_energy,
    is_adjustment,
    is_calibration,
    is_calibration_only,
    is_noise,
    is_prescan,
)
from zsdugp.errors import InputError

logger = logging.getLogger(__name__)

# A series that is released repetition by repetition is calibrated from the mean of this many frames at its start.
_CALIBRATION_FRAME_COUNT = 16


class AdjustmentOnlyError(InputError):
    """The measurement holds at most noise and coil adjustments. A host does not report it as an error."""


class LateReadoutError(InputError):
    """A readout belongs to a frame that has been released."""


def sort_frames(header: Header, acquisitions: Iterable[Acquisition]) -> list[Frame]:
    """Return the frames of a whole scan with `header` and preprocessed `acquisitions`, sorted by `get_sort_key`."""
    sorter = FrameSorter(header)
    for readout in acquisitions:
        sorter.add_readout(readout)
    return sorter.build_remaining_frames()


class FrameSorter:
    """Sorts the readouts of a scan incrementally, and builds frames from them on request."""

    def __init__(self, header: Header) -> None:
        self._header, self._readout_count, self._is_adjustment = header, 0, True
        self._noise: list[Acquisition] = []
        self._frame_readouts: dict[FrameKey, list[Acquisition]] = defaultdict(list)
        self._last_readout_indices: dict[FrameKey, int] = {}
        self._references: dict[int, dict[FrameKey, list[Acquisition]]] = defaultdict(dict)  # by slice
        self._peak_trackers: dict[int, PeakTracker] = defaultdict(PeakTracker)  # by space
        self._frozen_peak_spaces: set[int] = set()
        self._time_averages: dict[tuple[int, int, int], TimeAverage] = defaultdict(TimeAverage)  # by space, set, slice
        self._first_keys: dict[tuple[int, int, int], FrameKey] = {}  # with data, by space, slice and coil count
        self._first_frames: dict[FrameKey, Frame] = {}  # those of `_first_keys` that are released
        self._released: dict[FrameKey, FrameStatistics] = {}
        self.prescan: list[Acquisition] = []  # of the array and the body coil, before the first release
        self.has_data = False  # whether any image readout is nonzero

    def add_readout(self, readout: Acquisition) -> FrameKey | None:
        """Return the frame of `readout`, or None if it is neither image nor calibration data."""
        index, self._readout_count = self._readout_count, self._readout_count + 1
        self._is_adjustment &= is_adjustment(readout)
        if readout.data.size == 0 or (readout.flags & NON_IMAGING_FLAGS and not is_noise(readout)):
            if is_prescan(readout) and not self._released:
                self.prescan.append(readout)
            return None
        if not (math.isfinite(energy := compute_energy(readout)) or np.isfinite(readout.data).all()):
            raise InputError(f"acquisition {index} holds NaN or infinite samples; convert the scan again, or drop it")
        if is_noise(readout):  # this flag overrides the others
            if not self._released:  # a series keeps the prewhitening of its start
                self._noise.append(readout)
            return None
        key = FrameKey.from_readout(readout)
        if key.space >= len(self._header.spaces):
            raise InputError(f"acquisition {index} names encoding space {key.space}, which the header lacks; add it")
        if is_new_frame := key not in self._frame_readouts:
            check_space(self._header.spaces[key.space])
            if key in self._released:
                raise LateReadoutError(
                    f"acquisition {index} belongs to repetition {key.repetition}, which is already reconstructed; "
                    "state the averages and contrasts in the header's encodingLimits, or set streaming to false"
                )
        self._get_time_average(key).add_readout(readout, is_new_frame)
        self._frame_readouts[key].append(readout)
        self._last_readout_indices[key] = index
        if not is_calibration_only(readout):
            self.has_data = self.has_data or bool(readout.data.any())
            if key.space not in self._frozen_peak_spaces:
                self._peak_trackers[key.space].add_readout(readout, energy)
            if energy and readout.active_channels > 1:
                self._first_keys.setdefault((key.space, key.slice, readout.active_channels), key)
        if is_calibration(readout) and readout.data.any():
            self._references[key.slice].setdefault(key, []).append(readout)
        return key

    def get_readouts(self, key: FrameKey) -> list[Acquisition]:
        """Return the image and calibration readouts of the unreleased frame `key`."""
        return self._frame_readouts[key]

    def build_frame(self, key: FrameKey) -> Frame:
        """Return the frame `key` with the readouts that have been added so far."""
        space, readouts = self._header.spaces[key.space], self._frame_readouts[key]
        is_embedded = is_calibration_embedded(readouts, space)
        contrasts = group_by_contrast(readouts if is_embedded else filterfalse(is_calibration_only, readouts))
        check_readouts(space, contrasts)

        references, average = self._references[key.slice], self._get_time_average(key)
        if key in references:
            reference = [] if is_embedded else references[key]
        else:
            reference = select_reference(key, references, self._header.spaces)
        if space.multiband_factor > 1 and not any(isinstance(line, BandReference) for line in reference):
            raise make_reference_error(f"slice {key.slice} of encoding space {key.space} has no reference")
        is_time_averaged = space.calibration_mode == "interleaved" or (
            average.frame_count > 1 and not reference and all(lacks_acs(lines, space) for lines in contrasts)
        )
        if is_time_averaged:
            reference = average.get_readouts()
        coil_count = contrasts[0][0].active_channels
        first_key = self._first_keys.get((key.space, key.slice, coil_count), key)
        first_frame = None if first_key == key else self._first_frames.get(first_key) or self.build_frame(first_key)
        return Frame(
            key=key,
            space=space,
            conventions=self._header.conventions,
            peak_tracker=self._peak_trackers[key.space].copy(),
            contrasts=contrasts,
            reference=[readout for readout in reference if readout.active_channels == coil_count],
            is_time_averaged=is_time_averaged,
            noise=[scan for scan in self._noise if scan.active_channels == coil_count],
            phase_reference=first_frame,
            last_readout_index=self._last_readout_indices[key],
        )

    def is_current(self, frame: Frame) -> bool:
        """Return whether `frame` is unreleased and has received no readout since it was built."""
        return frame.last_readout_index == self._last_readout_indices.get(frame.key)

    def is_calibrated(self, key: FrameKey) -> bool:
        """Return whether the frame `key` has all the calibration data that it will be reconstructed with."""
        frame = self.build_frame(key)
        if frame.is_time_averaged:
            average = self._get_time_average(key)
            is_usable = not frame.reference or not lacks_acs(frame.reference, frame.space)
            return is_usable and average.frame_count >= _CALIBRATION_FRAME_COUNT
        return bool(frame.reference) or not all(lacks_acs(lines, frame.space) for lines in frame.contrasts)

    def release_frames(self, keys: Iterable[FrameKey]) -> list[Frame]:
        """Return the frames of `keys`, sorted by `get_sort_key`, and retain only what later frames need of them."""
        frames = sorted(map(self.build_frame, keys), key=get_sort_key)
        check_slice_counters(frames)
        for frame in frames:
            key = frame.key
            self._released[key] = FrameStatistics.from_frame(frame)
            del self._frame_readouts[key], self._last_readout_indices[key]
            if self._first_keys.get((key.space, key.slice, frame.coil_count)) == key:
                self._first_frames[key] = frame
            average = self._get_time_average(key)
            average.accumulate_readouts()
            if average.frame_count >= _CALIBRATION_FRAME_COUNT:
                average.freeze()
        for slice_index, repetition in {frame.key.slice: frame.key.repetition for frame in frames}.items():
            self._drop_superseded_references(slice_index, repetition)
        for space in {frame.key.space for frame in frames} - self._frozen_peak_spaces:
            if self._peak_trackers[space].find_peak(1)[1] is not None:  # a series keeps the k-space centre of its start
                self._frozen_peak_spaces.add(space)
        return frames

    def build_remaining_frames(self) -> list[Frame]:
        """Return the unreleased frames at the end of the scan, sorted by `get_sort_key`."""
        keys = [key for key, lines in self._frame_readouts.items() if not all(map(is_calibration_only, lines))]
        frames = list(map(self.build_frame, keys))
        if not self._released and all(frame.is_empty for frame in frames):
            raise (AdjustmentOnlyError if self._is_adjustment else InputError)(
                "the scan holds no image data, only noise, calibration or empty readouts; give the main scan"
            )
        frames = drop_incomplete_phases(frames)
        check_slice_counters(frames)
        warn_if_truncated(self._header, [*self._released.values(), *map(FrameStatistics.from_frame, frames)])
        if self._noise and not all(frame.noise for frame in frames):
            logger.warning("the noise scan has a different channel count from the images, so it is not used")
        return sorted(frames, key=get_sort_key)

    def _get_time_average(self, key: FrameKey) -> TimeAverage:
        return self._time_averages[key.space, key.set, key.slice]

    def _drop_superseded_references(self, slice_index: int, repetition: int) -> None:
        """Up to `repetition`, keep only the latest reference of each encoding space, set and phase."""
        references = self._references[slice_index]
        keys = sorted(key for key in references if key.repetition <= repetition)
        latest_keys = {key._replace(repetition=0): key for key in keys}
        for key in set(keys) - set(latest_keys.values()):
            if all(map(is_calibration_only, self._frame_readouts.get(key, ()))):
                del references[key]
                self._frame_readouts.pop(key, None)
                self._last_readout_indices.pop(key, None)
