"""Series numbering and intensity scaling of final images and previews."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import ismrmrd
import numpy as np

import zsdugp
from gadget.assembly.frames import Frame
from gadget.assembly.multiband import split_frames
from gadget.mrd.header import Header
from gadget.sinks.extra_series import CONVENTIONAL_METHOD, EXTRA_SERIES
from gadget.sinks.images import Series, make_image
from gadget.sinks.quantities import QUANTITIES
from gadget.sinks.reconstructed_image import ReconstructedImage
from gadget.sinks.windows import compute_window_max

_FIRST_PREVIEW_SERIES_INDEX = 100
_MIN_MAP_BITS = 12
# Previews and repetitions are sent before the brightest image is known. Their integers leave this factor of headroom
# above the first images,
_HEADROOM = 4
# and the noise standard deviation spans at most this many levels, in case the first images hold only noise.
_MAX_LEVELS_PER_NOISE_STD = 8


class FinalSeries:
    """Numbers the final images: one series per encoding space, counted from 0, then one per map and extra series.

    The scale and the window of a series come from its first segment. A later segment that would overflow its integers
    starts a new series.
    """

    def __init__(self, header: Header, settings: zsdugp.Settings, dtype: type[np.number]) -> None:
        self._header, self._settings, self._dtype = header, settings, dtype
        self._series: dict[tuple[int, ...], Series] = {}  # by extra series index, quantity index and encoding space
        self._image_counts: list[int] = []  # by series index

    def make_images(self, images: Sequence[ReconstructedImage], is_whole_scan: bool) -> Iterator[ismrmrd.Image]:
        """Convert the `images` of one segment. If it `is_whole_scan`, its peak fills the integer range."""
        groups = defaultdict(list)
        for image in images:
            extra_index = ("", *EXTRA_SERIES).index(image.extra_name)
            groups[extra_index, (None, *QUANTITIES).index(image.quantity), image.frame.key.space].append(image)
        for key, series_images in sorted(groups.items()):
            series = self._series.get(key)
            if series is None or self._would_overflow(series, series_images):
                series = self._make_series(len(self._image_counts), series_images, is_whole_scan)
                self._image_counts.append(0)
            elif not series.window_max:  # all-zero images fit any scale
                series = self._make_series(series.index, series_images, is_whole_scan)
            self._series[key] = series
            for image in series_images:
                self._image_counts[series.index] += 1
                yield make_image(image, series, self._image_counts[series.index])

    def _would_overflow(self, series: Series, series_images: Sequence[ReconstructedImage]) -> bool:
        if not np.issubdtype(series.dtype, np.integer) or not series.window_max or series.max_stored_value < math.inf:
            return False
        peak = max(map(_compute_peak, series_images))
        return peak * series.scale + series.offset > _get_max_integer(series.dtype, self._header.bits_stored)

    def _make_series(self, index: int, series_images: Sequence[ReconstructedImage], is_whole_scan: bool) -> Series:
        dtype, bit_count, scale = self._dtype, self._header.bits_stored, 1.0
        if is_integer := np.issubdtype(dtype, np.integer):
            scale = _get_max_integer(dtype, bit_count) / (max(map(_compute_peak, series_images)) or 1)
            if not is_whole_scan:
                scale = _get_scale_with_headroom(scale, max(image.noise_std for image in series_images))
        description = self._settings.method.upper()
        window_max = max(compute_window_max(image.pixels) for image in series_images)
        series = Series(index, description, self._settings, dtype, scale, window_max, header=self._header)
        if (quantity := series_images[0].quantity) is not None:
            series = replace(series, description=quantity.name, dtype=dtype if is_integer else np.float32)
            if quantity.unit:  # one integer step is one unit
                max_value = _get_max_integer(dtype, max(bit_count, _MIN_MAP_BITS)) if is_integer else math.inf
                series = replace(series, scale=1, window_max=quantity.window_max, max_stored_value=max_value)
        return self._make_extra_series(series, series_images, is_whole_scan) if series_images[0].extra_name else series

    def _make_extra_series(self, series: Series, images: Sequence[ReconstructedImage], is_whole_scan: bool) -> Series:
        """Adapt `series`, which was made as for magnitudes, to the extra series of `images`."""
        extra = EXTRA_SERIES[name := images[0].extra_name]
        series = replace(series, description=name.upper(), window_max=math.pi if extra.unit else series.window_max)
        if not extra.is_derived:
            return replace(series, settings=series.settings.replace(method=CONVENTIONAL_METHOD))
        if not np.issubdtype(series.dtype, np.integer):
            return series if extra.supports_complex else replace(series, dtype=np.float32)
        # Scanners and Gadgetron take no negative integers, so 0 is stored at the middle of the range.
        max_value = _get_max_integer(series.dtype, self._header.bits_stored)
        offset = (max_value + 1) // 2 * extra.is_signed
        if extra.unit:
            return replace(series, scale=offset / math.pi, offset=offset, max_stored_value=max_value)
        peak = max(map(_compute_peak, images)) * (1 if is_whole_scan else _HEADROOM)
        return replace(series, scale=(max_value - offset) / (peak or 1), offset=offset)


def make_blank_series(frames: Sequence[Frame], settings: zsdugp.Settings) -> Iterator[ismrmrd.Image]:
    """Yield all-zero images with the positions and shapes that `frames` will have under `settings`."""
    for frame in split_frames(frames):
        series = Series(frame.key.space, "", settings, np.float32, 1, 0)
        pixels = np.zeros(settings.get_image_shape(frame.grid.image_shape), np.float32)
        for readouts in frame.contrasts:
            yield make_image(ReconstructedImage(pixels, frame, readouts, 0, {}, False), series, 0)


class PreviewSeries:
    """Numbers previews on arrival. One that would overflow its series' integers starts a new series."""

    def __init__(self, dtype: type[np.number], bit_count: int) -> None:
        self._dtype, self._bit_count, self._series_count = dtype, bit_count, 0
        self._current_series: dict[int, tuple[Series, int]] = {}  # by encoding space, with the number of images so far

    def make_image(self, image: ReconstructedImage, settings: zsdugp.Settings) -> ismrmrd.Image:
        """Convert the preview `image`, and record `settings` in its meta attributes."""
        is_integer, peak = np.issubdtype(self._dtype, np.integer), _compute_peak(image)
        series, image_count = self._current_series.get(image.frame.key.space, (None, 0))
        if series is None or (is_integer and peak * series.scale > _get_max_integer(self._dtype, self._bit_count)):
            index = _FIRST_PREVIEW_SERIES_INDEX + self._series_count
            series, image_count = Series(index, "PREVIEW", settings, self._dtype, 1, 0), 0
            self._series_count += 1
        if is_integer and peak and not series.window_max:  # all-zero images fit any scale
            scale = _get_scale_with_headroom(_get_max_integer(self._dtype, self._bit_count) / peak, image.noise_std)
            series = replace(series, scale=scale)
        series = replace(series, window_max=max(series.window_max, compute_window_max(image.pixels)))
        self._current_series[image.frame.key.space] = series, image_count + 1
        return make_image(image, series, image_count + 1)


def _get_scale_with_headroom(full_range_scale: float, noise_std: float) -> float:
    return min(full_range_scale / _HEADROOM, _MAX_LEVELS_PER_NOISE_STD / (noise_std or 1e-30))


def _get_max_integer(dtype: type[np.number], bit_count: int) -> int:
    return min(2**bit_count - 1, np.iinfo(dtype).max)  # type: ignore[type-var]


def _compute_peak(image: ReconstructedImage) -> float:
    return float(abs(image.pixels).max())
