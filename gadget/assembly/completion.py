"""Prediction, during a scan, of the frames that have all their readouts.

It decides only when previews and predicted tasks start. Final images depend on `segmentation` alone.
"""

from collections import defaultdict
from itertools import pairwise

import ismrmrd
from ismrmrd import Acquisition

from gadget.assembly.frames import FrameKey
from gadget.mrd.header import EncodingSpace, Header
from gadget.mrd.readouts import is_calibration_only

Pass = tuple[int, int]  # (contrast, average): one traversal of k-space


class CompletionPredictor:
    """Compares the lines of each frame with the header's limits and with ACQ_LAST_IN_SLICE."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._lines: dict[FrameKey, dict[Pass, set[int]]] = defaultdict(lambda: defaultdict(set))
        self._ended_passes: dict[FrameKey, set[Pass]] = defaultdict(set)
        self._reported_keys: set[FrameKey] = set()
        self._previous_key: FrameKey | None = None
        self._is_end_flag_reliable = True

    def add_readout(self, readout: Acquisition) -> list[FrameKey]:
        """Return the frames that are predicted to be complete after the image or calibration line `readout`."""
        key, complete_keys = FrameKey.from_readout(readout), []
        previous_key, self._previous_key = self._previous_key or key, key
        if (
            previous_key != key
            and previous_key not in self._reported_keys
            and self._is_complete(previous_key, has_end_flag=False)
        ):
            complete_keys.append(previous_key)

        current_pass = readout.idx.contrast, readout.idx.average
        is_flagged = readout.is_flag_set(ismrmrd.ACQ_LAST_IN_SLICE)
        if not is_calibration_only(readout):
            self._lines[key][current_pass].add(readout.idx.kspace_encode_step_1)
            # Some writers set the flag on every segment or line.
            self._is_end_flag_reliable &= current_pass not in self._ended_passes[key]
            if is_flagged:
                self._ended_passes[key].add(current_pass)
        if is_flagged and self._is_complete(key, self._is_end_flag_reliable):
            complete_keys.append(key)
        self._reported_keys.update(complete_keys)
        return complete_keys

    def discard_frame(self, key: FrameKey) -> None:
        """Drop the state of the released frame `key`."""
        self._lines.pop(key, None)
        self._ended_passes.pop(key, None)
        self._reported_keys.discard(key)
        if self._previous_key == key:
            self._previous_key = None

    def _is_complete(self, key: FrameKey, has_end_flag: bool) -> bool:
        space, passes = self._header.spaces[key.space], self._lines[key]
        if space.plan.is_volume or len(passes) < space.plan.contrast_count * space.plan.average_count:
            return False
        return all(_covers_limits(lines, space, has_end_flag) for lines in passes.values())


def _covers_limits(lines: set[int], space: EncodingSpace, has_end_flag: bool) -> bool:
    """With `has_end_flag`, `lines` need reach only one limit of `space`, since limits can ignore partial Fourier."""
    (first, last), step = space.plan.line_limits, space.plan.acceleration
    if not has_end_flag and len(lines) * step < last - first:
        return False
    is_limit_reached = [min(lines) - first < step, last - max(lines) < step] if last else [has_end_flag]
    if not (any if has_end_flag else all)(is_limit_reached) or not min(lines) < space.centre_line < max(lines):
        return False
    return all(later - earlier <= step for earlier, later in pairwise(sorted(lines)))
