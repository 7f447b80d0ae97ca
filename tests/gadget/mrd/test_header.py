"""Parsing of the XML header."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gadget.mrd.header import parse_header
from tests.helpers import make_header_xml
from zsdugp import InputError

XML = make_header_xml((140, 256), (116, 128), fov=(280.5, 600), recon_fov=(232, 300), centre=28, mode="embedded")


def test_encoding_space_is_parsed():
    (space,) = parse_header(XML).spaces
    assert (space.encoded.matrix, space.recon.matrix) == ((1, 140, 256), (1, 116, 128))
    assert space.encoded.fov_mm == (5, 280.5, 600)
    assert (space.centre_line, space.calibration_mode, space.trajectory) == (28, "embedded", "cartesian")


def test_missing_encoded_fov_is_listed_in_repairs():
    assert not any("1 mm" in repair for repair in parse_header(XML).repairs)
    assert b">232<" in XML
    assert not any("1 mm" in repair for repair in parse_header(XML.replace(b">232<", b">0<")).repairs)
    assert any("1 mm" in repair for repair in parse_header(XML.replace(b">280.5<", b">0<")).repairs)


@pytest.mark.parametrize(
    "xml",
    [
        b"\xef\xbb\xbf" + XML,
        b"\n  " + XML + b"\0",
        XML.decode(),
        XML.replace(b"><", b">\r\n\t<"),
        XML.replace(b' xmlns="http://www.ismrm.org/ISMRMRD"', b""),
        XML.replace(b"<y>140<", b"<y> 139.9996 <"),
        XML.replace(b"embedded", b"Embedded"),
        XML.replace(b"<encoding>", b"<!-- note --><unknown>1</unknown><encoding>"),
        XML.replace(b'"1.0"', b'"1.0" encoding="ISO-8859-1"').replace(b"Private", b"M\xfcller"),
    ],
    ids=range(9),
)
def test_formatting_variants_give_equal_headers(xml):
    assert parse_header(xml) == parse_header(XML)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"<y>140<", b"<y>many<", "encodedSpace/matrixSize/y is 'many'"),
        (b"<y>140<", b"<y>-140<", "encodedSpace/matrixSize/y"),
        (b"<y>140<", b"<y>140</y><y>70<", "more than once"),
        (b"<y>140</y>", b"", "no encodedSpace"),
        (b"encoding>", b"other>", "no <encoding>"),
        (b"</ismrmrdHeader>", b"", "not well-formed"),
    ],
)
def test_invalid_header_error_names_the_element(old, new, message):
    with pytest.raises(InputError, match=message):
        parse_header(XML.replace(old, new))


@given(start=st.integers(0, len(XML)), length=st.integers(0, 30), replacement=st.binary(max_size=6))
def test_corrupted_header_is_parsed_or_rejected_without_patient_name(start, length, replacement):
    try:
        assert parse_header(XML[:start] + replacement + XML[start + length :]).spaces
    except InputError as error:
        assert "Private" not in str(error)


def test_header_repr_excludes_patient_name():
    assert b"Private" in XML
    assert "Private" not in repr(parse_header(XML))


def test_sequence_parameters_are_indexed_by_contrast():
    elements = b"<sequenceParameters><TR>9</TR><TE>2</TE><TE>4</TE><TI>soon</TI></sequenceParameters></ismrmrdHeader>"
    sequence = parse_header(XML.replace(b"</ismrmrdHeader>", elements)).sequence
    assert [sequence.get_value("TE", contrast, 3) for contrast in range(3)] == [2, 4, None]
    assert [sequence.get_value(name, 1, 2) for name in ("TR", "TI", "flipAngle_deg")] == [9, None, None]
    assert [sequence.get_common_value(name) for name in ("TR", "TE", "TI")] == [9, 0, 0]
