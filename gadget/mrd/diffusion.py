"""The diffusion weighting of a readout, from the header's list or from the b-matrix that Siemens stores in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from ismrmrd import Acquisition

from zsdugp.errors import InputError

_COUNTERS = ("average", "contrast", "phase", "repetition", "set", "segment", *(f"user_{index}" for index in range(8)))
# Siemens stores xx, yy, zz, xy, xz, yz and the nominal b-value as uint16 with this offset, in s/mm^2. The signs of the
# diagonal are those of the gradient. See https://github.com/lukeje/correctBmatrixOverflow.
_B_MATRIX_OFFSET = 16384
# The imaging gradients add to the trace. A larger deviation from the nominal b-value means other ICE parameters.
_MAX_TRACE_ERROR_FRACTION, _MAX_TRACE_ERROR = 0.25, 100


class DiffusionWeighting(NamedTuple):
    b_value: float  # in s/mm^2
    direction: tuple[float, ...]  # a unit vector in LPS, or zeros for b = 0 and for isotropic weighting


@dataclass(frozen=True)
class DiffusionScheme:
    """`Header.diffusion`. It has no weightings unless the header lists them."""

    weightings: tuple[DiffusionWeighting, ...] = ()
    counter: str = ""  # `diffusionDimension`, which indexes `weightings`; empty where there are under two
    reads_b_matrix: bool = False  # whether `user_int` can hold Siemens' b-matrix

    def get_index(self, readout: Acquisition) -> int:
        """Return the value of `counter` in `readout`, or 0 if there is no such counter."""
        name, _, user_index = self.counter.partition("_")
        if user_index:
            return readout.idx.user[int(user_index)]
        return getattr(readout.idx, name) if name else 0

    def get_weighting(self, readout: Acquisition) -> DiffusionWeighting | None:
        """Return the weighting of the image line `readout`, or None if this is not a diffusion scan."""
        if not self.weightings:
            return decode_b_matrix(tuple(readout.user_int[:7])) if self.reads_b_matrix else None
        if (index := self.get_index(readout)) >= len(self.weightings):
            raise InputError(
                f"a readout's {self.counter} counter is {index}, but the header lists {len(self.weightings)} diffusion "
                "weightings; list one for each value from 0, or correct diffusionDimension"
            )
        return self.weightings[index]


def parse_diffusion(root: Element, reads_b_matrix: bool) -> DiffusionScheme:
    """Return the scheme of the header `root`. Without a `diffusionDimension`, repetitions index the weightings."""
    weightings = tuple(map(_parse_weighting, root.findall("sequenceParameters/diffusion")))
    if len(weightings) < 2:
        return DiffusionScheme(weightings, "", reads_b_matrix)
    counter = root.findtext("sequenceParameters/diffusionDimension", "").strip().lower() or "repetition"
    if counter not in _COUNTERS:
        raise InputError(f"the header's diffusionDimension is {counter[:20]!r}; write one of {', '.join(_COUNTERS)}")
    return DiffusionScheme(weightings, counter, reads_b_matrix)


def _parse_weighting(element: Element) -> DiffusionWeighting:
    paths = "bvalue", "gradientDirection/rl", "gradientDirection/ap", "gradientDirection/fh"
    try:
        b_value, *vector = (float(element.findtext(path) or 0) for path in paths)
    except ValueError:
        b_value, vector = math.nan, []
    if not (b_value >= 0 and np.isfinite([b_value, *vector]).all()):
        raise InputError("a <diffusion> element has an invalid bvalue or gradientDirection; write finite numbers")
    return _make_weighting(b_value, vector)


def _make_weighting(b_value: float, vector: Sequence[float]) -> DiffusionWeighting:
    length = math.hypot(*vector) if b_value else 0
    return DiffusionWeighting(float(b_value), tuple(value / length if length else 0.0 for value in vector))


@lru_cache(maxsize=64)
def decode_b_matrix(parameters: tuple[int, ...]) -> DiffusionWeighting | None:
    """Return the nominal b-value and the direction in seven ICE `parameters`, or None if they are not a b-matrix."""
    *diagonal, xy, xz, yz, b_value = (value - _B_MATRIX_OFFSET for value in parameters)
    if b_value < 0:
        return None
    # An element below -16384 wraps around in uint16.
    candidates = np.array(list(product(*((value, value - 2**16) for value in diagonal))))
    errors = abs(abs(candidates).sum(1) - b_value)
    if errors.min() > _MAX_TRACE_ERROR_FRACTION * b_value + _MAX_TRACE_ERROR:
        return None
    signed_diagonal = candidates[errors.argmin()]
    xx, yy, zz = abs(signed_diagonal)
    vector = np.linalg.eigh([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])[1][:, -1]
    return _make_weighting(b_value, (vector if vector @ signed_diagonal >= 0 else -vector).tolist())
