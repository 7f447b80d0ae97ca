"""Statistics of the acquisitions of a scan, accumulated without retaining them."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ismrmrd import Acquisition

from gadget.mrd.protocol import Message
from gadget.mrd.readouts import is_image_data, is_noise


@dataclass
class AcquisitionStatistics:
    has_noise: bool = False
    # CRC-32 of the first channel, up to the end of the first repetition with data. It distinguishes scans with the
    # same header, and is the same for a series and its truncated copy.
    checksum: int = 0
    _first_repetition: int | None = None
    is_checksum_final: bool = False

    def add(self, acquisition: Acquisition) -> None:
        """Update the statistics with `acquisition`."""
        self.has_noise |= is_noise(acquisition)
        if self.is_checksum_final:
            return
        if (repetition := acquisition.idx.repetition) != self._first_repetition and is_image_data(acquisition):
            if self._first_repetition is not None:
                self.is_checksum_final = True
                return
            if acquisition.data.any():
                self._first_repetition = repetition
        self.checksum = zlib.crc32(acquisition.data[:1].tobytes(), self.checksum)

    def observe(self, acquisitions: Iterable[Acquisition | Message]) -> Iterable[Acquisition | Message]:
        """Pass `acquisitions` through `add`. A sequence gives a list, and any other iterable a lazy iterator."""

        def iterate_acquisitions() -> Iterator[Acquisition | Message]:
            for acquisition in acquisitions:
                if not isinstance(acquisition, Message):
                    self.add(acquisition)
                yield acquisition
            self.is_checksum_final = True

        return list(iterate_acquisitions()) if isinstance(acquisitions, Sequence) else iterate_acquisitions()
