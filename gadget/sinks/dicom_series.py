"""The attributes by which a DICOM viewer sorts series: number, date, time and pulse sequence."""

import re
from datetime import timedelta

from pydicom import Dataset
from pydicom.valuerep import DA

from gadget.mrd.header import Header
from gadget.sinks.dicom_study import get_header_date, get_header_time, parse_siemens_measurement_id

_DAY_MS = 86_400_000
_FIRST_SERIES_NUMBER = 1001  # above the scanner's series numbers
# ScanningSequence and SequenceVariant (DICOM PS3.3, C.8.3.1) by `sequence_type`, which is free text. The first match
# applies. siemens_to_ismrmrd writes Flash, SSFP, EPI or TurboSpinEcho.
_SEQUENCE_PATTERNS = {
    "epi|echo ?planar": ("EP", "SK"),
    "tse|fse|rare|haste|(turbo|fast) ?spin ?echo": ("SE", "SK"),
    "se|spin ?echo": ("SE", "NONE"),
    "b?ssfp|trufi|(true)?fisp|fiesta": ("GR", "SS"),
    "flash|spgr": ("GR", "SP"),
    "gre|ffe|mp ?rage|gradient ?echo": ("GR", "NONE"),
}


def get_first_series_number(header: Header) -> int:
    """Return a number that follows the order of the scans in a study, with 999 free numbers after it."""
    initial_number = header.root.findtext("measurementInformation/initialSeriesNumber", "").strip()
    for text in (initial_number, parse_siemens_measurement_id(header)[1]):
        if re.fullmatch("[1-9][0-9]{0,5}", text):
            return 1000 * int(text) + 1
    return _FIRST_SERIES_NUMBER


def set_series_attributes(dataset: Dataset, header: Header, time_ms: int) -> None:
    """Add the pulse sequence and the series date and time to `dataset`, which has those of the study.

    The time is that of `header`, or else `time_ms` since midnight (0 for none), or else the study's.
    """
    dataset.ScanningSequence, dataset.SequenceVariant = _classify_sequence(header)
    day = get_header_date(header, "measurementInformation/seriesDate") or dataset.StudyDate
    if not (time := get_header_time(header, "measurementInformation/seriesTime")):
        day, time = _convert_time_stamp(time_ms, day, dataset.StudyTime) or (day, dataset.StudyTime)
    dataset.SeriesDate = dataset.ContentDate = day
    dataset.SeriesTime = dataset.ContentTime = time


def set_acquisition_time(dataset: Dataset, time_ms: int) -> None:
    """Set the acquisition and content time of `dataset` from the time stamp `time_ms`, since midnight."""
    if day_and_time := _convert_time_stamp(time_ms, dataset.SeriesDate, dataset.SeriesTime):
        dataset.AcquisitionDate, dataset.AcquisitionTime = dataset.ContentDate, dataset.ContentTime = day_and_time


def _convert_time_stamp(time_ms: int, start_day: DA | None, start_time: str) -> tuple[DA | None, str] | None:
    """Return the date and time of `time_ms` since midnight, soon after `start_day` and `start_time`, if valid."""
    if not 0 < time_ms < _DAY_MS:
        return None
    hour = time_ms // 3_600_000
    has_passed_midnight = int(start_time[:2] or 0) - hour > 12
    day = DA(start_day + timedelta(has_passed_midnight)) if start_day else None
    return day, f"{hour:02}{time_ms // 60_000 % 60:02}{time_ms % 60_000 / 1e3:06.3f}"


def _classify_sequence(header: Header) -> tuple[str, str]:
    """Return ScanningSequence and SequenceVariant. RM, research mode, stands for an unknown sequence."""
    paths = "sequenceParameters/sequence_type", "measurementInformation/sequenceName"
    names = ["epi"] if header.spaces[0].epi else [header.root.findtext(path, "") for path in paths]
    for name in names:
        words = re.sub("[^a-z]+", " ", name.lower())
        for pattern, attributes in _SEQUENCE_PATTERNS.items():
            if re.search(rf"\b({pattern})\b", words):
                return attributes
    return "RM", "NONE"
