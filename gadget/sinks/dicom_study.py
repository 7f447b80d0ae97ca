"""The patient, study and equipment attributes of DICOM files, from an ISMRMRD header."""

import re
import unicodedata
from contextlib import suppress
from datetime import date
from uuid import NAMESPACE_OID, uuid5

from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.uid import MRImageStorage, generate_uid
from pydicom.valuerep import DA, MAX_VALUE_LEN

import zsdugp
from gadget.mrd.header import Header

_PATIENT_POSITIONS = ("HFP", "HFS", "HFDR", "HFDL", "FFP", "FFS", "FFDR", "FFDL")
# The header element of each text attribute.
_TEXT_ELEMENTS = {
    "PatientName": "subjectInformation/patientName",
    "PatientID": "subjectInformation/patientID",
    "StudyID": "studyInformation/studyID",
    "AccessionNumber": "studyInformation/accessionNumber",
    "ReferringPhysicianName": "studyInformation/referringPhysicianName",
    "StudyDescription": "studyInformation/studyDescription",
    "ProtocolName": "measurementInformation/protocolName",
    "Manufacturer": "acquisitionSystemInformation/systemVendor",
    "ManufacturerModelName": "acquisitionSystemInformation/systemModel",
    "InstitutionName": "acquisitionSystemInformation/institutionName",
    "StationName": "acquisitionSystemInformation/stationName",
    "DeviceSerialNumber": "acquisitionSystemInformation/deviceSerialNumber",
    "SequenceName": "measurementInformation/sequenceName",
}


def make_study_dataset(header: Header) -> Dataset:
    """Return the attributes that all images of the scan `header` share. Invalid values are left empty."""

    def get_text(path: str, pattern: str = ".*") -> str:
        words = header.root.findtext(path, "").replace("\\", "/").split()
        value = "".join(character for character in " ".join(words) if unicodedata.category(character) != "Cc")
        return value if re.fullmatch(pattern, value) else ""

    def get_uid(path: str) -> str:
        return get_text(path, r"(?=.{3,64}$)[0-2](\.(0|[1-9][0-9]*))+")

    study = Dataset()
    study.SpecificCharacterSet, study.SOPClassUID, study.Modality = "ISO_IR 192", MRImageStorage, "MR"
    for keyword, path in _TEXT_ELEMENTS.items():
        text, vr = get_text(path), dictionary_VR(keyword)
        setattr(study, keyword, _format_person_name(text) if vr == "PN" else truncate_text(text, MAX_VALUE_LEN[vr]))
    study.PatientBirthDate = get_header_date(header, "subjectInformation/patientBirthdate")
    study.PatientSex = get_text("subjectInformation/patientGender", "[MFO]")
    study.StudyDate = get_header_date(header, "studyInformation/studyDate", "measurementInformation/seriesDate")
    study.StudyTime = get_header_time(header, "studyInformation/studyTime", "measurementInformation/seriesTime")
    frame_uid = get_uid("measurementInformation/frameOfReferenceUID")
    study.StudyInstanceUID = get_uid("studyInformation/studyInstanceUID") or _derive_study_uid(study, header, frame_uid)
    study.FrameOfReferenceUID = frame_uid or generate_uid(None)
    study.PatientPosition = get_text("measurementInformation/patientPosition", "|".join(_PATIENT_POSITIONS))
    study.PositionReferenceIndicator = study.Laterality = study.ScanOptions = study.EchoTrainLength = ""
    study.SoftwareVersions = f"zsdugp {zsdugp.__version__}"
    study.ImageType = ["ORIGINAL", "PRIMARY", "M", "ND"]  # magnitude, with no distortion correction
    if header.field_strength_t:
        study.MagneticFieldStrength = format_decimal(header.field_strength_t)
    if header.frequency_hz:
        study.ImagingFrequency = format_decimal(header.frequency_hz / 1e6)
    study.SamplesPerPixel, study.PhotometricInterpretation, study.PixelRepresentation = 1, "MONOCHROME2", 0
    study.BitsAllocated, study.BitsStored, study.HighBit = 16, 16, 15
    return study


def get_header_date(header: Header, *paths: str) -> DA | None:
    """Return the first valid date among the elements `paths` of `header`."""
    for path in paths:
        with suppress(ValueError):
            if (text := header.root.findtext(path, "").strip()).startswith(("1", "2")):
                return DA(date.fromisoformat(text[:10]))
    return None


def get_header_time(header: Header, *paths: str) -> str:
    """Return the first valid time among the elements `paths` of `header` as HHMMSS, or an empty string."""
    for path in paths:
        if match := re.match(r"\s*([01][0-9]|2[0-3]):([0-5][0-9]):([0-5][0-9])", header.root.findtext(path, "")):
            return "".join(match.groups())
    return ""


def parse_siemens_measurement_id(header: Header) -> tuple[str, str]:
    """Return the study's part of `measurementID` and the measurement number, or empty strings.

    It joins the device's serial number, the study's identifier and that number, as in siemens_to_ismrmrd.
    """
    text = header.root.findtext("measurementInformation/measurementID", "").strip()
    is_siemens = "siemens" in header.root.findtext("acquisitionSystemInformation/systemVendor", "").lower()
    match = re.fullmatch("(.*_([^_]*))_([0-9]+)", text) if is_siemens else None
    if match is None:
        return "", ""
    is_anonymised = not re.search("[1-9]", match[2])
    return "" if is_anonymised else match[1], match[3]


def _derive_study_uid(study: Dataset, header: Header, frame_uid: str) -> str:
    """Return a UID that the scans of one exam share, or a random one if `header` does not identify the exam."""
    has_order = study.PatientID and study.StudyDate and (study.StudyID or study.AccessionNumber)
    if not (exam_id := parse_siemens_measurement_id(header)[0] or frame_uid) and not has_order:
        return generate_uid(None)
    keywords = "PatientName", "PatientID", "PatientBirthDate", "StudyDate", "StudyID", "AccessionNumber"
    name = "\\".join([exam_id, *(str(study.get(keyword)) for keyword in keywords)])
    return f"2.25.{uuid5(NAMESPACE_OID, name).int}"  # DICOM PS3.5, B.2


def format_decimal(value: float) -> str:
    """Return `value` as a decimal string (DS) of at most 16 characters."""
    # `format_number_as_ds` of pydicom 3.0 returns 17 characters for values such as 9.999999999999998.
    return f"{value:.9g}"


def truncate_text(text: str, max_bytes: int) -> str:
    """Return the longest prefix of `text` that takes at most `max_bytes` in UTF-8."""
    return text.encode()[:max_bytes].decode(errors="ignore")


def _format_person_name(name: str) -> str:
    """Truncate to three groups of five components and 64 bytes. pydicom's `PersonName` only validates."""
    return "=".join(truncate_text("^".join(group.split("^")[:5]), 64) for group in name.split("=")[:3])
