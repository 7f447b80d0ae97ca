"""QALAS timing parameters from the header."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

import zsdugp
from gadget.mrd.builders import make_header
from gadget.mrd.header import parse_header
from gadget.mrd.qalas_timing import apply_header_timing
from tests.qalas_scans import HEADER, SETTINGS, SHAPE
from zsdugp.config.qalas_protocol import PUBLISHED_PROTOCOL


def test_timing_precedence_is_settings_then_header_then_published():
    timing = b"<sequenceParameters><TR>5.8</TR><flipAngle_deg>5</flipAngle_deg></sequenceParameters></ismrmrdHeader>"
    header = make_header((1, *SHAPE), (4, 4, 4), parameters={"qalasEchoes": 100.0, "QALAS_GAP_MS": 880})
    header = parse_header(header.replace(b"</ismrmrdHeader>", timing))
    protocol = apply_header_timing(zsdugp.Settings(qalas="published", qalas_gap_ms=890), header).qalas_protocol
    assert vars(protocol) == vars(PUBLISHED_PROTOCOL) | {"flip_deg": 5, "echoes": 100, "gap_ms": 890}
    assert apply_header_timing(zsdugp.Settings(qalas="off"), header).qalas_protocol is None


@given(name=st.sampled_from(list(vars(PUBLISHED_PROTOCOL))), value=st.text(max_size=8) | st.floats().map(str))
def test_header_timing_value_is_used_unchanged_or_refused(name, value):
    header = parse_header(HEADER)
    header = replace(header, user_parameters=tuple((dict(header.user_parameters) | {f"qalas_{name}": value}).items()))
    try:
        assert getattr(apply_header_timing(SETTINGS, header).qalas_protocol, name) == float(value)
    except zsdugp.ZsdugpError as error:
        assert "qalas_" in str(error)
