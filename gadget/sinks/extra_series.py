"""The pixel types and labels of the series that the setting `extra_series` names."""

from dataclasses import dataclass

CONVENTIONAL_METHOD = "pocs"


@dataclass(frozen=True)
class ExtraSeries:
    is_derived: bool = True  # otherwise it is a reconstruction of its own
    is_signed: bool = False  # its values and its window are centred on 0
    supports_complex: bool = False  # otherwise it stays real if the images are complex
    unit: str = ""  # the UCUM code; empty for the input's units, which the intensity correction scales
    dicom_type: tuple[str, ...] = ("OTHER",)  # `ImageType`, from value 3 on (DICOM PS3.3, C.8.3.1.1.1)


# In the order of their series indices.
EXTRA_SERIES = {
    "conventional": ExtraSeries(is_derived=False, supports_complex=True),
    "noise": ExtraSeries(dicom_type=("OTHER", "NOISE")),
    "phase": ExtraSeries(is_signed=True, unit="rad", dicom_type=("PHASE MAP", "P", "PHASE")),
    "difference": ExtraSeries(is_signed=True, supports_complex=True, dicom_type=("MODULUS SUBTRACT",)),
}
