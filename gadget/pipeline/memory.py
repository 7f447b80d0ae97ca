"""Rejection of scans whose matrix needs memory out of proportion to their raw data."""

import math
from collections.abc import Iterable

from gadget.assembly.frames import Frame, FrameKey
from gadget.config import BYTES_PER_DENSE_SAMPLE, ScanSettings
from zsdugp.errors import InputError

_BYTES_PER_VOXEL = 8
# Eight copies of the grid, at 16x acceleration and 2x interpolation along three axes.
_MAX_WORKING_BYTES_PER_RAW_BYTE = 1024


class MemoryBudget:
    """Counts the images of the frames that will be held in memory together, against `max_bytes`."""

    def __init__(self, settings: ScanSettings, max_bytes: float) -> None:
        self._settings, self._max_bytes = settings, max_bytes
        self._image_bytes: dict[FrameKey, int] = {}
        self._total_bytes = 0

    def reserve(self, frames: Iterable[Frame]) -> None:
        """Raise `InputError` if the images of `frames`, or the solve of one of them, exceed the budget."""
        for frame in frames:
            shape = self._settings.get_image_shape(frame.grid.image_shape)
            image_bytes = _BYTES_PER_VOXEL * frame.image_count * math.prod(shape)
            image_bytes *= 1 + len(self._settings.extra_series_names)
            self._total_bytes += image_bytes - self._image_bytes.get(frame.key, 0)
            self._image_bytes[frame.key] = image_bytes
            if (required_bytes := max(self._total_bytes, self._get_excess_bytes(frame))) > self._max_bytes:
                raise InputError(
                    f"images of {'x'.join(map(str, shape[::-1]))} need at least {required_bytes / 1e9:.2g} GB, above "
                    f"the limit of {self._max_bytes / 1e9:.2g} GB; check the header's reconSpace and the setting "
                    "matrix, or raise a server's --max-gigabytes"
                )

    def release(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            self._total_bytes -= self._image_bytes.pop(frame.key, 0)

    def _get_excess_bytes(self, frame: Frame) -> int:
        """Return the working memory of `frame` if it is out of proportion to its raw data, and otherwise 0."""
        readout = frame.contrasts[0][0]
        sample_count = len(frame.contrasts) * readout.active_channels * math.prod(frame.grid.solved_shape)
        if frame.is_volume and readout.active_channels > 1:
            sample_count = min(sample_count, self._settings.max_dense_sample_count)
        working_bytes = BYTES_PER_DENSE_SAMPLE * sample_count
        raw_bytes = readout.data.nbytes * sum(map(len, frame.contrasts))
        return working_bytes if working_bytes > _MAX_WORKING_BYTES_PER_RAW_BYTE * raw_bytes else 0
