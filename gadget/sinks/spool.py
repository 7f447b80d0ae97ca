"""Disk-backed storage of images until they are written, so that memory does not grow with a series."""

from __future__ import annotations

import os
import pickle
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeAlias

import ismrmrd

from gadget.mrd.readouts import get_slice_position_mm


class StoredImage:
    """Has the header fields of an `ismrmrd.Image`, and reads its `data` and `meta` on demand."""

    def __init__(self, image: ismrmrd.Image, spool: ImageSpool, offset: int) -> None:
        self.head, self.shape, self.offset, self._spool = image.getHead(), image.data.shape, offset, spool
        self.quantity_name = str(image.meta.get("zsdugp_quantity", ""))
        self.extra_name = str(image.meta.get("zsdugp_extra_series", ""))
        self.is_preview = image.meta.get("SeriesDescriptionAdditional") == "PREVIEW"

    def __getattr__(self, name: str) -> Any:
        return getattr(self.load() if name in ("data", "meta") else self.head, name)

    def load(self) -> ismrmrd.Image:
        """Read the image from its spool."""
        return self._spool.load(self)


AnyImage: TypeAlias = ismrmrd.Image | StoredImage


class ImageSpool:
    """An anonymous temporary file of images in `directory`, which does not outlive a killed process."""

    def __init__(self, directory: Path | None = None) -> None:
        self._file, self._lock = TemporaryFile(dir=directory), threading.Lock()  # noqa: SIM115
        self._cached: tuple[int, ismrmrd.Image] | None = None

    def store(self, image: ismrmrd.Image) -> StoredImage:
        """Append `image` to the file, and return a reference to it."""
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump((dict(image.meta), image.data), self._file, pickle.HIGHEST_PROTOCOL)
            return StoredImage(image, self, offset)

    def load(self, stored: StoredImage) -> ismrmrd.Image:
        """Read the image that `stored` refers to. The last one is cached."""
        with self._lock:
            if self._cached is None or self._cached[0] != stored.offset:
                self._file.seek(stored.offset)
                meta, pixels = pickle.load(self._file)
                image = ismrmrd.Image(stored.head, meta=ismrmrd.Meta(meta))
                image.data[:] = pixels
                self._cached = stored.offset, image
            return self._cached[1]

    def close(self) -> None:
        with suppress(OSError):  # the flush fails on a full disk, which `store` or `load` has reported
            self._file.close()


def get_shape(image: AnyImage) -> tuple[int, ...]:
    """Return the shape (channel, z, y, x) of `image` without reading the pixels."""
    return image.shape if isinstance(image, StoredImage) else image.data.shape


def sort_images(images: Sequence[StoredImage]) -> list[StoredImage]:
    """Group `images` by series, and order a dynamic series by repetition, set, phase and slice position."""
    series = defaultdict(list)
    for image in images:
        series[image.image_series_index].append(image)
    for members in series.values():
        if len({image.repetition for image in members}) > 1:
            positions_mm = {image.slice: get_slice_position_mm(image) for image in reversed(members)}
            members.sort(key=lambda head: (head.repetition, head.set, head.phase, positions_mm[head.slice], head.slice))
    return [image for members in series.values() for image in members]
