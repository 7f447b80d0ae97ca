"""Properties of readouts: flags, counters, position, and valid samples in order of increasing kx."""

from collections.abc import Collection, Sequence
from itertools import count, takewhile

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from zsdugp.errors import InputError

# Zeros inside a readout are rounded measurements, unless they are more than this fraction of it.
_MAX_ROUNDED_ZERO_FRACTION = 0.1


def make_flag_mask(*flags: int) -> int:
    """Return the bit mask of the ISMRMRD `flags`. Testing a mask is much faster than `is_flag_set`."""
    return sum(1 << (flag - 1) for flag in flags)


NON_IMAGING_FLAGS = make_flag_mask(
    ismrmrd.ACQ_IS_NAVIGATION_DATA,
    ismrmrd.ACQ_IS_PHASECORR_DATA,
    ismrmrd.ACQ_IS_HPFEEDBACK_DATA,
    ismrmrd.ACQ_IS_DUMMYSCAN_DATA,
    ismrmrd.ACQ_IS_RTFEEDBACK_DATA,
    ismrmrd.ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA,
    ismrmrd.ACQ_IS_PHASE_STABILIZATION_REFERENCE,
    ismrmrd.ACQ_IS_PHASE_STABILIZATION,
)
_NOISE = make_flag_mask(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)
_PRESCAN = make_flag_mask(ismrmrd.ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA)
_ADJUSTMENT = _NOISE | _PRESCAN
# Marks the prescan lines of an earlier measurement, on which the flag cannot stand for raw data correction.
MERGED_PRESCAN_FLAGS = _PRESCAN | make_flag_mask(ismrmrd.ACQ_USER8)
_CALIBRATION_ONLY = make_flag_mask(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
_CALIBRATION = _CALIBRATION_ONLY | make_flag_mask(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING)


def is_image_data(readout: Acquisition) -> bool:
    """Return whether `readout` belongs to an image or to its calibration."""
    return not readout.flags & (NON_IMAGING_FLAGS | _NOISE) and readout.data.size > 0


def is_noise(readout: Acquisition) -> bool:
    """Return whether `readout` is a noise measurement."""
    return bool(readout.flags & _NOISE)


def is_adjustment(readout: Acquisition) -> bool:
    """Return whether `readout` is a noise measurement or belongs to a surface coil correction scan."""
    return bool(readout.flags & _ADJUSTMENT)


def is_prescan(readout: Acquisition) -> bool:
    """Return whether `readout` is a k-space line of a surface coil correction scan."""
    return readout.flags & (NON_IMAGING_FLAGS | _NOISE) == _PRESCAN and readout.data.size > 0


def is_calibration(readout: Acquisition) -> bool:
    """Return whether `readout` is an ACS line, whether or not it is also an image line."""
    return bool(readout.flags & _CALIBRATION)


def is_calibration_only(readout: Acquisition) -> bool:
    """Return whether `readout` is an ACS line that is not flagged as an image line."""
    return readout.flags & _CALIBRATION == _CALIBRATION_ONLY


def trim_readout(readout: Acquisition) -> tuple[np.ndarray, int]:
    """Return the samples (coil, sample) of `readout` that are not discarded, and the index of their centre."""
    samples, pre_count, post_count = readout.data, readout.discard_pre, readout.discard_post
    if pre_count or post_count:
        samples = samples[:, pre_count : max(samples.shape[1] - post_count, 0)]
    if samples.size == 0:
        raise InputError(
            f"discard_pre={pre_count} and discard_post={post_count} leave a readout no samples; check the converter"
        )
    centre = readout.center_sample - pre_count
    return samples, centre if 0 < centre < samples.shape[1] else samples.shape[1] // 2


def find_measured_samples(is_nonzero: np.ndarray) -> np.ndarray:
    """Return the mask (line, x) of measured samples, from `is_nonzero` (line, x). Zero padding is excluded."""
    is_inside = (is_nonzero.cumsum(1) > 0) & (is_nonzero[:, ::-1].cumsum(1) > 0)[:, ::-1]
    has_gaps = (is_inside & ~is_nonzero).sum(1, keepdims=True) > _MAX_ROUNDED_ZERO_FRACTION * is_inside.sum(
        1, keepdims=True
    )
    return np.where(has_gaps, is_nonzero, is_inside)


def find_echo_offset(readout: Acquisition) -> int:
    """Return the offset in samples of the peak of `readout` from its stated centre, in stored order."""
    samples, centre = trim_readout(readout)
    return int(abs(samples).sum(0).argmax()) - centre


def orient_readouts(
    readouts: Sequence[Acquisition], expected_offset: int | None, shift: int = 0
) -> list[tuple[np.ndarray, int]]:
    """Return the trimmed samples (coil, sample) of each readout in order of increasing kx, with the centre index.

    Converters count the centre of a reversed readout from either end. The convention is selected that puts the echo
    nearer to `expected_offset`.

    Args:
        readouts: Forward and reversed readouts.
        expected_offset: The echo's offset from the centre, in samples. If it is None, 0 is assumed, and a near tie
            selects counting after the reversal.
        shift: Samples to add to every stated centre first.
    """
    lines = [(samples, centre + shift) for samples, centre in map(trim_readout, readouts)]
    reversed_indices = [index for index, readout in enumerate(readouts) if readout.is_flag_set(ismrmrd.ACQ_IS_REVERSE)]
    if not reversed_indices:
        return lines
    strongest = max(reversed_indices, key=lambda index: abs(lines[index][0]).max())
    (samples, centre), stored_offset = lines[strongest], shift - find_echo_offset(readouts[strongest])
    reversed_offset, expected = stored_offset + samples.shape[1] - 1 - 2 * centre, expected_offset or 0
    is_near_tie = expected_offset is None and abs(stored_offset - reversed_offset) <= 2
    is_centre_as_stored = not is_near_tie and abs(stored_offset - expected) < abs(reversed_offset - expected)
    for index in reversed_indices:
        samples, centre = lines[index]
        lines[index] = samples[:, ::-1], samples.shape[1] - 1 - centre if is_centre_as_stored else centre
    return lines


def get_line_counters(readout: Acquisition) -> tuple[int, int]:
    """Return the phase-encoding counters (z, y) of `readout`."""
    counters = readout.idx
    return counters.kspace_encode_step_2, counters.kspace_encode_step_1


def get_slice_position_mm(readout: Acquisition) -> float:
    """Return the position of `readout` along its slice normal."""
    x, y, z = readout.position[:]
    if not (x or y or z):
        return 0
    normal = readout.slice_dir[:]
    normal_x, normal_y, normal_z = normal if any(normal) else np.cross(readout.read_dir, readout.phase_dir)
    return x * normal_x + y * normal_y + z * normal_z


def get_directions(readout: Acquisition) -> np.ndarray | None:
    """Return the unit read, phase and slice directions of `readout` as rows (3, 3), or None unless orthonormal."""
    vectors = np.array([readout.read_dir[:], readout.phase_dir[:], readout.slice_dir[:]])
    vectors[2] = vectors[2] if vectors[2].any() else np.cross(*vectors[:2])
    is_valid = np.allclose(vectors @ vectors.T, np.eye(3), atol=0.02)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if is_valid else None


def compute_energy(readout: Acquisition) -> float:
    """Return the sum of squares of `readout`. It is not finite if a sample is not, or if float32 overflows."""
    samples = readout.data.reshape(-1).view(np.float32)
    return float(np.vdot(samples, samples))


def count_central_lines(lines: Collection[tuple[int, int]], centre: tuple[int, int]) -> int:
    """Return the number of consecutive `lines` (z, y) through `centre` along y.

    If the partitions through `centre` have gaps, return the smaller of the counts along y and z.
    """
    partitions = {z for z, _ in lines}
    z, y = centre if len(partitions) > 1 else (min(partitions), centre[1])

    def count_run(step_z: int, step_y: int) -> int:
        directions = (
            ((z + sign * step_z * index, y + sign * step_y * index) for index in count(start))
            for start, sign in ((0, 1), (1, -1))
        )
        return sum(len(list(takewhile(lines.__contains__, direction))) for direction in directions)

    line_count, partition_count = count_run(0, 1), count_run(1, 0)
    return line_count if partition_count == max(partitions) + 1 - min(partitions) else min(line_count, partition_count)
