"""The text protocol of a twix measurement: parameters, receive coils and raw data correction factors."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from twixtools.twixprot import parse_buffer

from zsdugp.errors import InputError

# In order of precedence. XA leaves parameters of `Meas` empty that the later ones have.
_BUFFER_NAMES = ("MeasYaps", "Meas", "Config", "Dicom")
_BUFFER_START = re.compile(rb"(\w+)\0(.{4})", re.DOTALL)
# The values of the array `CoilSelects`, which twixtools does not parse. Each run of elements is one coil selection,
# in channel order: { { "name" } { FFT scale } { real part } { imaginary part } }. An empty value is 0.
_COIL_SELECTS = re.compile(r'<ParamArray\."CoilSelects">.*?FactorIm">(.*?)<Param', re.DOTALL)
_NUMBER = r"\{\s*([-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?)?\s*\}\s*"
_COIL_ELEMENT = rf'\{{\s*\{{\s*"[^"]*"\s*\}}\s*\{{[^{{}}]*\}}\s*{_NUMBER}{_NUMBER}\}}\s*'


@dataclass(frozen=True, repr=False)
class Protocol:
    """A `path` names a parameter as the protocol does, with dots before list indices too: `alTE.0`."""

    buffers: list[Any]  # nested dictionaries and lists
    meas_text: str

    def get_value(self, path: str) -> Any:
        """Return the first value at `path` that is not empty, or None."""
        for value in self.buffers:
            try:
                for key in path.split("."):
                    value = value[int(key) if key.isdigit() else key]
            except (LookupError, TypeError):
                continue
            if value not in ("", [], {}):
                return value
        return None

    def get_number(self, path: str) -> float:
        """Return the number at `path`, or 0, which the protocol omits."""
        value = self.get_value(path)
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else 0

    def get_count(self, path: str) -> int:
        """Return the integer at `path`, or 1 if it is absent or lower."""
        return max(1, round(self.get_number(path)))

    def get_text(self, path: str) -> str:
        """Return the printable characters at `path`. twixtools turns text that consists of digits into a float."""
        value = self.get_value(path) or ""
        return "".join(filter(str.isprintable, f"{value:.0f}" if isinstance(value, float) else str(value)))

    @property
    def name(self) -> str:
        """The protocol's name. VB stores it as UTF-7 in `MeasYaps`, and so that buffer comes last."""
        return Protocol(self.buffers[::-1], "").get_text("tProtocolName")

    def has_sequence(self, name: str) -> bool:
        """Return whether the sequence's file name contains `name`, which is in lower case."""
        return name in self.get_text("tSequenceFileName").lower()

    @cached_property
    def coil_names(self) -> list[str]:
        """The receive elements of the first coil selection, in channel order."""
        path = "asCoilSelectMeas.0.asList"  # VB
        path = path if self.get_value(path) else "sCoilSelectMeas.aRxCoilSelectData.0.asList"
        elements: list[str] = []
        while self.get_value(element := f"{path}.{len(elements)}"):
            elements.append(element)
        elements.sort(key=lambda each: [self.get_number(f"{each}.l{name}ChannelConnected") for name in ("ADC", "Rx")])
        return [
            ":".join(self.get_text(f"{element}.sCoilElementID.{name}") for name in ("tCoilID", "lCoilCopy", "tElement"))
            for element in elements
            if self.get_number(f"{element}.lElementSelected")
        ]

    @cached_property
    def _correction_factors(self) -> list[np.ndarray]:
        values = match[1] if (match := _COIL_SELECTS.search(self.meas_text)) else ""
        selections = (re.findall(_COIL_ELEMENT, run[0]) for run in re.finditer(f"(?:{_COIL_ELEMENT})+", values))
        return [
            np.array([complex(float(real or 0), float(imag or 0)) for real, imag in elements], np.complex64)
            for elements in selections
        ]

    def get_correction_factors(self, coil_select: int, coil_count: int) -> np.ndarray:
        """Return the raw data correction factors (coil,) of the selection `coil_select`, or raise `InputError`."""
        for factors in self._correction_factors[coil_select : coil_select + 1]:
            if len(factors) == coil_count and factors.all():
                return factors
        raise InputError(
            f"lines are flagged for raw data correction, but the protocol's CoilSelects has no factors for their "
            f"{coil_count} channels; export the measurement again, with its complete protocol"
        )


def parse_protocol(data: bytes) -> Protocol:
    """Parse the protocol `data`: its length, a count, and that many buffers, each after its name and length."""
    texts: dict[str, str] = {}
    offset = 8
    while len(texts) < int.from_bytes(data[4:8], "little") and (match := _BUFFER_START.match(data, offset)):
        offset = match.end() + int.from_bytes(match[2], "little")
        texts[match[1].decode()] = _decode_text(data[match.end() : offset])
    if "MeasYaps" in texts:
        with suppress(AttributeError, LookupError, TypeError):  # twixtools raises these for a malformed name
            return Protocol([parse_buffer(texts.get(name, "")) for name in _BUFFER_NAMES], texts.get("Meas", ""))
    raise InputError("it is damaged: a measurement's protocol is unreadable; export it from the scanner again")


def _decode_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin1")
