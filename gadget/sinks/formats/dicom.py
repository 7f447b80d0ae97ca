"""DICOM MR image series: a directory with one file per plane."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from operator import attrgetter
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, generate_uid
from pydicom.valuerep import MAX_VALUE_LEN

from gadget.mrd.builders import is_generated_header
from gadget.mrd.header import parse_header
from gadget.mrd.sequence_parameters import SequenceParameters
from gadget.sinks.acquisition_attributes import get_weighting
from gadget.sinks.dicom_series import get_first_series_number, set_acquisition_time, set_series_attributes
from gadget.sinks.dicom_study import format_decimal, make_study_dataset, truncate_text
from gadget.sinks.extra_series import EXTRA_SERIES
from gadget.sinks.fingerprint import ScanIdentity
from gadget.sinks.geometry import Plane, compute_planes, group_by_series
from gadget.sinks.spool import AnyImage
from gadget.sinks.windows import get_real_pixels, get_window_max

_MAX_STORED_VALUE = 2**15 - 1  # some readers interpret the pixels as signed
_SIGNED_OFFSET = 2**14  # the stored value of 0 in a signed series
# Viewers round a window to integers, so rescaled values are multiplied by a power of ten to reach this width.
_MIN_WINDOW_WIDTH = 100
# Defined terms for value 3 of ImageType (DICOM PS3.3, C.8.3.1.1.1). There is none for the inversion efficiency.
_MAP_TYPES = {"T1MAP": "T1 MAP", "T2MAP": "T2 MAP", "PDMAP": "DENSITY MAP", "IEMAP": "IE MAP"}
_UNIT_MEANINGS = {"1": "no units", "ms": "millisecond", "%": "percent", "rad": "radian"}


def write_images(path: Path, images: Sequence[AnyImage], scan: ScanIdentity) -> None:
    """Create the directory `path`, and write the real pixels of `images` with one intensity scale per series."""
    header, prefix = parse_header(scan.header.body), scan.file_prefix
    study, first_series_number = make_study_dataset(header), get_first_series_number(header)
    if is_generated_header(scan.header.body):
        study.PatientPosition = ""
    tick_ms = header.conventions.tick_ms
    main_gain = 1.0  # from the input's units to the rescaled values of the first series
    set_series_attributes(study, header, int(tick_ms * min(image.acquisition_time_stamp for image in images)))
    path.mkdir()
    for series_images in group_by_series(images):
        series, planes = deepcopy(study), compute_planes(series_images)
        series.SeriesInstanceUID = generate_uid(None)
        series.SeriesNumber = first_series_number + series_images[0].image_series_index
        peak = max(float(abs(get_real_pixels(image)).max()) for image in series_images)
        scale = (_MAX_STORED_VALUE - _get_offset(series_images[0])) / (peak or 1)
        _set_intensity_attributes(series, series_images[0], scale, get_window_max(series_images))
        if "zsdugp_extra_series" in series_images[0].meta:
            _set_extra_series_attributes(series, series_images, main_gain)
        elif series_images[0] is images[0]:
            main_gain = series.RescaleSlope / series.RealWorldValueMappingSequence[0].RealWorldValueSlope
        if "NORM" in series_images[0].meta.get("ImageProcessingHistory", ()):
            series.ImageType.append("NORM")
        series.SeriesDescription = _make_description(study.ProtocolName, series_images[0])
        planes.sort(key=attrgetter("image.repetition", "image.set", "image.phase", "image.contrast"))
        phases, sets = {image.phase for image in series_images}, {image.set for image in series_images}
        is_gated = len(phases) > 1 and tick_ms and any(image.physiology_time_stamp[0] for image in series_images)
        contrast_count = len({image.contrast for image in series_images})
        for number, plane in enumerate(planes, 1):
            dataset = _make_image_dataset(series, plane, number, scale)
            _set_timing_attributes(dataset, header.sequence, plane.image.contrast, contrast_count)
            _set_diffusion_attributes(dataset, plane.image, header.diffusion.counter)
            set_acquisition_time(dataset, int(tick_ms * plane.image.acquisition_time_stamp))
            if is_gated:
                dataset.ScanOptions = "CG"
                dataset.TriggerTime = format_decimal(tick_ms * plane.image.physiology_time_stamp[0])
            if phases != {0}:
                dataset.TemporalPositionIdentifier = plane.image.phase + 1
                dataset.NumberOfTemporalPositions = len(phases)
            if len(sets) > 1:
                dataset.ImageComments = f"set {plane.image.set}, {dataset.ImageComments}"
            dataset.save_as(path / f"{prefix}_{series.SeriesNumber}_{number:05}.dcm", enforce_file_format=True)


def _make_description(protocol_name: str, first_image: AnyImage) -> str:
    suffix = truncate_text(str(first_image.meta.get("SeriesDescriptionAdditional", "")), 32)
    prefix = truncate_text(protocol_name, MAX_VALUE_LEN["LO"] - 1 - len(suffix.encode()))
    return "_".join(filter(None, (prefix, suffix)))


def _set_intensity_attributes(series: Dataset, first_image: AnyImage, scale: float, window_max: float) -> None:
    """Set the rescale, window and unit attributes. Stored values are `scale` times the pixels of `first_image`."""
    meta = first_image.meta
    gain = 10.0 ** max(0, math.ceil(math.log10(_MIN_WINDOW_WIDTH / window_max)))
    series.RescaleIntercept, series.RescaleSlope, series.RescaleType = 0, format_decimal(gain / scale), "US"
    series.WindowCenter = format_decimal(gain * window_max / 2)
    series.WindowWidth = format_decimal(gain * window_max)
    units, mapping = Dataset(), Dataset()
    unit = meta["zsdugp_unit"] if meta.get("zsdugp_unit") in _UNIT_MEANINGS else "1"
    units.CodeValue, units.CodingSchemeDesignator, units.CodeMeaning = unit, "UCUM", _UNIT_MEANINGS[unit]
    mapping.LUTLabel, mapping.LUTExplanation = "RAW", "the raw data's units"
    if name := str(meta.get("zsdugp_quantity", ""))[: MAX_VALUE_LEN["SH"]].upper():
        series.ImageType = ["DERIVED", "SECONDARY", _MAP_TYPES.get(name, "OTHER")]
        mapping.LUTLabel, mapping.LUTExplanation = name, f"{name}, by QALAS"
    mapping.MeasurementUnitsCodeSequence = [units]
    mapping.add_new("RealWorldValueFirstValueMapped", "US", 0)
    mapping.add_new("RealWorldValueLastValueMapped", "US", _MAX_STORED_VALUE)
    mapping.RealWorldValueIntercept, mapping.RealWorldValueSlope = 0.0, 1 / scale / float(meta.get("zsdugp_scale") or 1)
    series.RealWorldValueMappingSequence = [mapping]
    series.DerivationDescription = str(meta.get("zsdugp_settings", ""))[: MAX_VALUE_LEN["ST"]]


def _get_offset(image: AnyImage) -> int:
    return _SIGNED_OFFSET * ("zsdugp_offset" in image.meta)


def _set_extra_series_attributes(series: Dataset, images: Sequence[AnyImage], main_gain: float) -> None:
    """Rescale to radians, or to `main_gain` times the input's units, so that a viewer compares series correctly."""
    meta, offset, mapping = images[0].meta, _get_offset(images[0]), series.RealWorldValueMappingSequence[0]
    extra = EXTRA_SERIES[name := meta["zsdugp_extra_series"]]
    if extra.is_derived:
        series.ImageType = ["DERIVED", "SECONDARY", *extra.dicom_type]
        mapping.LUTLabel, mapping.LUTExplanation = name.upper(), f"{name}, in {extra.unit or 'raw data units'}"
    gain = 1 if extra.unit else main_gain
    slope, window_max = gain * mapping.RealWorldValueSlope, gain * get_window_max(images) / float(meta["zsdugp_scale"])
    series.RescaleSlope, series.RescaleIntercept = format_decimal(slope), format_decimal(0 - slope * offset)
    mapping.RealWorldValueIntercept = 0 - mapping.RealWorldValueSlope * offset
    width = max(1, 2 * window_max if offset else window_max)
    series.WindowCenter, series.WindowWidth = format_decimal(0 if offset else width / 2), format_decimal(width)
    series.VOILUTFunction = "LINEAR_EXACT"  # the default function shifts a window by half a unit


def _make_image_dataset(series: Dataset, plane: Plane, number: int, scale: float) -> Dataset:
    dataset, image, spacing = deepcopy(series), plane.image, np.linalg.norm(plane.steps, axis=1)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPInstanceUID, dataset.InstanceNumber = generate_uid(None), number
    dataset.EchoNumbers, dataset.AcquisitionNumber = image.contrast + 1, image.repetition + 1
    dataset.MRAcquisitionType = "3D" if image.data.shape[1] > 1 else "2D"
    dataset.ImageComments = f"{image.meta.get('ImageComments', '')} {image.meta.get('zsdugp_tuning', '')}".strip()
    dataset.ImagePositionPatient = list(map(format_decimal, plane.first_voxel))
    dataset.ImageOrientationPatient = list(map(format_decimal, (plane.steps / spacing[:, None])[:2].ravel()))
    dataset.PixelSpacing = [format_decimal(spacing[1]), format_decimal(spacing[0])]
    dataset.SliceThickness = format_decimal(spacing[2])
    dataset.InPlanePhaseEncodingDirection = "COL"
    dataset.Rows, dataset.Columns = plane.pixels.shape
    pixels = get_real_pixels(image, plane.index).astype(float) * scale + _get_offset(image)
    dataset.PixelData = np.rint(pixels).astype("<u2").tobytes()
    return dataset


def _set_timing_attributes(
    dataset: Dataset, parameters: SequenceParameters, contrast: int, contrast_count: int
) -> None:
    def get_decimal(name: str) -> str:
        value = parameters.get_value(name, contrast, contrast_count)
        return "" if value is None else format_decimal(value)

    dataset.RepetitionTime, dataset.EchoTime = get_decimal("TR"), get_decimal("TE")
    if flip_angle := get_decimal("flipAngle_deg"):
        dataset.FlipAngle = flip_angle
    if inversion_time := get_decimal("TI"):
        dataset.InversionTime, dataset.ScanningSequence = inversion_time, [dataset.ScanningSequence, "IR"]


def _set_diffusion_attributes(dataset: Dataset, image: AnyImage, diffusion_counter: str) -> None:
    if weighting := get_weighting(image):
        # Under the names of other vendors, dcm2niix expects private attributes and derives wrong directions.
        if not re.match("siemens|philips|$", dataset.Manufacturer.lower()):
            dataset.Manufacturer = truncate_text(f"zsdugp, from {dataset.Manufacturer}", MAX_VALUE_LEN["LO"])
        dataset.DiffusionBValue = weighting.b_value
        dataset.DiffusionDirectionality = "ISOTROPIC" if weighting.b_value else "NONE"
        if any(weighting.direction):
            dataset.DiffusionDirectionality = "DIRECTIONAL"
            dataset.DiffusionGradientOrientation = list(weighting.direction)
        if diffusion_counter == "contrast":  # readers split a series by echo
            dataset.EchoNumbers = 1


def is_zsdugp_output(path: Path) -> bool:
    """Return whether the directory `path` holds only DICOM files that zsdugp wrote."""
    with suppress(OSError):
        return all(entry.match("*.dcm") and _is_zsdugp_file(entry) for entry in path.iterdir())
    return False


def _is_zsdugp_file(path: Path) -> bool:
    with path.open("rb") as file:
        return re.search(rb"\x18\x00\x20\x10LO..zsdugp ", file.read(8192), re.DOTALL) is not None  # SoftwareVersions
