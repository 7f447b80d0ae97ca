"""Splitting of 3D images into 2D images with individual positions, which scanners display reliably."""

from collections import Counter
from collections.abc import Iterator

import ismrmrd
import numpy as np

from gadget.sinks.geometry import compute_planes


class VolumeSplitter:
    """Numbers the partitions of each series consecutively."""

    def __init__(self) -> None:
        self._image_counts = Counter[int]()

    def split(self, image: ismrmrd.Image) -> Iterator[ismrmrd.Image]:
        """Yield one image per partition of `image`, with the partition as its slice counter. A 2D image stays as is."""
        if (partition_count := image.data.shape[1]) == 1:
            self._image_counts[image.image_series_index] += 1
            yield image
            return
        for index, plane in enumerate(compute_planes([image])):
            self._image_counts[image.image_series_index] += 1
            image_index, head = self._image_counts[image.image_series_index], image.getHead()
            head.position[:] = np.array(image.position[:]) + (index - partition_count // 2) * plane.steps[2]
            head.matrix_size[2], head.field_of_view[2] = 1, np.linalg.norm(plane.steps[2])
            head.slice, head.image_index = (image.slice * partition_count + index) % 2**16, image_index % 2**16
            partition = ismrmrd.Image(head, meta=ismrmrd.Meta(image.meta, GADGETRON_ImageNumber=str(image_index)))
            partition.data[:] = plane.pixels
            yield partition
