"""The axis conventions of the MaRGE console (https://github.com/josalggui/MaRGE), shared by its three file formats.

MaRGE lists matrices as (read, phase, slice), and lengths along the scanner's (x, y, z). Its `axesOrientation` names
the scanner's axis for each of read, phase and slice. Partial Fourier skips the last partitions.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from gadget.mrd.builders import DIRECTION_FIELDS
from zsdugp.errors import InputError


def parse_axes(values: Iterable[Any]) -> list[int]:
    """Return the `values` of `axesOrientation` as a validated permutation of 0, 1 and 2."""
    names = [str(value).strip().removesuffix(".0") for value in values]
    if sorted(names) != ["0", "1", "2"]:
        raise InputError("its axesOrientation is not a permutation of 0, 1 and 2; save the scan from MaRGE again")
    return [int(name) for name in names]


def make_direction_fields(axes: Sequence[int], is_readout_reversed: bool) -> dict[str, tuple[float, ...]]:
    """Return a readout's unit vectors for `axes`. `is_readout_reversed` (`rd_direction` of -1) negates `read_dir`."""
    signs = -1 if is_readout_reversed else 1, 1, 1
    vectors = (tuple(sign * (index == axis) for index in range(3)) for sign, axis in zip(signs, axes, strict=True))
    return dict(zip(DIRECTION_FIELDS, vectors, strict=True))
