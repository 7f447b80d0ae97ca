"""The values of the header's `sequenceParameters`, such as TE and TR."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class SequenceParameters:
    values: Mapping[str, list[float | None]]  # by element name; None for text that is not a number
    first_contrast: int  # this and the count are from the encoding limits
    contrast_count: int

    def get_value(self, name: str, contrast: int, contrast_count: int) -> float | None:
        """Return the parameter `name` for the counter `contrast` of `contrast_count`, or None if it is unknown.

        The header lists one value, or one per contrast, counted from its first stated contrast or from 0.
        """
        values = self.values.get(name, [])
        if name == "TI" and len(values) not in (1, contrast_count):
            return None  # inversion times can also belong to sets or repetitions
        first_contrast = self.first_contrast if len(values) == self.contrast_count else 0
        index = contrast - first_contrast if len(values) > 1 else 0
        value = values[index] if 0 <= index < len(values) else None
        return value if value and 0 < value < math.inf else None

    def get_common_value(self, name: str) -> float:
        """Return the value that all elements `name` have, or 0 if there is none."""
        values = set(self.values.get(name, []))
        return (values.pop() or 0) if len(values) == 1 else 0
