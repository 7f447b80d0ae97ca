"""Diffusion weightings from the header and from Siemens' b-matrix."""

import numpy as np
import pytest

from gadget.mrd.builders import make_header, make_readout
from gadget.mrd.diffusion import decode_b_matrix
from gadget.mrd.header import parse_header
from tests.diffusion_scans import encode_b_matrix, format_diffusion
from zsdugp import InputError

WEIGHTINGS = [(0, (1, 0, 0)), (700, (0, -3, 4))]


def parse_scheme(sequence_xml="", vendor=""):
    xml = make_header((1, 8, 8), (5, 80, 80)).decode()
    xml = xml.replace("</encoding>", f"</encoding><sequenceParameters>{sequence_xml}</sequenceParameters>")
    return parse_header(xml.replace("<relative", f"<systemVendor>{vendor}</systemVendor><relative", 1)).diffusion


@pytest.mark.parametrize("counter", ["average", "contrast", "phase", "repetition", "set", "segment", "user_3"])
def test_header_weighting_follows_counter(counter):
    scheme, readout = parse_scheme(format_diffusion(WEIGHTINGS, counter)), make_readout(np.ones((1, 8)))
    assert scheme.get_weighting(readout) == (0, (0, 0, 0))
    if counter == "user_3":
        readout.idx.user[3] = 1
    else:
        setattr(readout.idx, counter, 1)
    assert scheme.get_weighting(readout) == (700, (0, -0.6, 0.8))


def test_invalid_description_is_rejected():
    readout = make_readout(np.ones((1, 8)))
    readout.idx.set = 2
    with pytest.raises(InputError, match="set counter is 2, but the header lists 2"):
        parse_scheme(format_diffusion(WEIGHTINGS, "set")).get_weighting(readout)
    with pytest.raises(InputError, match="diffusionDimension is 'slice'"):
        parse_scheme(format_diffusion(WEIGHTINGS, "slice"))
    with pytest.raises(InputError, match="invalid bvalue"):
        parse_scheme(format_diffusion([("high", (1, 0, 0))]))


@pytest.mark.parametrize("b_value", [1000, 30000])
@pytest.mark.parametrize("direction", [(2, 3, 6), (-3, 6, 2), (2, -3, -6), (0, -7, 0)])
def test_b_matrix_gives_signed_direction(b_value, direction):
    direction = np.divide(direction, 7)
    weighting = decode_b_matrix(encode_b_matrix(b_value, direction))
    assert weighting.b_value == b_value
    np.testing.assert_allclose(weighting.direction, direction, atol=2e-3)


def test_b_matrix_needs_siemens_header_and_consistent_parameters():
    readout = make_readout(np.ones((1, 8)))
    assert parse_scheme(vendor="SIEMENS").get_weighting(readout) is None
    readout.user_int[:7] = encode_b_matrix(0, (1, 0, 0))
    assert parse_scheme(vendor="SIEMENS").get_weighting(readout) == (0, (0, 0, 0))
    assert parse_scheme(vendor="GE").get_weighting(readout) is None
    assert decode_b_matrix((0, 0, 0, 0, 0, 0, 17000)) is None
