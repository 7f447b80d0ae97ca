"""Division of a scan into segments: sets of frames that are reconstructed and released together.

A repetition becomes a segment when the scan moves to another repetition and all of its frames cover k-space. All other
frames form the last segment. The division depends on the order of the readouts and never on timing, so that every
host produces the same pixels.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress

from ismrmrd import Acquisition

from gadget.assembly.frames import Frame, FrameKey
from gadget.assembly.sorting import FrameSorter
from gadget.mrd.header import EncodingSpace, Header
from gadget.mrd.readouts import count_central_lines, get_line_counters, is_calibration_only, is_image_data
from zsdugp.config.limits import MIN_ACS_LINE_COUNT
from zsdugp.errors import InputError

# A partial Fourier scan spans more than this fraction of an axis.
_MIN_SPAN_FRACTION = 0.5
# Of the lines that the stated acceleration leaves. An elliptical scan has pi/4 of them, and one of two shots has 1/2.
_MIN_DENSITY = 0.7


class Segmenter:
    """Sorts readouts, and appends the frames of each finished segment to `segments`."""

    def __init__(
        self, header: Header, is_streaming: bool, has_external_calibration: bool = False, needs_all_slices: bool = False
    ) -> None:
        """Start a scan with `header`.

        Args:
            is_streaming: if false, the whole scan is one segment.
            has_external_calibration: frames need no calibration lines, since a reference or coil maps are given.
            needs_all_slices: the first segment waits for every slice that the header states.
        """
        self.sorter, self.segments = FrameSorter(header), deque[list[Frame]]()
        self._header, self._is_streaming = header, is_streaming
        self._has_external_calibration = has_external_calibration
        self._min_slice_count = max(space.plan.slice_count for space in header.spaces) if needs_all_slices else 1
        self._repetition: int | None = None
        self._current_keys: dict[FrameKey, None] = {}  # of the consecutive readouts with `_repetition`
        self._readout_count, self._previous_readout_count = 0, 0
        self._slices, self._imaged_slices = set[int](), set[int]()
        self._earlier_keys: set[FrameKey] = set()  # of earlier repetitions that are not released
        self._complete_keys: list[FrameKey] = []  # those of them that wait only for calibration data

    def add_readout(self, readout: Acquisition) -> FrameKey | None:
        """Return the frame of `readout`, or None if it is neither image nor calibration data."""
        is_imaging = self._is_streaming and is_image_data(readout) and not is_calibration_only(readout)
        if is_imaging and readout.idx.repetition != self._repetition:
            self._end_repetition()
            self._repetition = readout.idx.repetition
            has_slices = len(self._imaged_slices) >= self._min_slice_count
            if has_slices and self._has_releasable_frames() and all(map(self._is_calibrated, self._complete_keys)):
                self._release_complete_frames()
        key = self.sorter.add_readout(readout)
        if key is not None:
            self._slices.add(key.slice)
        if is_imaging and key is not None:
            self._imaged_slices.add(key.slice)
            self._current_keys[key] = None
            self._readout_count += 1
            if key in self._earlier_keys:  # repetitions are an inner loop, so none is complete before the scan ends
                self._is_streaming, self._complete_keys = False, []
        return key

    def finish_scan(self) -> None:
        """Append the last segment, at the regular end of the scan."""
        self.segments.append(self.sorter.build_remaining_frames())

    def release_after_error(self) -> None:
        """Append the complete repetitions that remain after an error in the input."""
        if self._is_streaming and 0 < self._previous_readout_count <= self._readout_count:
            self._end_repetition()
        if self._has_releasable_frames():
            with suppress(InputError):  # the caller reports the first error
                self._release_complete_frames()

    def _end_repetition(self) -> None:
        keys, self._current_keys = list(self._current_keys), {}
        self._previous_readout_count, self._readout_count = self._readout_count, 0
        self._earlier_keys.update(keys)
        if all(_covers_kspace(self.sorter.get_readouts(key), self._header.spaces[key.space]) for key in keys):
            self._complete_keys += keys

    def _has_releasable_frames(self) -> bool:
        # Slices with only a reference may mean a multiband scan, which is refused when it ends.
        return bool(self._complete_keys) and self.sorter.has_data and self._slices == self._imaged_slices

    def _is_calibrated(self, key: FrameKey) -> bool:
        return self._has_external_calibration or self.sorter.is_calibrated(key)

    def _release_complete_frames(self) -> None:
        keys, self._complete_keys = self._complete_keys, []
        self._earlier_keys.difference_update(keys)
        self.segments.append(self.sorter.release_frames(keys))


def _covers_kspace(readouts: Sequence[Acquisition], space: EncodingSpace) -> bool:
    """Return whether `readouts` hold a whole k-space for every contrast and average that the header states."""
    passes = defaultdict(set)
    for readout in readouts:
        if not is_calibration_only(readout):
            passes[readout.idx.contrast, readout.idx.average].add(get_line_counters(readout))
    is_complete = len(passes) >= space.plan.contrast_count * space.plan.average_count
    return is_complete and all(_is_complete_pattern(lines, space) for lines in passes.values())


def _is_complete_pattern(lines: set[tuple[int, int]], space: EncodingSpace) -> bool:
    """Return whether `lines` (z, y) are a sampling pattern, as opposed to one shot or segment of it."""
    partitions, rows = map(set, zip(*lines, strict=True))
    first_row, last_row = space.plan.line_limits
    axes = [(rows, space.centre_line, last_row + 1 - first_row if last_row else space.encoded.matrix[1])]
    if space.plan.is_volume:
        axes.append((partitions, space.centre_partition, space.encoded.matrix[0]))
    for counters, centre, size in axes:
        if not min(counters) < centre < max(counters) or max(counters) - min(counters) < _MIN_SPAN_FRACTION * size:
            return False
    row_span = max(rows) + 1 - min(rows)
    if len(lines) * space.plan.acceleration >= _MIN_DENSITY * row_span * len(partitions):
        return True
    return count_central_lines(lines, (space.centre_partition, space.centre_line)) >= MIN_ACS_LINE_COUNT
