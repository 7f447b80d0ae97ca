"""The ISMRMRD header of a twix measurement. It follows the parameter maps of `siemens_to_ismrmrd`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from gadget.mrd.epi import EpiTiming, format_epi_description
from gadget.mrd.vendors import RAW_DATA_CORRECTED_PARAMETER
from gadget.sources.twix.protocol import Protocol
from gadget.sources.twix.summary import LineSummary
from zsdugp.errors import InputError

_Elements = dict[str, Any]  # by tag: a value, child elements, an `Element`, or a list of these; None and "" are omitted

# The noise variance of the receiver's filter, relative to that of an ideal one.
_RELATIVE_NOISE_BANDWIDTH = 0.793
_NAVIGATOR_COUNT = 3
# The values of the protocol's enumerations.
_TRAJECTORIES = {0: "cartesian", 1: "cartesian", 2: "radial", 4: "spiral", 8: "BLADE"}
_CALIBRATION_MODES = {2: "embedded", 4: "separate", 8: "separate", **dict.fromkeys((16, 32, 64), "interleaved")}
_SEQUENCE_TYPES = {1: "Flash", 2: "SSFP", 4: "EPI", 8: "TurboSpinEcho"}
_GENDERS = {1: "F", 2: "M", 3: "O"}
_REGRID_NONE, _REGRID_TRAPEZOID = 1, 2
_INVERSION_OFF = 4
_DIMENSION_3D = 4


def get_multiband_parameters(protocol: Protocol) -> tuple[int, int]:
    """Return the multiband factor, and the n of a CAIPI shift of FOV/n."""
    # CMRR's sequences can leave the standard parameters at 1: https://github.com/CMRR-C2P/MB/issues/246 and 223
    if protocol.has_sequence("cmrr_mbep") and protocol.get_count("alICEProgramPara.11") > 1:
        return protocol.get_count("alICEProgramPara.11"), protocol.get_count("alICEProgramPara.14")
    path = "sSliceAcceleration.l{}Factor"
    return protocol.get_count(path.format("MultiBand")), protocol.get_count(path.format("FOVShift"))


def make_header_xml(protocol: Protocol, lines: LineSummary, prescan: tuple[Protocol, LineSummary] | None) -> bytes:
    """Return the header of the scan with `protocol` and `lines`. A coil `prescan` becomes encoding space 1."""
    frame_uid, study_id = protocol.get_text("tFrameOfReference"), protocol.get_text("StudyLOID")
    # The frame of reference is created at the start of the study, and its UID contains the time.
    start = re.search(r"\.(\d{4})(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)\d*(\.|$)", frame_uid)
    birthdate = re.fullmatch(r"(\d{4})(\d\d)(\d\d)", protocol.get_text("PatientBirthDay"))
    serial_number = protocol.get_text("DeviceSerialNumber")
    elements = {
        "subjectInformation": {
            "patientName": protocol.get_text("tPatientName"),
            "patientWeight_kg": protocol.get_number("flUsedPatientWeight") or None,
            "patientID": protocol.get_text("PatientID"),
            "patientBirthdate": birthdate and birthdate.expand(r"\1-\2-\3"),
            "patientGender": _GENDERS.get(round(protocol.get_number("lPatientSex"))),
        },
        "studyInformation": {
            "studyDate": start and start.expand(r"\1-\2-\3"),
            "studyTime": start and start.expand(r"\4:\5:\6"),
            "studyDescription": protocol.get_text("tStudyDescription"),
            "studyInstanceUID": study_id if study_id.startswith("1.3.12.") else None,  # it is a UID only on XA
        },
        "measurementInformation": {
            "measurementID": f"{serial_number}_{study_id}_{protocol.get_text('MeasUID')}",
            "patientPosition": protocol.get_text("tPatientPosition"),
            "protocolName": protocol.name,
            "frameOfReferenceUID": frame_uid,
        },
        "acquisitionSystemInformation": {
            "systemVendor": "SIEMENS",
            "systemModel": protocol.get_text("ManufacturersModelName"),
            "systemFieldStrength_T": protocol.get_number("flMagneticFieldStrength") or None,
            "relativeReceiverNoiseBandwidth": _RELATIVE_NOISE_BANDWIDTH,
            "receiverChannels": lines.coil_count or None,
            "coilLabel": [{"coilNumber": index, "coilName": name} for index, name in enumerate(protocol.coil_names)],
            "institutionName": protocol.get_text("InstitutionName"),
        },
        "experimentalConditions": {"H1resonanceFrequency_Hz": round(protocol.get_number("lFrequency"))},
        "encoding": [_describe_encoding(*each) for each in filter(None, [(protocol, lines), prescan])],
        "sequenceParameters": _describe_sequence(protocol, lines),
        "userParameters": {"userParameterLong": {"name": RAW_DATA_CORRECTED_PARAMETER, "value": 1}},
    }
    root = Element("ismrmrdHeader", xmlns="http://www.ismrm.org/ISMRMRD")
    _append_elements(root, elements)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def _describe_encoding(protocol: Protocol, lines: LineSummary) -> _Elements:
    trajectory = _TRAJECTORIES.get(round(protocol.get_number("sKSpace.ucTrajectory")), "unknown")
    if trajectory != "cartesian":
        raise InputError(
            f"the trajectory is {trajectory}; non-Cartesian scans are not supported, so give a Cartesian or EPI scan"
        )
    is_epi = len(lines.polarities) > 1 or protocol.get_count("alRegridMode.0") != _REGRID_NONE
    mode = _CALIBRATION_MODES.get(round(protocol.get_number("sPat.ucRefScanMode")), "separate" if is_epi else "other")
    return {
        **_describe_spaces(protocol),
        "encodingLimits": _describe_limits(protocol, lines),
        "trajectory": "epi" if is_epi else "cartesian",
        "trajectoryDescription": _describe_epi(protocol) if is_epi else None,
        "parallelImaging": {
            "accelerationFactor": {
                "kspace_encoding_step_1": protocol.get_count("sPat.lAccelFactPE"),
                "kspace_encoding_step_2": protocol.get_count("sPat.lAccelFact3D"),
            },
            "calibrationMode": mode,
            "multiband": _describe_multiband(protocol),
        },
    }


def _describe_spaces(protocol: Protocol) -> _Elements:
    """The image has the base resolution: the scanner's optional in-plane interpolation adds no information."""
    column_count = round(protocol.get_number("sKSpace.lBaseResolution"))
    fov_names = "dReadoutFOV", "dPhaseFOV", "dThickness"
    fov_mm = np.array([protocol.get_number(f"sSliceArray.asSlice.0.{name}") for name in fov_names])
    if min(column_count, *fov_mm, *map(protocol.get_number, ("NImageCols", "NImageLins", "iPEFTLength"))) <= 0:
        raise InputError("its protocol states no image matrix or FOV; give an imaging scan, with its complete protocol")
    interpolation = protocol.get_number("NImageCols") / column_count
    row_count, line_count = (protocol.get_number(name) / interpolation for name in ("NImageLins", "iPEFTLength"))
    is_volume = protocol.get_number("sKSpace.ucDimension") == _DIMENSION_3D
    image_count, partition_count = (
        protocol.get_count(name) if is_volume else 1 for name in ("sKSpace.lImagesPerSlab", "i3DFTLength")
    )
    oversampling = (
        protocol.get_number("flReadoutOSFactor") or 2,
        1 + max(protocol.get_number("phaseOversampling"), 0),  # it is negative if the last line is skipped
        1 + protocol.get_number("sKSpace.dSliceOversamplingForDialog") * is_volume,
    )
    spaces = {
        "encodedSpace": ((column_count * oversampling[0], line_count, partition_count), fov_mm * oversampling),
        "reconSpace": ((column_count, row_count, image_count), fov_mm),
    }
    return {
        name: {
            "matrixSize": dict(zip("xyz", map(round, matrix), strict=True)),
            "fieldOfView_mm": dict(zip("xyz", lengths_mm, strict=True)),
        }
        for name, (matrix, lengths_mm) in spaces.items()
    }


def _describe_limits(protocol: Protocol, lines: LineSummary) -> _Elements:
    """Slices and repetitions extend to the protocol's counts, so that an aborted scan gives a warning."""
    centres = dict(zip(("kspace_encode_step_2", "kspace_encode_step_1"), lines.centre, strict=True))
    planned = {"slice": protocol.get_count("sSliceArray.lSize") - 1, "repetition": protocol.get_number("lRepetitions")}
    return {
        name.replace("_encode_", "_encoding_"): {
            "minimum": 0 if name in planned else first,
            "maximum": max(last, round(planned.get(name, 0))),
            "center": centres.get(name, 0),
        }
        for name, (first, last) in lines.limits.items()
    }


def _describe_epi(protocol: Protocol) -> Element:
    if (mode := protocol.get_count("alRegridMode.0")) not in (_REGRID_NONE, _REGRID_TRAPEZOID):
        raise InputError(
            f"the ramp shape of this EPI scan is unknown: alRegridMode is {mode}, as for sinusoidal ramps; "
            "acquire it with trapezoidal ramps or without ramp sampling"
        )
    names = "RampupTime", "FlattopTime", "RampdownTime", "DelaySamplesTime", "DestSamples"
    values = [protocol.get_number(f"alRegrid{name}.0") * (mode == _REGRID_TRAPEZOID) for name in names]
    timing = replace(EpiTiming(*values), dwell_us=protocol.get_number("sRXSPEC.alDwellTime.0") / 1000)
    echo_count = protocol.get_count("sFastImaging.lEPIFactor")
    return ElementTree.fromstring(format_epi_description(timing, echo_count, _NAVIGATOR_COUNT))


def _describe_multiband(protocol: Protocol) -> _Elements | None:
    """`dZ` is the distance in mm between simultaneous slices, and `deltaKz` the CAIPI blip in cycles per mm."""
    factor, shift_factor = get_multiband_parameters(protocol)
    if factor == 1:
        return None
    first, other = (
        np.array(
            [protocol.get_number(f"sSliceArray.asSlice.{index}.sPosition.d{axis}") for axis in ("Sag", "Cor", "Tra")]
        )
        for index in (0, protocol.get_count("sSliceArray.lSize") // factor)
    )
    distance_mm = float(np.linalg.norm(other - first))
    return {
        "spacing": {"dZ": distance_mm},
        "deltaKz": 1 / (shift_factor * distance_mm) if shift_factor > 1 and distance_mm else 0,
        "multiband_factor": factor,
        "calibration": "separable2D",
        "calibration_encoding": 0,
    }


def _describe_sequence(protocol: Protocol, lines: LineSummary) -> _Elements:
    """The protocol keeps the times of unused echoes and of a disabled inversion. Pulseq ignores its times."""
    if protocol.has_sequence("pulseq"):
        return {}

    def get_time_ms(path: str) -> float | None:
        return protocol.get_number(path) / 1000 or None

    has_inversion = protocol.get_number("sPrepPulses.ucInversion") not in (0, _INVERSION_OFF)
    return {
        "TR": get_time_ms("alTR.0"),
        "TE": [get_time_ms(f"alTE.{index}") for index in range(lines.limits.get("contrast", (0, 0))[1] + 1)],
        "TI": get_time_ms("alTI.0") if has_inversion else None,
        "flipAngle_deg": protocol.get_number("adFlipAngleDegree.0") or None,
        "sequence_type": _SEQUENCE_TYPES.get(round(protocol.get_number("ucSequenceType"))),
        "echo_spacing": get_time_ms("lEchoSpacing"),
    }


def _append_elements(parent: Element, elements: Mapping[str, Any]) -> None:
    for tag, values in elements.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, Element):
                parent.append(value)
            elif isinstance(value, dict):
                _append_elements(ElementTree.SubElement(parent, tag), value)
            elif value not in (None, ""):
                ElementTree.SubElement(parent, tag).text = str(value)
