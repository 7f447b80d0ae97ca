"""Voxel positions in patient coordinates, and the grouping of images into series and stacks."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gadget.mrd.readouts import get_directions
from gadget.sinks.spool import AnyImage, get_shape
from zsdugp.errors import OutputError

logger = logging.getLogger(__name__)

LPS_TO_RAS = np.diag([-1, -1, 1, 1])


@dataclass(frozen=True)
class Plane:
    """One slice, or one partition of a volume. Vectors are in mm, in LPS patient coordinates."""

    image: AnyImage
    index: int  # along the z axis of `image`
    first_voxel: np.ndarray  # (3,): the centre of pixel (0, 0)
    steps: np.ndarray  # (3, 3): the voxel step along x, y and z; the length of the last is the plane's thickness

    @property
    def pixels(self) -> np.ndarray:
        """(y, x)"""
        return self.image.data[0, self.index]


def compute_planes(images: Sequence[AnyImage]) -> list[Plane]:
    """Return the planes of the series `images`. An image's position is that of voxel `n // 2`, the FFT origin."""
    slices = list(dict.fromkeys(image.slice for image in images))
    has_one_position = len(slices) > 1 and len({(*image.position, *image.slice_dir) for image in images}) == 1
    if has_one_position:
        logger.warning("all slices have one position, so they are stacked in their order, without gaps")
    planes, directions = [], {}
    for image in images:
        sizes = np.array(get_shape(image)[:0:-1])
        fov_mm = np.where(image.field_of_view[:], image.field_of_view[:], sizes)
        if (orientation := (*image.read_dir, *image.phase_dir, *image.slice_dir)) not in directions:
            directions[orientation] = _get_directions(image)  # it warns once for each
        steps = directions[orientation] * (fov_mm / sizes)[:, None]
        corner = np.array(image.position[:]) - (sizes // 2) @ steps
        corner += has_one_position * slices.index(image.slice) * sizes[2] * steps[2]
        planes += [Plane(image, index, corner + index * steps[2], steps) for index in range(sizes[2])]
    return planes


def group_by_series(images: Sequence[AnyImage]) -> list[list[AnyImage]]:
    """Group `images` by series index, in order of first appearance."""
    series = defaultdict(list)
    for image in images:
        series[image.image_series_index].append(image)
    return list(series.values())


def group_into_stacks(images: Sequence[AnyImage]) -> list[list[AnyImage]]:
    """Return the slices of each repetition, set, phase and contrast of `images`, which must form one array."""
    stacks = defaultdict(list)
    series, *other_series = group_by_series(images)
    for image in series:
        stacks[image.repetition, image.set, image.phase, image.contrast].append(image)
    if (
        other_series
        or len({tuple((image.slice, get_shape(image)) for image in stack) for stack in stacks.values()}) > 1
    ):
        raise OutputError("the images differ in size or in their slices and form no single array; write DICOM or .h5")
    return [stacks[key] for key in sorted(stacks)]


def get_array_shape(stacks: Sequence[Sequence[AnyImage]]) -> tuple[int, ...]:
    """Return the shape (stack, z, y, x) of `stacks`, with the slices of a stack along z."""
    shapes = list(map(get_shape, stacks[0]))
    if len({shape[2:] for shape in shapes}) > 1:
        raise OutputError("the slices differ in size and form no single array; write DICOM or .h5")
    return len(stacks), sum(shape[1] for shape in shapes), *shapes[0][2:]


def _get_directions(image: AnyImage) -> np.ndarray:
    """Return the unit read, phase and slice directions as rows of a (3, 3) matrix."""
    if (directions := get_directions(image)) is not None:
        return directions
    logger.warning("the scan gives no valid directions, so it is written as axial, and left and right may be swapped")
    return np.eye(3)
