"""The parser of the XML header, and the fields that it gives to the rest of the package.

The parser of the `ismrmrd` package rejects real files for schema violations that do not affect a reconstruction,
such as a missing patient position. This one validates only the elements that it uses.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from gadget.mrd.diffusion import DiffusionScheme, parse_diffusion
from gadget.mrd.epi import EPI_IDENTIFIER, EPI_PARAMETER_NAMES, EpiTiming
from gadget.mrd.sequence_parameters import SequenceParameters
from gadget.mrd.vendors import VendorConventions, get_vendor_conventions
from zsdugp.errors import InputError

PROTON_HZ_PER_T = 42.577478e6
# These protocols have unflagged low-resolution readouts after their noise scan.
_ADJUSTMENT_PROTOCOLS = ("AdjCoilSens", "AdjQuietCoilSens")
_MISSING_ELEMENT_REPAIRS = {
    "encoding/trajectory": "the header has no trajectory, so it is taken as Cartesian",
    "encoding/reconSpace": "the header has no reconSpace, so the encoded one is used",
    "encoding/encodingLimits/kspace_encoding_step_1/center": "the header has no centre line, so the middle is assumed",
    "measurementInformation/patientPosition": "the header has no patientPosition, which is left unknown",
}


@dataclass(frozen=True)
class SpaceGeometry:
    matrix: tuple[int, ...]  # (z, y, x)
    fov_mm: tuple[float, ...]  # (z, y, x); 0 where the header gives none


@dataclass(frozen=True)
class AcquisitionPlan:
    """The encoding limits that the header states. They are often wrong, so no pixel depends on them."""

    line_limits: tuple[int, int]  # the first and last value of the line counter; 0 where the header gives none
    acceleration: int
    slice_count: int  # of slice groups, in a multiband scan
    first_contrast: int
    contrast_count: int
    average_count: int
    repetition_count: int
    is_volume: bool


@dataclass(frozen=True)
class EncodingSpace:
    """One `<encoding>` element."""

    encoded: SpaceGeometry
    recon: SpaceGeometry
    centre_line: int  # the value of the line counter at the centre of k-space
    centre_partition: int
    trajectory: str
    calibration_mode: str  # empty where the header gives none
    multiband_factor: int  # the number of simultaneous slices, 1 without multiband
    multiband_reference_space: int  # the index of the encoding space of the single-band reference
    plan: AcquisitionPlan
    epi: EpiTiming | None = None  # None unless this is EPI, whose `encoded` then has no readout oversampling
    is_centre_given: tuple[bool, bool] = (False, False)  # whether the settings give the centre along (z, y)


@dataclass(frozen=True)
class Header:
    """A parsed XML header. `parse_header` creates it."""

    spaces: tuple[EncodingSpace, ...]
    conventions: VendorConventions
    relative_noise_bandwidth: float
    bits_stored: int  # the bit depth of integer pixels that the scanner accepts
    field_strength_t: float  # 0 where the header gives none
    frequency_hz: float
    coil_names: tuple[str, ...]  # in the order of the channels
    depends_on_noise_scan: bool
    protocol_name: str = field(repr=False)
    sequence: SequenceParameters = field(compare=False)
    diffusion: DiffusionScheme
    user_parameters: tuple[tuple[str, str], ...] = field(repr=False)  # (name, value)
    # For writers that copy further elements. It holds the patient's details.
    root: Element = field(compare=False, repr=False)
    repairs: tuple[str, ...] = field(compare=False)  # descriptions of applied defaults and corrections

    @property
    def is_adjustment(self) -> bool:
        """Whether this is a Siemens coil sensitivity measurement."""
        return self.protocol_name in _ADJUSTMENT_PROTOCOLS

    def replace_centre(self, partition: int, line: int) -> "Header":
        """Return a copy with the k-space centre at the counters `partition` and `line`. 0 keeps the header's value."""
        spaces = [
            replace(
                space,
                centre_partition=partition or space.centre_partition,
                centre_line=line or space.centre_line,
                is_centre_given=(bool(partition), bool(line)),
            )
            for space in self.spaces
        ]
        return replace(self, spaces=tuple(spaces))


def _parse_xml(xml: bytes | str) -> Element:
    """Return the root element, with the namespace removed from all tags."""
    try:
        # C writers leave their terminator in the string, and templates a blank first line.
        root = ElementTree.fromstring(xml.strip(b"\0 \t\r\n") if isinstance(xml, bytes) else xml.strip("\0 \t\r\n"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"the header is not well-formed XML ({error}); correct it, and save it as UTF-8") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def parse_header(xml: bytes | str) -> Header:
    """Parse the ISMRMRD header `xml`, or raise `InputError` if it is malformed or lacks the encoded matrix."""
    root = _parse_xml(xml)
    conventions = get_vendor_conventions(_get_text(root, "acquisitionSystemInformation/systemVendor"))
    diffusion = parse_diffusion(root, conventions.stores_b_matrix)
    spaces = tuple(_parse_encoding_space(element, diffusion.counter) for element in root.findall("encoding"))
    if not spaces:
        raise InputError("the header has no <encoding>, so the matrix is unknown; add one with <encodedSpace>")
    bandwidth = _get_number(root, "acquisitionSystemInformation/relativeReceiverNoiseBandwidth")
    bits = _get_optional_int(root, "userParameters/userParameterLong[name='BitsStored']/value")
    repairs = _list_repairs(root, spaces)
    field_strength_path = "acquisitionSystemInformation/systemFieldStrength_T"
    field_strength_t = _get_rescaled_number(root, field_strength_path, (1e-4, 30), repairs)
    frequency_hz = _get_rescaled_number(root, "experimentalConditions/H1resonanceFrequency_Hz", (4e3, 2e9), repairs)
    coil_names = [
        label.findtext("coilName") or label.findtext("coilNumber", "") for label in root.findall("*/coilLabel")
    ]
    dependencies = root.findall("*/measurementDependency/dependencyType")
    return Header(
        spaces=spaces,
        conventions=conventions,
        relative_noise_bandwidth=bandwidth or 1.0,
        bits_stored=bits if 8 <= bits <= 16 else 12,
        field_strength_t=field_strength_t,
        frequency_hz=frequency_hz,
        coil_names=tuple(coil_names),
        depends_on_noise_scan=any((element.text or "").strip().lower() == "noise" for element in dependencies),
        protocol_name=root.findtext("measurementInformation/protocolName", "").strip(),
        sequence=_parse_sequence(root, spaces[0].plan),
        diffusion=diffusion,
        user_parameters=tuple(
            (item.findtext("name", ""), item.findtext("value", "").strip()) for item in root.findall("userParameters/*")
        ),
        root=root,
        repairs=tuple(repairs),
    )


def _list_repairs(root: Element, spaces: tuple[EncodingSpace, ...]) -> list[str]:
    """Return a description of each default and correction that was applied to `spaces`."""
    repairs = [text for path, text in _MISSING_ELEMENT_REPAIRS.items() if root.find(path) is None]
    if any(_is_in_metres(encoding) for encoding in root.findall("encoding")):
        repairs.append("the field of view is in metres, and was converted to mm")
    if not all(length for space in spaces for length in space.encoded.fov_mm[1:]):
        repairs.append("the field of view is not given, so pixels are taken as 1 mm")
    sizes = [(element.text or "").strip() for element in root.findall(".//matrixSize/*")]
    if any(size and not size.isdigit() for size in sizes):
        repairs.append("a matrix size is not an integer, and was rounded")
    return repairs


def _parse_sequence(root: Element, plan: AcquisitionPlan) -> SequenceParameters:
    values: dict[str, list[float | None]] = {}
    for element in root.findall("sequenceParameters/*"):
        try:
            value = float(element.text or "")
        except ValueError:
            value = None
        values.setdefault(element.tag, []).append(value)
    return SequenceParameters(values, plan.first_contrast, plan.contrast_count)


def _get_rescaled_number(root: Element, path: str, valid_range: tuple[float, float], repairs: list[str]) -> float:
    """Return the number at `path`, scaled by 1, 1e-6 or 1e6 into `valid_range`, or 0 if it is absent or outside it.

    Some consoles confuse Hz and MHz, and derive the field strength from the result. Scaling is noted in `repairs`.
    """
    with suppress(ValueError):
        value = float(root.findtext(path) or 0)
        for factor in (1, 1e-6, 1e6):
            if valid_range[0] <= value * factor <= valid_range[1]:
                if factor != 1:
                    repairs.append(f"{path.partition('/')[2]} is {value:g}, and was scaled by {factor:g}")
                return value * factor
    return 0


def _is_in_metres(encoding: Element) -> bool:
    """Return whether the in-plane FOV is below 1, which no scanner has in mm."""
    return 0 < max(_get_number(encoding, f"encodedSpace/fieldOfView_mm/{axis}") for axis in "xy") < 1


def _parse_encoding_space(encoding: Element, diffusion_counter: str) -> EncodingSpace:
    encoded, recon = _parse_space(encoding, "encodedSpace"), _parse_space(encoding, "reconSpace")
    if 0 in encoded.matrix[1:]:
        raise InputError("the header gives no encodedSpace/matrixSize x and y; add the size of the k-space grid")
    # Converters write 0 for a centre that they do not know. No scan starts at the centre itself.
    centre_line = round(_get_number(encoding, "encodingLimits/kspace_encoding_step_1/center"))
    centre_partition = _get_optional_int(encoding, "encodingLimits/kspace_encoding_step_2/center")
    recon = encoded if 0 in recon.matrix[1:] else recon
    epi = _parse_epi_timing(encoding)
    band_count = max(1, round(_get_number(encoding, "parallelImaging/multiband/multiband_factor")))
    return EncodingSpace(
        encoded=_remove_readout_oversampling(encoded, recon) if epi else encoded,
        recon=recon,
        centre_line=centre_line or encoded.matrix[1] // 2,
        centre_partition=centre_partition or encoded.matrix[0] // 2,
        trajectory=_get_text(encoding, "trajectory") or "cartesian",
        calibration_mode="separate" if band_count > 1 else _get_text(encoding, "parallelImaging/calibrationMode"),
        multiband_factor=band_count,
        multiband_reference_space=_get_optional_int(encoding, "parallelImaging/multiband/calibration_encoding"),
        plan=_parse_plan(encoding, diffusion_counter, band_count),
        epi=epi,
    )


def _parse_epi_timing(encoding: Element) -> EpiTiming | None:
    """Return None unless `encoding` is EPI. Siemens' default parameter map describes EPI but calls it `cartesian`."""
    trajectory = _get_text(encoding, "trajectory")
    if trajectory not in ("epi", "cartesian", "other", ""):
        return None
    if _get_text(encoding, "trajectoryDescription/identifier") != EPI_IDENTIFIER.lower():
        return EpiTiming() if trajectory == "epi" else None
    path = "trajectoryDescription/*[name='{}']/value"
    timing = EpiTiming(**{key: _get_number(encoding, path.format(name)) for key, name in EPI_PARAMETER_NAMES.items()})
    has_echo_train = _get_optional_int(encoding, path.format("etl")) != 1
    return timing if trajectory == "epi" or (timing.duration_us and has_echo_train) else None


def _remove_readout_oversampling(encoded: SpaceGeometry, recon: SpaceGeometry) -> SpaceGeometry:
    """Siemens' EPI parameter map omits the oversampling from `encoded`, and its default map includes it."""
    if not all(widths_mm := (encoded.fov_mm[2], recon.fov_mm[2])):
        return encoded
    factor = max(1, round(widths_mm[0] / widths_mm[1]))
    return SpaceGeometry(
        (*encoded.matrix[:2], max(1, encoded.matrix[2] // factor)), (*encoded.fov_mm[:2], widths_mm[0] / factor)
    )


def _parse_plan(encoding: Element, diffusion_counter: str, band_count: int) -> AcquisitionPlan:
    def get_limits(counter: str) -> tuple[int, int]:
        first, last = (_get_optional_int(encoding, f"encodingLimits/{counter}/{end}") for end in ("minimum", "maximum"))
        return first, max(first, last)

    def get_count(counter: str) -> int:
        first, last = get_limits(counter)
        return last - first + 1

    partition_count = _get_optional_int(encoding, "encodedSpace/matrixSize/z")
    return AcquisitionPlan(
        line_limits=get_limits("kspace_encoding_step_1"),
        acceleration=_get_optional_int(encoding, "parallelImaging/accelerationFactor/kspace_encoding_step_1") or 1,
        slice_count=max(1, get_count("slice") // band_count),
        first_contrast=get_limits("contrast")[0],
        contrast_count=get_count("contrast"),
        average_count=1 if diffusion_counter == "average" else get_count("average"),
        repetition_count=get_count("repetition"),
        is_volume=get_count("kspace_encoding_step_2") > 1 or partition_count > 2,
    )


def _get_optional_int(parent: Element, path: str) -> int:
    """Return the integer at `path`, or 0 if it is absent or invalid. For values that a 2D image does not need."""
    try:
        return round(_get_number(parent, path))
    except InputError:
        return 0


def _parse_space(encoding: Element, name: str) -> SpaceGeometry:
    matrix = [round(_get_number(encoding, f"{name}/matrixSize/{axis}")) for axis in "yx"]
    fov_mm = tuple(_get_number(encoding, f"{name}/fieldOfView_mm/{axis}") for axis in "zyx")
    if _is_in_metres(encoding):
        # A thickness of 1 or more is already in mm.
        fov_mm = tuple(length * 1000 if length < 1 else length for length in fov_mm)
    return SpaceGeometry((_get_optional_int(encoding, f"{name}/matrixSize/z"), *matrix), fov_mm)


def _get_text(parent: Element, path: str) -> str:
    values = {(element.text or "").strip().lower() for element in parent.findall(path)}
    if len(values) > 1:
        raise InputError(f"the header gives {path} more than once, with different values; keep one")
    return values.pop() if values else ""


def _get_number(parent: Element, path: str) -> float:
    """Return the non-negative number at `path`, or 0 if it is absent."""
    text = _get_text(parent, path)
    try:
        value = float(text or 0)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e9:
        raise InputError(f"the header's {path} is {text[:20]!r}; write a positive number, such as 256 or 0.8")
    return value
