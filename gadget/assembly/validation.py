"""Rejection of scans that would give a plausible but wrong image, and warnings about lesser inconsistencies."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from statistics import median_high

import ismrmrd
import numpy as np
from ismrmrd import Acquisition, EncodingCounters

from gadget.assembly.frames import Frame, FrameStatistics
from gadget.mrd.header import EncodingSpace, Header
from gadget.mrd.readouts import get_line_counters, get_slice_position_mm
from zsdugp.errors import InputError

logger = logging.getLogger(__name__)

# The first readouts of an image suffice to test its trajectory.
_TRAJECTORY_READOUT_COUNT = 16
_MIN_PARALLEL_COSINE = 0.99
# Bounds on motion correction: its shift as a fraction of the FOV, and the cosine of its rotation.
_MAX_SHIFT_FRACTION, _MIN_ROTATION_COSINE = 0.125, 0.9
# A trajectory that leaves its grid by more than this fraction of a step is not Cartesian.
_MAX_GRID_ERROR = 0.05
# Siemens stores the k-space centre in `idx.user[5]` and `[6]`, so those two do not distinguish images.
_USER_INDICES = (0, 1, 2, 3, 4, 7)
_USER_OFFSET = EncodingCounters.user.offset  # in bytes, after all other counters
# Above this fraction of the lines, repeats with different user counters are separate images, not single reacquisitions.
_MAX_REPEATED_FRACTION = 0.25
# Whole echo trains exceed the matrix by a few lines. Above this fraction, the header does not describe the data.
_MAX_SURPLUS_FRACTION = 0.2
# Around a centre that the user sets, the long side of a partial Fourier scan can exceed a matrix of the acquired size.
_MAX_SURPLUS_FRACTION_IF_CENTRE_GIVEN = 0.5
# Of the median line count. Interleaved patterns differ by a line or two from frame to frame.
_MIN_LINE_FRACTION = 0.9
_EPI_REMEDY = (
    "an EPI scan needs a ConventionalEPI trajectoryDescription in its header, ACQ_IS_REVERSE on its reversed echoes, "
    "and navigators; GRASE is not supported"
)


def check_space(space: EncodingSpace) -> None:
    """Raise `InputError` if `space` is non-Cartesian."""
    if space.trajectory not in ("cartesian", "epi", "other"):  # the trajectories of the readouts decide on `other`
        raise InputError(
            f"the trajectory is {space.trajectory[:20]!r}; non-Cartesian scans are not supported, "
            "so give a Cartesian or EPI scan"
        )


def check_readouts(space: EncodingSpace, contrasts: Sequence[Sequence[Acquisition]]) -> None:
    """Raise `InputError` unless the readouts in `contrasts` form one Cartesian slice or volume of `space`."""
    readouts = [readout for contrast in contrasts for readout in contrast]
    if any(len({readout.is_flag_set(ismrmrd.ACQ_IS_REVERSE) for readout in contrast}) > 1 for contrast in contrasts):
        raise InputError(f"the readout changes direction within one image, as in EPI or GRASE; {_EPI_REMEDY}")
    _check_trajectory(contrasts[0][:_TRAJECTORY_READOUT_COUNT])
    if space.trajectory == "other":
        for contrast in contrasts:
            _check_cartesian_grid(contrast)
    _check_user_counters(readouts)
    if len(channel_counts := {readout.active_channels for readout in readouts}) > 1:
        raise InputError(
            f"readouts of one image have different numbers of channels, {sorted(channel_counts)}; "
            "flag those that are not image data"
        )
    _check_single_geometry(space, readouts)


def check_lines(frame: Frame) -> list[str]:
    """Return the warnings about the lines of `frame`. Raise `InputError` if too many lie outside its grid."""
    grid, repairs = frame.grid, list(frame.grid.repairs)
    partition_count, line_count, _ = grid.encoded_shape
    max_fraction = _MAX_SURPLUS_FRACTION_IF_CENTRE_GIVEN if any(frame.space.is_centre_given) else _MAX_SURPLUS_FRACTION
    for readouts in frame.contrasts:
        surplus_count = sum(bool(line.data.any()) for line in compress(readouts, ~grid.compute_offsets(readouts)[1]))
        if surplus_count > max_fraction * len(readouts):
            partitions = f" by {partition_count} partitions" * (partition_count > 1)
            raise InputError(
                f"{surplus_count} of an image's {len(readouts)} lines fall outside the encoded matrix of "
                f"{line_count}{partitions}; check the header's matrix, or set centre_line or centre_partition"
            )
        if surplus_count:
            repairs.append(f"{surplus_count} lines of an image fall outside the encoded matrix and are discarded")
        if len({bytes(line.idx)[:_USER_OFFSET] for line in readouts}) <= len(readouts) / 2:
            repairs.append(
                "lines are repeated with the same counters and are averaged; "
                "if they are different echoes or repetitions, set idx.contrast or idx.repetition"
            )
    return repairs


def check_slice_counters(frames: Sequence[Frame]) -> None:
    """Raise `InputError` if `frames` have equal slice and partition counters, which can mean a volume or slices."""
    lines = [frame.contrasts[0][0] for frame in frames if not frame.is_volume and frame.space.encoded.matrix[0] > 2]
    is_copied = all(line.idx.slice == line.idx.kspace_encode_step_2 for line in lines)
    if is_copied and len({line.idx.slice for line in lines}) > 1 and len(set(map(get_slice_position_mm, lines))) == 1:
        raise InputError(
            "idx.slice repeats idx.kspace_encode_step_2 at one position, so this may be a volume or slices; "
            "set idx.slice to 0 for a volume, or idx.kspace_encode_step_2 to 0 for slices"
        )


def warn_if_truncated(header: Header, statistics: Sequence[FrameStatistics]) -> None:
    """Warn if the `statistics` of a whole scan have fewer slices than `header` states, or a frame with few lines."""
    for space in sorted({frame.key.space for frame in statistics}):
        frames = [frame for frame in statistics if frame.key.space == space]
        slice_count, stated_count = len({frame.key.slice for frame in frames}), header.spaces[space].plan.slice_count
        if slice_count < stated_count:
            message = "the scan has %d of its header's %d slices, so it may be truncated"
            logger.warning(message, slice_count, stated_count)
        line_counts = [frame.line_count for frame in frames]
        if min(line_counts) < _MIN_LINE_FRACTION * (median_count := median_high(line_counts)):
            message = "a slice or volume has only %d of the median %d lines, so the scan may be truncated"
            logger.warning(message, min(line_counts), median_count)


def _check_single_geometry(space: EncodingSpace, readouts: Sequence[Acquisition]) -> None:
    lines = {(bytes(line.position), bytes(line.read_dir), bytes(line.phase_dir)): line for line in readouts}.values()
    positions = np.array([line.position[:] for line in lines])
    if not np.isfinite(positions).all():
        raise InputError("a readout's position is NaN or infinite; convert the scan again, or set it to zero")
    axes = np.array([[line.read_dir[:], line.phase_dir[:]] for line in lines])
    axes = axes[np.isclose(np.linalg.norm(axes, axis=2), 1, atol=0.02).all(1)]  # some consoles give none
    if (abs((axes * axes[:1]).sum(2)) < _MIN_ROTATION_COSINE).any():
        raise InputError("readouts of one slice run in different directions; give each orientation its own idx.slice")
    thickness_mm, max_fov_mm = space.encoded.fov_mm[0], max(space.encoded.fov_mm)
    for distance_mm, max_distance_mm in (
        (np.ptp([get_slice_position_mm(line) for line in lines]), max(thickness_mm / 2, 0.5)),
        (np.linalg.norm(positions - positions[0], axis=1).max(), _MAX_SHIFT_FRACTION * max_fov_mm or np.inf),
    ):
        if distance_mm > max_distance_mm:
            raise InputError(
                f"readouts with one slice counter lie {distance_mm:.1f} mm apart; give each slice its own idx.slice"
            )


def _check_user_counters(readouts: Sequence[Acquisition]) -> None:
    counters = {bytes(readout.idx): readout for readout in readouts}
    if len({raw[:_USER_OFFSET] for raw in counters}) == len(counters):
        return
    for user_index in _USER_INDICES:
        values_by_line = defaultdict(set)
        for raw, readout in counters.items():
            values_by_line[raw[:_USER_OFFSET]].add(readout.idx.user[user_index])
        if sum(len(values) > 1 for values in values_by_line.values()) > _MAX_REPEATED_FRACTION * len(values_by_line):
            raise InputError(
                f"lines are repeated with different values of the counter idx.user[{user_index}], so they may be "
                "separate images; copy it to idx.set to reconstruct each, or to idx.average to combine them"
            )


def _check_cartesian_grid(readouts: Sequence[Acquisition]) -> None:
    """Require trajectories that increase in equal steps along x, and with the line counters along y and z."""
    shapes = {readout.traj.shape for readout in readouts}
    if len(shapes) == 1 and min(*shapes.pop()) > 1:
        points = np.stack([readout.traj[:, :3] for readout in readouts]).astype(float)  # (line, sample, axis)
        partitions, lines = np.array(list(map(get_line_counters, readouts))).T[..., None]
        indices = np.arange(points.shape[1])[None], lines, partitions
        if np.isfinite(points).all() and all(map(_is_on_grid, np.moveaxis(points, 2, 0), indices)):
            return
    raise InputError(
        "the trajectory is 'other', and the readouts' own are missing or do not increase evenly with their sample and "
        "line counters; non-Cartesian scans are not supported, so give a Cartesian or EPI scan"
    )


def _is_on_grid(coordinates: np.ndarray, indices: np.ndarray) -> bool:
    """`coordinates` are (line, sample), and `indices` broadcast to them."""
    if not np.ptp(indices):
        return True
    indices = np.broadcast_to(indices, coordinates.shape)
    step, origin = np.polyfit(indices.ravel(), coordinates.ravel(), 1)
    return bool(abs(coordinates - origin - step * indices).max() < _MAX_GRID_ERROR * step)


def _check_trajectory(readouts: Sequence[Acquisition]) -> None:
    """Require any trajectories that `readouts` have to share one direction, regardless of the header."""
    vectors = [line.traj[-1, :3] - line.traj[0, :3] for line in readouts if line.trajectory_dimensions > 1]
    vectors = [vector / length for vector in vectors if 0 < (length := np.linalg.norm(vector)) < np.inf]
    cosines = np.array([vector @ vectors[0] for vector in vectors if vector.shape == vectors[0].shape])
    if (abs(cosines) < _MIN_PARALLEL_COSINE).any():
        raise InputError("the readouts' trajectories are not parallel; non-Cartesian scans are not supported")
    if (cosines < 0).any():
        raise InputError(f"the readouts' trajectories alternate in direction, as in EPI; {_EPI_REMEDY}")
