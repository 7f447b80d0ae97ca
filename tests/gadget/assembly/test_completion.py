"""Prediction of the readout that completes a slice."""

import ismrmrd
import numpy as np
import pytest

from gadget.assembly.completion import CompletionPredictor
from gadget.mrd.header import parse_header
from tests.helpers import make_acquisition, make_header_xml

LAST_IN_SLICE = ismrmrd.ACQ_LAST_IN_SLICE


def get_completion_indices(limits, order, extra=""):
    """Return the indices in `order`, a list of (line, fields), at which a slice is predicted to be complete."""
    ranges = "".join(f"<{name}><minimum>0</minimum><maximum>{last}</maximum></{name}>" for name, last in limits.items())
    xml = make_header_xml((16, 16), extra=extra).replace(b"<encodingLimits>", b"<encodingLimits>" + ranges.encode())
    completion, samples = CompletionPredictor(parse_header(xml)), np.ones((1, 16))
    return [
        index
        for index, (line, fields) in enumerate(order)
        if completion.add_readout(make_acquisition(samples, line, **fields))
    ]


def make_line_order(count=12, is_flagged=True, **fields):
    return [(line, fields | {"flags": [LAST_IN_SLICE] * (is_flagged and line == count - 1)}) for line in range(count)]


@pytest.mark.parametrize(
    ("limits", "order", "expected"),
    [
        ({}, make_line_order() + make_line_order(slice=1), [11, 23]),
        ({"kspace_encoding_step_1": 15}, make_line_order(), [11]),
        (
            {"kspace_encoding_step_1": 11},
            make_line_order(is_flagged=False) + make_line_order(is_flagged=False, slice=1),
            [12],
        ),
        ({}, make_line_order(is_flagged=False) + make_line_order(is_flagged=False, slice=1), []),
        ({"kspace_encoding_step_1": 11}, [(line, {"flags": [LAST_IN_SLICE]}) for line in range(12)], [11]),
        ({"kspace_encoding_step_1": 11}, [(line, {"slice": n}) for line in range(12) for n in (0, 1)], [23]),
        ({"average": 1}, make_line_order() + make_line_order(average=1), [23]),
        ({"contrast": 1}, make_line_order() + make_line_order(contrast=1), [23]),
        ({"kspace_encoding_step_2": 7}, make_line_order(), []),
        ({"kspace_encoding_step_1": 15}, make_line_order()[5:], []),
        ({}, make_line_order()[1::2], []),
    ],
    ids=[
        "flags",
        "loose limits",
        "no flags",
        "no hint",
        "always flagged",
        "interleaved",
        "averages",
        "echoes",
        "3D",
        "first centric shot",
        "first interleaved shot",
    ],
)
def test_slice_completion_is_predicted_from_flags_and_limits(limits, order, expected):
    assert get_completion_indices(limits, order) == expected
