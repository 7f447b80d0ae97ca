"""The last cardiac phases of a retrospectively gated cine, which only the longest heartbeats reach.

https://github.com/gadgetron/gadgetron/issues/1287
"""

from __future__ import annotations

import logging
from collections import defaultdict
from typing import TYPE_CHECKING

from gadget.mrd.readouts import get_line_counters

if TYPE_CHECKING:
    from gadget.assembly.frames import Frame

logger = logging.getLogger(__name__)

# A phase is complete with these fractions of the expected lines: overall, and within the radius of the centre.
# Interleaved patterns differ by a line or two from phase to phase.
_MIN_LINE_FRACTION, _MIN_CENTRAL_FRACTION, _CENTRAL_RADIUS = 0.9, 0.7, 8


def drop_incomplete_phases(frames: list[Frame]) -> list[Frame]:
    """Return `frames` without the incomplete phases at the end of each slice's cardiac cycle."""
    cycles = defaultdict(list)
    for frame in sorted(frames, key=lambda frame: frame.key.phase):
        cycles[frame.key._replace(phase=0)].append(frame)
    dropped_keys = set()
    for cycle in cycles.values():
        # The second phase is the baseline, since the first may hold calibration lines that the others lack.
        while len(cycle) > 2 and _is_incomplete(cycle[-1], cycle[1]):
            dropped_keys.add(cycle.pop().key)
    if dropped_keys:
        logger.warning(
            "incomplete cardiac phases from idx.phase %d on are discarded, since only some heartbeats reached them",
            min(key.phase for key in dropped_keys),
        )
    return [frame for frame in frames if frame.key not in dropped_keys]


def _is_incomplete(frame: Frame, complete_frame: Frame) -> bool:
    (line_count, central_count), expected_counts = _count_lines(frame), _count_lines(complete_frame)
    return (
        line_count < _MIN_LINE_FRACTION * expected_counts[0]
        or central_count < _MIN_CENTRAL_FRACTION * expected_counts[1]
    )


def _count_lines(frame: Frame) -> tuple[int, int]:
    """Return the number of distinct lines, and of those near the centre along y."""
    lines = {
        (index, *get_line_counters(readout)) for index, readouts in enumerate(frame.contrasts) for readout in readouts
    }
    return len(lines), sum(abs(line - frame.space.centre_line) <= _CENTRAL_RADIUS for _, _, line in lines)
