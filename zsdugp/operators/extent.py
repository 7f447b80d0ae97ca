"""The acquired range of one k-space axis. It imports no torch, so that `zsdugp inspect` starts quickly."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal


@dataclass(frozen=True)
class Extent:
    """The acquired range of a k-space axis of `size` lines. `first` and `last` are line offsets from the centre."""

    size: int
    first: int
    last: int
    step: int  # the widest spacing between acquired lines

    @classmethod
    def from_mask(cls, is_acquired: Iterable[bool]) -> Extent:
        """Return the extent of the mask `is_acquired` (line,), which has at least one acquired line."""
        flags = list(is_acquired)
        offsets = [index - len(flags) // 2 for index, flag in enumerate(flags) if flag]
        step = max((after - before for before, after in pairwise(offsets)), default=1)
        return cls(len(flags), offsets[0], offsets[-1], step)

    @property
    def skipped(self) -> Literal["early", "late"] | None:
        """The side that partial Fourier omits. Acceleration gaps and the Nyquist line of an even grid do not count."""
        before, after = self.first + self.size // 2, (self.size - 1) // 2 - self.last
        is_one_side_truncated = min(before, after) < self.step < max(before, after)
        if abs(self.first + self.last) <= self.step and not is_one_side_truncated:
            return None
        return "early" if before > after else "late"

    @property
    def band(self) -> int:
        """The acquired matrix size: that of the smallest centred grid that holds the longer side."""
        radius = max(-self.first, self.last + 1)
        return self.size if radius + self.step > self.size // 2 else 2 * radius

    @property
    def covered(self) -> list[bool]:
        """For each line, whether it lies inside the partial Fourier window, acquired or not."""
        first = self.first if self.skipped == "early" else -self.size
        last = self.last if self.skipped == "late" else self.size
        return [first <= index - self.size // 2 <= last for index in range(self.size)]

    @property
    def fraction(self) -> float:
        """The partial Fourier fraction, to within the acceleration's step."""
        if self.skipped is None:
            return 1.0
        short_side = -self.first if self.skipped == "early" else self.last + 1
        return 0.5 + short_side / self.band

    @property
    def symmetric_radius(self) -> int:
        """The distance from the centre, in lines, up to which both sides were acquired."""
        return min(-self.first, self.last)
