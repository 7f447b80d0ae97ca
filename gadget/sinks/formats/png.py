"""PNG files for visual inspection: a greyscale montage of images, or a colour figure of quantitative maps."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gadget.sinks.fingerprint import ScanIdentity
from gadget.sinks.geometry import group_by_series
from gadget.sinks.maps import draw_maps
from gadget.sinks.montage import MAX_TILE_COUNT, write_montage
from gadget.sinks.spool import StoredImage
from gadget.sinks.windows import get_real_pixels, get_window_max

_SOFTWARE_CHUNK = b"tEXtSoftware\0zsdugp "


def write_images(path: Path, images: Sequence[StoredImage], scan: ScanIdentity) -> None:
    """Write the planes of `images` to the file `path`, with one display window per series."""
    if images[0].quantity_name:
        draw_maps(path, images, fingerprint=scan.fingerprint)
        return
    all_series = group_by_series(images)
    planes = [(image, index) for series in all_series for image in series for index in range(image.shape[1])]
    window_maxima = {series[0].image_series_index: get_window_max(series) for series in all_series}
    tiles = []
    for image, index in planes[:: math.ceil(len(planes) / MAX_TILE_COUNT)]:
        width_mm, height_mm, _ = image.field_of_view
        pixels = get_real_pixels(image, index) / window_maxima[image.image_series_index]
        pixels = (pixels + 1) / 2 if "zsdugp_offset" in image.meta else pixels
        tiles.append((pixels, height_mm / width_mm if height_mm and width_mm else 1))
    write_montage(path, tiles, fingerprint=scan.fingerprint)


def is_zsdugp_output(path: Path) -> bool:
    """Return whether the `Software` text chunk of `path` names zsdugp."""
    with suppress(OSError), path.open("rb") as file:
        return _SOFTWARE_CHUNK in file.read(256)
    return False
