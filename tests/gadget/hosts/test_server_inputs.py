"""QALAS parameters and saved network weights on the MRD server."""

import numpy as np

import zsdugp
from gadget.assembly.auxiliary_inputs import AuxiliaryInputs
from gadget.sources.b0_maps import B0Array
from tests.distortion_scans import FIELD_HZ, PIXEL_BANDWIDTH_HZ, SHAPE, assert_discs_restored, encode_discs
from tests.epi_scans import EPI_NOISE_STD, make_epi_scan
from tests.helpers import make_acquisitions, make_header_xml
from tests.multiband_scans import (
    collapse_stack,
    make_collapsed_lines,
    make_multiband_header,
    make_references,
    simulate_stack,
)
from tests.qalas_scans import HEADER_WITHOUT_TIMING, make_qalas_acquisitions, reconstruct_maps
from tests.scans import run_pipeline
from tests.streams import encode_request, make_stream_scan, reconstruct_offline, send_request
from zsdugp.simulation.interference import add_sense_channels


def test_scanner_receives_qalas_maps_in_milliseconds(server):
    response = send_request(
        server,
        encode_request(
            HEADER_WITHOUT_TIMING, make_qalas_acquisitions(), method="adaptive", qalas="published", qalasT2PrepMs=109.7
        ),
    )
    assert (len(response.get_series(100)), len(response.get_series(0))) == (5, 5)
    expected = np.rint(reconstruct_maps()[:2]).clip(max=4095)
    np.testing.assert_array_equal([response.get_pixels(index)[0] for index in (1, 2)], expected)


def test_server_returns_every_slice_of_a_multiband_scan(server):
    stack, header = simulate_stack(2), make_multiband_header(2, 2)
    lines = make_references(stack) + make_collapsed_lines(collapse_stack(stack, (0, 1 / 2)))
    response = send_request(server, encode_request(header, lines, pixels="float"))
    expected = [image.data[0, 0] for image in run_pipeline(header, lines, zsdugp.Settings(preset="fast"))]
    assert len(response.get_series(100)) == len(expected) == 2
    np.testing.assert_array_equal(response.get_pixels(), expected)


def test_server_starts_from_saved_prior(start_server):
    (header, lines), settings, priors = make_stream_scan(), zsdugp.Settings(preset="fast"), []
    list(run_pipeline(header, list(lines), zsdugp.Settings(), keep_prior=priors.append))
    expected = run_pipeline(header, list(lines), settings, auxiliary_inputs=AuxiliaryInputs(prior=priors[0]))
    address = start_server(prior=priors[0])
    np.testing.assert_array_equal(
        send_request(address, encode_request(pixels="float")).get_pixels(), [image.data[0, 0] for image in expected]
    )


def test_raw_epi_pixels_equal_recon(server):
    header, acquisitions = make_epi_scan(2, acceleration=2, noise_std=EPI_NOISE_STD, residual_phase=(0.2,))
    response = send_request(server, encode_request(header, acquisitions, method="pocs", pixels="float"))
    np.testing.assert_array_equal(response.get_pixels(), reconstruct_offline(header, acquisitions, method="pocs"))


def test_server_cancels_interference_and_corrects_distortion(start_server):
    address = start_server(b0_map=B0Array(FIELD_HZ), method="zero-fill", pixel_bandwidth_hz=PIXEL_BANDWIDTH_HZ)
    lines = make_acquisitions(add_sense_channels(encode_discs()[None], 0.2, 0.002))
    response = send_request(address, encode_request(make_header_xml(SHAPE), lines, pixels="float"))
    assert_discs_restored(response.get_pixels()[0])
