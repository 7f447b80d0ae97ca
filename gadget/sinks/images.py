"""Conversion of reconstructed pixels to ISMRMRD images, with geometry and provenance attributes."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

import ismrmrd
import numpy as np

import zsdugp
from gadget.mrd.header import Header
from gadget.mrd.readouts import get_line_counters
from gadget.preprocessing.acquisitions import get_cancellation
from gadget.sinks.acquisition_attributes import make_acquisition_attributes
from gadget.sinks.extra_series import EXTRA_SERIES
from gadget.sinks.reconstructed_image import ReconstructedImage

# Scanners read the standard attribute names, and Gadgetron's gadgets these aliases.
_GADGETRON_NAMES = {
    "DataRole": "GADGETRON_DataRole",
    "ImageComments": "GADGETRON_ImageComment",
    "ImageProcessingHistory": "GADGETRON_ImageProcessingHistory",
    "SeriesDescriptionAdditional": "GADGETRON_SeqDescription",
    "WindowCenter": "GADGETRON_WindowCenter",
    "WindowWidth": "GADGETRON_WindowWidth",
}
# `ScanSettings` that `zsdugp_settings` records if they differ from their defaults.
_OPTIONAL_SETTINGS = {
    "centre_line": 0,
    "centre_partition": 0,
    "intensity_correction": "auto",
    "extra_series": "none",
    "independent_volumes": False,
}


@dataclass(frozen=True)
class Series:
    """The attributes and intensity scale that the images of one series share."""

    index: int
    description: str
    settings: zsdugp.Settings
    dtype: type[np.number]
    scale: float  # from the input's units to the stored pixels
    window_max: float  # the upper end of the display window, in the input's units
    max_stored_value: float = math.inf  # integer pixels are clipped to it
    header: Header | None = None  # of a final series
    offset: int = 0  # the stored integer that stands for 0


def make_image(source: ReconstructedImage, series: Series, image_index: int) -> ismrmrd.Image:
    """Return `source` as image number `image_index` of `series`, with data of shape (1, z, y, x)."""
    # The k-space centre determines the contrast, so its readout supplies the time stamps.
    centre = source.frame.grid.centre
    central_readout = min(source.readouts, key=lambda readout: math.dist(get_line_counters(readout), centre))
    is_complex = np.issubdtype(series.dtype, np.complexfloating)
    is_signed = bool(source.extra_name) and EXTRA_SERIES[source.extra_name].is_signed
    pixels = source.pixels if is_complex or is_signed else abs(source.pixels)
    real_type = ismrmrd.IMTYPE_REAL if is_signed else ismrmrd.IMTYPE_MAGNITUDE
    real_type = ismrmrd.IMTYPE_PHASE if source.extra_name == "phase" else real_type
    if np.issubdtype(series.dtype, np.integer):
        pixels = np.rint(pixels.astype(float) * series.scale + series.offset).clip(max=series.max_stored_value)
    image = ismrmrd.Image.from_array(
        pixels[None].astype(series.dtype),
        central_readout,
        transpose=False,
        flags=0,
        average=0,
        field_of_view=source.frame.grid.fov_mm[::-1],
        image_type=ismrmrd.IMTYPE_COMPLEX if is_complex else real_type,
        image_series_index=series.index,
        image_index=image_index % 2**16,
    )
    image.meta = _make_meta(source, series, central_readout, image_index)
    return image


def _make_meta(
    source: ReconstructedImage, series: Series, central_readout: ismrmrd.Acquisition, image_index: int
) -> ismrmrd.Meta:
    settings, window = series.settings, series.window_max * series.scale or 1
    truncation_note = "; fit shortened by the time budget" if source.is_shortened else ""
    method, fell_back = str(settings.method), source.tuning.get("fell_back", 0)
    description = series.description
    if fell_back:
        method = "sense" if fell_back == 1 else f"{method}+sense"
        description += f", fit failed: SENSE{'' if fell_back == 1 else ' in some planes'}"
    tuning = {"noise_std": source.noise_std, **source.tuning}
    overrides = {name for name, default in _OPTIONAL_SETTINGS.items() if getattr(settings, name, default) != default}
    if is_corrected := source.intensity_correction != "none":
        description += f", intensity corrected from the {source.intensity_correction}"
    if cancellation := get_cancellation(central_readout):
        tuning |= {"emi_channel_count": len(cancellation.sense_channels), "emi_reduction_db": cancellation.reduction_db}
    meta = ismrmrd.Meta(
        DataRole="Image",
        ImageComments=f"{description}, not for diagnosis{truncation_note}",
        ImageProcessingHistory=["PYTHON", method.upper()] + ["NORM"] * is_corrected,
        SeriesDescriptionAdditional=series.description,
        SequenceDescriptionAdditional=series.description,  # the reference server's name for it
        WindowCenter=f"{window / 2:.6g}",
        WindowWidth=f"{window:.6g}",
        Keep_image_geometry="1",
        ImageRowDir=[f"{cosine:.9f}" for cosine in central_readout.read_dir],
        ImageColumnDir=[f"{cosine:.9f}" for cosine in central_readout.phase_dir],
        GADGETRON_ImageNumber=str(image_index),
        zsdugp_intensity_correction=source.intensity_correction,
        zsdugp_method=method,
        zsdugp_scale=f"{series.scale:.9g}",
        zsdugp_seed=str(settings.seed),
        zsdugp_settings=settings.model_dump_json(include={*zsdugp.Settings.model_fields, *overrides}),
        zsdugp_shortened=str(int(source.is_shortened)),
        zsdugp_tuning=json.dumps({name: float(f"{value:.4g}") for name, value in tuning.items()}),
        zsdugp_version=zsdugp.__version__,
    )
    if source.extra_name:
        meta.update(_make_extra_meta(source.extra_name, series, window))
    meta.update({alias: meta[name] for name, alias in _GADGETRON_NAMES.items()})
    if (quantity := source.quantity) is not None:
        # This role disables the scanner's intensity normalisation. Gadgetron does not define it.
        meta.update(DataRole="Quantitative", zsdugp_quantity=quantity.name, zsdugp_unit=quantity.unit or "1")
    elif (header := series.header) is not None:
        meta.update(make_acquisition_attributes(source, central_readout, header))
        for attribute, name in (("EchoTime", "TE"), ("InversionTime", "TI")):
            if value := header.sequence.get_value(name, central_readout.idx.contrast, len(source.frame.contrasts)):
                meta[attribute] = f"{value:.9g}"
    return meta


def _make_extra_meta(name: str, series: Series, window_max: float) -> dict[str, str]:
    """Return the attributes of the extra series `name`. `window_max` is in stored units, above the offset."""
    extra, meta = EXTRA_SERIES[name], {"zsdugp_extra_series": name}
    if extra.is_signed and not np.issubdtype(series.dtype, np.complexfloating):
        offset = str(series.offset)
        meta.update(WindowCenter=offset, WindowWidth=f"{2 * window_max:.6g}", zsdugp_offset=offset)
    if extra.unit:
        meta.update(DataRole="Quantitative", zsdugp_unit=extra.unit)
    return meta
