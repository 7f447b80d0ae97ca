"""Writing of images and raw data to ISMRMRD HDF5 containers."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

import h5py
import ismrmrd

from zsdugp.errors import OutputError


def has_only_zsdugp_images(path: Path) -> bool:
    """Return whether `path` is an HDF5 file that holds only image series written by zsdugp."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            series = [item for name, item in file["dataset"].items() if name != "xml"]
            if len(file) != 1 or not series:
                return False
            return all(isinstance(item, h5py.Group) and b"zsdugp_version" in item["attributes"][0] for item in series)
    except (OSError, KeyError, IndexError, AttributeError):
        return False


def write_images(path: Path, header_xml: bytes, images: Iterable[ismrmrd.Image]) -> None:
    """Write `header_xml`, and each series of `images` as `dataset/image_N`, to the file `path`."""
    layouts: dict[int, object] = {}
    with _create_dataset(path, header_xml) as (dataset, file):
        for image in images:
            layout = image.data.shape, image.data.dtype
            if layouts.setdefault(image.image_series_index, layout) != layout:
                raise OutputError("one series mixes sizes or types of image, which HDF5 cannot hold; write a .bin file")
            dataset.append_image(f"image_{image.image_series_index}", image)
            file.raise_write_error()


def write_scan(path: Path, header_xml: bytes, acquisitions: Iterable[ismrmrd.Acquisition]) -> None:
    """Write `header_xml`, and `acquisitions` as `dataset/data`, to the file `path`."""
    with _create_dataset(path, header_xml) as (dataset, file):
        for acquisition in acquisitions:
            dataset.append_acquisition(acquisition)
            file.raise_write_error()


class _DeferredErrorFile(FileIO):
    """Hides write errors from the HDF5 library, which crashes the process when the disk fills up."""

    _error: OSError | None = None

    def write(self, content: Any, /) -> int:
        remaining = memoryview(content).cast("B")
        byte_count = len(remaining)
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._error = error.with_traceback(None)
        return byte_count

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return size or 0

    def raise_write_error(self) -> None:
        if self._error is not None:
            raise self._error


@contextmanager
def _create_dataset(path: Path, header_xml: bytes) -> Iterator[tuple[ismrmrd.Dataset, _DeferredErrorFile]]:
    with _DeferredErrorFile(path, "w+") as file:
        try:
            with closing(ismrmrd.Dataset(file)) as dataset, warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # from h5py 3.7; importing ismrmrd enables them
                dataset.write_xml_header(header_xml)
                yield dataset, file
        finally:
            file.raise_write_error()
