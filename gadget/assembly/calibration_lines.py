"""Which lines calibrate the coil maps of a frame: its own ACS lines, or a separate reference."""

from collections.abc import Mapping, Sequence

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.assembly.frames import FrameKey
from gadget.mrd.header import EncodingSpace
from gadget.mrd.readouts import compute_energy, count_central_lines, get_line_counters, is_calibration_only
from zsdugp.config.limits import MIN_ACS_LINE_COUNT


def lacks_acs(readouts: Sequence[Acquisition], space: EncodingSpace) -> bool:
    """Return whether multi-coil `readouts` have too few adjacent lines at both the centre of `space` and their peak."""
    if readouts[0].active_channels == 1:
        return False
    energies = {get_line_counters(readout): energy for readout in readouts if (energy := compute_energy(readout))}
    centres = (space.centre_partition, space.centre_line), max(energies, key=energies.__getitem__, default=(0, 0))
    return bool(energies) and all(count_central_lines(energies, centre) < MIN_ACS_LINE_COUNT for centre in centres)


def is_calibration_embedded(readouts: Sequence[Acquisition], space: EncodingSpace) -> bool:
    """Return whether the calibration lines among a frame's `readouts` in `space` are image data too."""
    if space.calibration_mode in ("embedded", "interleaved", "separate"):
        return space.calibration_mode != "separate"
    if any(readout.is_flag_set(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING) for readout in readouts):
        return True
    # A separate reference repeats some of the image's lines. Embedded lines only fill its gaps.
    calibration_lines = {get_line_counters(readout) for readout in readouts if is_calibration_only(readout)}
    image_lines = {get_line_counters(readout) for readout in readouts if not is_calibration_only(readout)}
    rows = [row for _, row in calibration_lines]
    return bool(rows) and min(rows) < space.centre_line < max(rows) and not calibration_lines & image_lines


def select_reference(
    key: FrameKey, references: Mapping[FrameKey, list[Acquisition]], spaces: Sequence[EncodingSpace]
) -> list[Acquisition]:
    """Return the latest of a slice's `references` that precedes the frame `key`, or else the first, or none.

    Only those count whose entry in `spaces` has the frame's FOV, and so its k-space spacing.
    """
    fov_mm = spaces[key.space].encoded.fov_mm[1:]
    keys = [other for other in references if np.allclose(spaces[other.space].encoded.fov_mm[1:], fov_mm, rtol=0.01)]
    return references[max((other for other in keys if other < key), default=keys[0])] if keys else []
