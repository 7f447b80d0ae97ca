"""The running mean of a slice's frames, which calibrates time-interleaved sampling."""

from collections.abc import Hashable
from dataclasses import dataclass

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.readouts import get_line_counters


@dataclass
class _LineSum:
    first_readout: Acquisition
    total: np.ndarray  # (coil, sample)
    count: int = 1

    def make_mean_readout(self) -> Acquisition:
        if self.count == 1:
            return self.first_readout
        return Acquisition(self.first_readout.getHead(), self.total / np.float32(self.count), self.first_readout.traj)


class TimeAverage:
    """Readouts are summed lazily and in arrival order, so the mean does not depend on when it is requested."""

    def __init__(self) -> None:
        self.frame_count = 0
        self._is_frozen = False
        self._pending: list[Acquisition] = []
        self._sums: dict[Hashable, _LineSum] = {}
        self._mean: list[Acquisition] | None = None

    def add_readout(self, readout: Acquisition, is_new_frame: bool) -> None:
        self.frame_count += is_new_frame
        if not self._is_frozen:
            self._pending.append(readout)
            self._mean = None

    def accumulate_readouts(self) -> None:
        """Add the pending readouts to the sums, and release them."""
        for readout in self._pending:
            if not readout.data.any():  # a line of zeros was not acquired
                continue
            layout = readout.data.shape, readout.center_sample, readout.discard_pre, readout.discard_post
            key = readout.idx.contrast, get_line_counters(readout), layout, readout.is_flag_set(ismrmrd.ACQ_IS_REVERSE)
            if (line_sum := self._sums.get(key)) is None:
                self._sums[key] = _LineSum(readout, readout.data)
            else:
                line_sum.total, line_sum.count = line_sum.total + readout.data, line_sum.count + 1
        self._pending = []

    def freeze(self) -> None:
        """Ignore all further readouts."""
        self._is_frozen = True

    def get_readouts(self) -> list[Acquisition]:
        """Return one mean readout per contrast and line."""
        if self._mean is None:
            self.accumulate_readouts()
            self._mean = [line_sum.make_mean_readout() for line_sum in self._sums.values()]
        return self._mean
