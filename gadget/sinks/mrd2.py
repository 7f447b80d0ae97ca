"""MRD version 2 image streams, for scans that were read from such a stream."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import ismrmrd
import numpy as np

from gadget.sources.mrd2 import Mrd2Header, load_mrd, read_items
from zsdugp.errors import InputError

_COPIED_FIELDS = ("slice", "contrast", "phase", "repetition", "set", "image_index", "image_series_index")
# The version 1 name of each vector field of version 2.
_VECTOR_FIELDS = {"col_dir": "read_dir", "line_dir": "phase_dir"} | {
    name: name for name in ("slice_dir", "position", "patient_table_position", "field_of_view")
}


def write_mrd2(file: BinaryIO, header: Mrd2Header, images: Iterable[ismrmrd.Image]) -> None:
    """Write the scan's original `header`, and then `images`, to `file`."""
    output_header = deepcopy(header.original)
    if output_header.user_parameters and not header.scanner_axes:
        # One MaRGE reader assumes (slice, phase, read), and another permutes the axes by this parameter.
        for parameter in output_header.user_parameters.user_parameter_string:
            parameter.value = "2,1,0" if parameter.name == "axesOrientation" else parameter.value
    with load_mrd().BinaryMrdWriter(file) as writer:
        writer.write_header(output_header)
        writer.write_data(_make_stream_item(image, header.scanner_axes) for image in images)


def _make_stream_item(image: ismrmrd.Image, scanner_axes: list[int] | None) -> Any:
    mrd, pixels = load_mrd(), image.data  # (channel, slice, phase, read)
    vectors = {v2_name: np.array(getattr(image, v1_name), np.float32) for v2_name, v1_name in _VECTOR_FIELDS.items()}
    meta = {name: np.atleast_1d(value).tolist() for name, value in image.meta.items()}
    if scanner_axes:
        # MaRGE's reader takes (channel, x, y, z) along the scanner's axes.
        order = np.argsort(scanner_axes)
        pixels, vectors["field_of_view"] = pixels.transpose(0, *(3 - order)), vectors["field_of_view"][order[::-1]]
        vectors["slice_dir"], vectors["line_dir"], vectors["col_dir"] = np.eye(3, dtype=np.float32)
        del meta["ImageRowDir"], meta["ImageColumnDir"]
    is_complex = np.iscomplexobj(pixels)
    image_type = mrd.ImageType(image.image_type)  # both versions number the types alike
    head = mrd.ImageHeader(image_type=image_type, **vectors, **{name: getattr(image, name) for name in _COPIED_FIELDS})
    meta_values = {name: [mrd.ImageMetaValue.String(str(value)) for value in meta[name]] for name in meta}
    item_type = mrd.StreamItem.ImageComplexFloat if is_complex else mrd.StreamItem.ImageFloat
    data = np.ascontiguousarray(pixels, np.complex64 if is_complex else np.float32)
    return item_type(mrd.Image(head=head, data=data, meta=meta_values))


def has_only_zsdugp_images(path: Path) -> bool:
    """Return whether `path` is an MRD version 2 stream that holds only images written by zsdugp."""
    with suppress(InputError, OSError), path.open("rb") as file:
        return {"zsdugp_version" in getattr(item, "meta", ()) for item in islice(read_items(file), 1, None)} == {True}
    return False
