"""The matrix sizes and FOV of a frame, from its readouts to its image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from ismrmrd import Acquisition

from gadget.assembly.kspace_centre import find_centre, find_echo_shift
from gadget.mrd.readouts import get_line_counters, trim_readout
from zsdugp.config.limits import check_size, check_volume
from zsdugp.errors import InputError

if TYPE_CHECKING:
    from gadget.assembly.frames import Frame

# A readout that exceeds the matrix by a lower factor has extra samples, not a wider FOV.
_MIN_OVERSAMPLING = 1.1


@dataclass(frozen=True)
class Grid:
    """The geometry of a frame's k-space and image. Shapes and lengths are (z, y, x)."""

    encoded_shape: tuple[int, int, int]
    column_count: int  # after readout oversampling is removed
    solved_shape: tuple[int, int, int]  # the encoded FOV along z and y, at the voxel size of the image
    image_shape: tuple[int, int, int]
    fov_mm: tuple[float, float, float]  # of the image
    was_cropped: bool  # whether an upstream gadget has removed the readout oversampling
    centre: tuple[int, int]  # the counters (z, y) at the centre of k-space
    echo_shift: int  # samples to add to the stated centre of each readout
    repairs: tuple[str, ...]  # warnings for the user

    @property
    def line_shape(self) -> np.ndarray:
        """The sizes (z, y) within which lines are used."""
        return np.maximum(self.encoded_shape[:2], self.solved_shape[:2])

    def compute_offsets(
        self, readouts: Sequence[Acquisition], centre: Sequence[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets (readout, 2) of `readouts` along (z, y), and whether each is on the grid (readout,).

        They count from `centre`, by default the grid's.
        """
        offsets, sizes = np.array(list(map(get_line_counters, readouts))) - (centre or self.centre), self.line_shape
        offsets[:, 0] *= self.encoded_shape[0] > 1  # a slice's partition counter is arbitrary
        return offsets, ((offsets >= -(sizes // 2)) & (offsets < (sizes + 1) // 2)).all(1)


def plan_grid(frame: Frame) -> Grid:
    """Return the grid of `frame`, from its header corrected by its readouts."""
    space = frame.space
    _, line_count, sample_count = space.encoded.matrix
    _, image_rows, image_columns = space.recon.matrix
    # Lengths are in mm. With no FOV in the header, pixels are 1 mm, and a smaller recon matrix is a crop.
    height, width = space.encoded.fov_mm[1:] if all(space.encoded.fov_mm[1:]) else (line_count, sample_count)
    _, image_height, image_width = space.recon.fov_mm
    if not all(space.recon.fov_mm[1:] + space.encoded.fov_mm[1:]):
        image_height = height * min(1, image_rows / line_count)
        image_width = width * min(1, image_columns / sample_count)

    sample_count, width, was_cropped, echo_shift = _plan_readout_axis(frame, width, image_width)
    column_count = min(sample_count, math.ceil(sample_count * image_width / width - 0.01))
    width *= column_count / sample_count
    partition_count, solved_partitions, image_partitions, depth = _plan_partition_axis(frame)
    encoded, image = (partition_count, line_count, sample_count), (image_partitions, image_rows, image_columns)
    solved = solved_partitions, round(image_rows * height / image_height), round(image_columns * width / image_width)
    check_size(len(frame.contrasts), frame.coil_count, (1, line_count, sample_count))
    for shape in ((partition_count, line_count, column_count), solved, image):
        check_volume(len(frame.contrasts), frame.coil_count, shape)

    partition, z_repair = find_centre(frame, 0, (encoded[0], solved[0]))
    line, y_repair = find_centre(frame, 1, (encoded[1], solved[1]))
    x_repair = f"the readouts are stated as symmetric, but their echo is {echo_shift:+} samples off, which is used"
    repairs = tuple(filter(None, (z_repair, y_repair, x_repair * bool(echo_shift))))
    fov_mm = depth, image_height, image_width
    return Grid(encoded, column_count, solved, image, fov_mm, was_cropped, (partition, line), echo_shift, repairs)


def _plan_readout_axis(frame: Frame, width_mm: float, image_width_mm: float) -> tuple[int, float, bool, int]:
    """Return the encoded sample count and width in mm, `Grid.was_cropped` and `Grid.echo_shift`."""
    readout, sample_count = frame.contrasts[0][0], frame.space.encoded.matrix[2]
    # Some hosts state the matrix without the readout oversampling that the samples still have.
    samples, centre = trim_readout(readout)
    length = samples.shape[1]
    full_length = length if centre == length // 2 else 2 * max(centre, length - centre)
    if full_length > _MIN_OVERSAMPLING * sample_count + 1:
        sample_count, width_mm = full_length, width_mm * full_length / sample_count

    # Gadgetron removes it from the samples, and leaves it in the header.
    cropped_count = sample_count * image_width_mm / width_mm
    is_centred = readout.center_sample == readout.number_of_samples // 2  # an asymmetric echo can be as short
    sizes = [readout.number_of_samples] * is_centred + [full_length]
    sizes = [size for size in sizes if abs(size - cropped_count) < 2]
    if sizes and sample_count > _MIN_OVERSAMPLING * cropped_count + 1:
        return sizes[0], image_width_mm, True, 0

    interpolated_count = max(sample_count, round(frame.space.recon.matrix[2] * width_mm / image_width_mm))
    if echo_shift := find_echo_shift(frame, (sample_count, interpolated_count)):
        sample_count = max(sample_count, length + 2 * abs(echo_shift))
    return sample_count, width_mm, False, echo_shift


def _plan_partition_axis(frame: Frame) -> tuple[int, int, int, float]:
    """Return the encoded, solved and image partition counts, and the depth of the image in mm."""
    encoded_count, image_count = frame.space.encoded.matrix[0], frame.space.recon.matrix[0]
    encoded_depth, depth = frame.space.encoded.fov_mm[0], frame.space.recon.fov_mm[0]
    if not frame.is_volume:
        return 1, 1, 1, depth or encoded_depth
    if encoded_count < 2:
        raise InputError(
            f"this is a 3D scan, but the header's encodedSpace/matrixSize z is {encoded_count}; "
            "state the full number there, or give 2D slices their own idx.slice"
        )
    if image_count < 2:  # the default of a 2D header template
        return encoded_count, encoded_count, encoded_count, encoded_depth or encoded_count
    if not (depth and encoded_depth):
        depth = (encoded_depth or encoded_count) * min(1, image_count / encoded_count)
        return encoded_count, max(encoded_count, image_count), image_count, depth
    return encoded_count, max(1, round(image_count * encoded_depth / depth)), image_count, depth
