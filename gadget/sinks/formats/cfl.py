"""BART's image files: complex64 pixels in NAME.cfl, first dimension fastest, and the dimensions in NAME.hdr."""

from collections.abc import Sequence
from pathlib import Path

import zsdugp
from gadget.sinks.fingerprint import ScanIdentity, has_fingerprint
from gadget.sinks.geometry import get_array_shape, group_into_stacks
from gadget.sinks.spool import AnyImage, get_shape


def write_images(path: Path, images: Sequence[AnyImage], scan: ScanIdentity) -> None:
    """Write `images` to `path`, with the contrasts fastest and the slices slowest."""
    with path.open("wb") as file:
        for slice_images in zip(*group_into_stacks(images), strict=True):
            file.writelines(image.data.astype("<c8").tobytes() for image in slice_images)


def make_header_file(images: Sequence[AnyImage], scan: ScanIdentity) -> str:
    """Dimensions 0 to 2 are x, y and z, 5 is the contrast, 10 the repetition, set and phase, and 13 the slice."""
    stacks, contrast_count = group_into_stacks(images), len({image.contrast for image in images})
    if len(stacks) != contrast_count * len({(image.repetition, image.set, image.phase) for image in images}):
        contrast_count = 1  # an incomplete series lists all its volumes in dimension 10
    sizes = [*get_shape(images[0])[:0:-1], *[1] * 13]
    sizes[5], sizes[10], sizes[13] = contrast_count, len(stacks) // contrast_count, len(stacks[0])
    return f"# Dimensions\n{' '.join(map(str, sizes))}\n# Creator\nzsdugp {zsdugp.__version__} {scan.fingerprint}\n"


def check_layout(images: Sequence[AnyImage]) -> None:
    """Raise `OutputError` unless `images` form one array."""
    get_array_shape(group_into_stacks(images))


def is_zsdugp_output(path: Path) -> bool:
    """Return whether the header beside `path` has a fingerprint."""
    return has_fingerprint(path.with_suffix(".hdr"))
