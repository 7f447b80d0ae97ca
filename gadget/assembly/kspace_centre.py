"""The k-space centre: the header's value, checked against the scanner's counters and the k-space peak (the echo).

A poor shim shifts the peak too. So the peak overrides the header only where it indicates partial Fourier: it lies where
the lines would end at an edge of their grid, or far from the middle of lines that are stated to be symmetric.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.readouts import compute_energy, find_echo_offset, get_line_counters, trim_readout

if TYPE_CHECKING:
    from gadget.assembly.frames import Frame

# A significant peak has this many times the energy of the lower quartile of the lines.
_MIN_PEAK_RATIO = 8
# The median over this many readouts rejects a spike.
_PEAK_READOUT_COUNT = 5
# In lines or samples, from the true centre.
_MAX_PEAK_OFFSET = 2
# The largest shift by a poor shim, as a fraction of the acquired range. The second value applies to converters that
# never state partial Fourier.
_MAX_SHIM_FRACTION, _MAX_SHIM_FRACTION_IF_UNSTATED = 0.12, 0.05
# Along (z, y). Siemens stores the centre in these elements of `idx.user`.
_SCANNER_CENTRE_INDICES = (6, 5)
_COUNTER_NAMES = ("partition", "line")


@dataclass
class PeakTracker:
    """The k-space peak of an encoding space, over all its frames, since they share one centre."""

    line_energies: dict[tuple[int, int], float] = field(default_factory=dict)  # the maximum of each nonzero line (z, y)
    peak_readouts: list[tuple[float, Acquisition]] = field(default_factory=list)  # by decreasing energy

    def add_readout(self, readout: Acquisition, energy: float) -> None:
        line, peaks = get_line_counters(readout), self.peak_readouts
        if energy > self.line_energies.get(line, 0):
            self.line_energies[line] = energy
        if len(peaks) < _PEAK_READOUT_COUNT or energy > peaks[-1][0]:
            self.peak_readouts = sorted([*peaks, (energy, readout)], key=lambda pair: -pair[0])[:_PEAK_READOUT_COUNT]

    def copy(self) -> PeakTracker:
        return PeakTracker(dict(self.line_energies), self.peak_readouts)

    def find_peak(self, axis: int) -> tuple[np.ndarray, int | None]:
        """Return the counters with data along `axis` (z is 0, y is 1), and that of the peak if it is significant."""
        counters, indices = np.unique([line[axis] for line in self.line_energies], return_inverse=True)
        profile, energies = np.zeros(len(counters)), list(self.line_energies.values())
        np.maximum.at(profile, indices, energies)
        if len(counters) < 3 or not np.isfinite(profile).all():
            return counters, None
        # The median filter removes spikes and bursts, which have no strong neighbours.
        smoothed = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(profile, 2), 5), axis=1)
        start = max(int(smoothed.argmax()) - 2, 0)
        peak, threshold = start + profile[start : start + 5].argmax(), _MIN_PEAK_RATIO * np.quantile(energies, 0.25)
        return counters, int(counters[peak]) if profile[peak] > threshold and smoothed.max() > threshold / 4 else None

    def find_readout_offset(self) -> int | None:
        """Return the offset in stored samples of the peak from the stated centre, if the peak is significant."""
        if self.find_peak(1)[1] is None:
            return None
        readouts = [readout for _, readout in self.peak_readouts]
        forward_readouts = [readout for readout in readouts if not readout.is_flag_set(ismrmrd.ACQ_IS_REVERSE)]
        return int(np.median(list(map(find_echo_offset, forward_readouts or readouts))))


def find_centre(frame: Frame, axis: int, sizes: Sequence[int]) -> tuple[int, str | None]:
    """Return the counter at the centre of `frame`, and a warning if the data contradict the header.

    Args:
        axis: 0 for z, 1 for y.
        sizes: of the grids that the counters may refer to.
    """
    space, name = frame.space, _COUNTER_NAMES[axis]
    stated_centre = (space.centre_partition, space.centre_line)[axis]
    if space.is_centre_given[axis] or (axis == 0 and not frame.is_volume) or not frame.peak_tracker.line_energies:
        return stated_centre, None
    counters, peak = frame.peak_tracker.find_peak(axis)
    first, last, step = int(counters[0]), int(counters[-1]), int(np.diff(counters).max(initial=1))

    centre, source = stated_centre, "the header"
    scanner_centre = frame.contrasts[0][0].idx.user[_SCANNER_CENTRE_INDICES[axis]]
    scanner_centre *= frame.conventions.has_scanner_centre
    if first < scanner_centre <= last and (peak is None or abs(scanner_centre - peak) <= abs(stated_centre - peak)):
        centre, source = scanner_centre, "the scanner's own counter"
    if peak is not None and (inferred := _infer_centre(frame, centre, peak, (first, last, step), sizes)) != centre:
        if inferred is None:
            return centre, (
                f"the echo lies at {name} {peak}, far from the centre at {centre}; if this is a partial Fourier scan, "
                "state the full matrix in the header, so that the skipped lines are reconstructed"
            )
        centre, source = inferred, "the echo"
    if centre == stated_centre:
        return centre, None
    return centre, (
        f"the header puts the centre of k-space at {name} {stated_centre}, but {source} puts it at {centre}, "
        f"which is used; set centre_{name} to override that"
    )


def find_echo_shift(frame: Frame, sizes: Sequence[int]) -> int:
    """Return the offset in samples of an asymmetric echo that `frame` states as symmetric, and otherwise 0.

    `sizes` are those of the grids along x that the samples may refer to.
    """
    samples, centre = trim_readout(frame.contrasts[0][0])
    length = samples.shape[1]
    if centre != length // 2 or length > 0.95 * max(sizes):
        return 0
    if (offset := frame.peak_tracker.find_readout_offset()) is None:
        return 0
    inferred = _infer_centre(frame, centre, centre + offset, (0, length - 1, 1), sizes)
    return 0 if inferred is None else inferred - centre


def find_forward_echo_offset(frame: Frame) -> int | None:
    """Return the offset in samples from the centre at which the echo of the reversed readouts of `frame` is expected.

    It is None if there are none, or if the vendor's convention defines their centre.
    """
    forward = [readouts for readouts in frame.contrasts if not readouts[0].is_flag_set(ismrmrd.ACQ_IS_REVERSE)]
    if frame.conventions.counts_reversed_centre_forward or len(forward) == len(frame.contrasts):
        return None
    return find_echo_offset(max(forward[0], key=compute_energy)) - frame.grid.echo_shift if forward else 0


def find_reference_centre(reference: Sequence[Acquisition], image_centre: tuple[int, int]) -> list[int]:
    """Return the counters (z, y) at the centre of `reference`, which counts either like the image or from zero."""
    lines = [get_line_counters(readout) for readout in reference]
    peak_line = lines[np.argmax([abs(readout.data).max() for readout in reference])]
    centre = []
    for counters, peak, stated in zip(zip(*lines, strict=True), peak_line, image_centre, strict=True):
        middle, is_inside = (min(counters) + max(counters) + 1) // 2, min(counters) + 3 <= stated <= max(counters) - 2
        centre.append(stated if is_inside and abs(stated - peak) <= abs(middle - peak) else middle)
    return centre


def _infer_centre(
    frame: Frame, stated_centre: int, peak: int, counter_range: tuple[int, int, int], sizes: Sequence[int]
) -> int | None:
    """Return the centre of `counter_range` (first, last, step), or None if it is partial Fourier and fits no grid."""
    first, last, step = counter_range
    if abs(peak - stated_centre) <= max(_MAX_PEAK_OFFSET, step):
        return stated_centre

    def fits_grid(centre: int) -> bool:
        return first >= centre - max(sizes) // 2 and last < centre + (max(sizes) + 1) // 2

    # The edge of a grid determines the centre more accurately than the peak does.
    candidates = [
        centre
        for size in sizes
        for margin in range(step)
        for centre in (first - margin + size // 2, last + margin + 1 - (size + 1) // 2)
        if abs(centre - peak) <= _MAX_PEAK_OFFSET and fits_grid(centre)
    ]
    if candidates:
        return min(candidates, key=lambda centre: abs(centre - peak))
    may_be_unstated = frame.conventions.misreports_centre_line
    max_shift = (_MAX_SHIM_FRACTION_IF_UNSTATED if may_be_unstated else _MAX_SHIM_FRACTION) * (last + 1 - first)
    is_stated_symmetric = abs(2 * stated_centre - first - last) <= 2 * step
    is_stated_valid = first < stated_centre < last and fits_grid(stated_centre)
    if (is_stated_symmetric and abs(peak - stated_centre) > max_shift) or not is_stated_valid:
        return peak if fits_grid(peak) else None if is_stated_symmetric and may_be_unstated else stated_centre
    return stated_centre
