"""Display windows."""

from collections.abc import Sequence

import numpy as np

from gadget.sinks.spool import AnyImage

_WINDOW_QUANTILE = 0.995


def compute_window_max(pixels: np.ndarray) -> float:
    """Return the upper end of a display window for `pixels`: a high quantile of their magnitudes."""
    magnitudes = abs(pixels)
    return float(np.quantile(magnitudes, _WINDOW_QUANTILE)) or float(magnitudes.max())


def get_window_max(series: Sequence[AnyImage]) -> float:
    """Return the upper end of the display window of the whole `series`, in stored units above the offset."""
    meta = series[0].meta
    if "zsdugp_offset" in meta:
        return float(meta["WindowWidth"]) / 2
    # The window in the meta attributes of a dynamic series covers only its start.
    is_dynamic = len({image.repetition for image in series}) > 1 and "zsdugp_quantity" not in meta
    if meta.get("WindowWidth") and not is_dynamic:
        return float(meta["WindowWidth"]) or 1
    return max(compute_window_max(image.data) for image in series) or 1


def get_real_pixels(image: AnyImage, planes: int | slice = slice(None)) -> np.ndarray:
    """Return the `planes` of `image` in stored units: magnitudes, or signed values if its series has an offset."""
    offset = image.meta.get("zsdugp_offset")
    return abs(image.data[0, planes]) if offset is None else image.data[0, planes] - np.float32(offset)
