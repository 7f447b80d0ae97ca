"""Multiband raw data: slice groups, CAIPI conventions and refusals."""

import numpy as np
import pytest

import gadget
import zsdugp
from gadget.assembly.sorting import sort_frames
from gadget.assembly.summary import describe_series
from gadget.config import ScanSettings
from gadget.mrd.header import parse_header
from gadget.preprocessing.chain import preprocess_acquisitions
from gadget.sinks.hdf5 import write_scan
from gadget.sources.simulated_epi import EpiProtocol, simulate_epi_acquisitions, simulate_epi_header
from tests.helpers import nrmse, read_pixels, rss
from tests.multiband_scans import (
    LINE_OFFSETS,
    NOISE_STD,
    SHAPE,
    SPACING_MM,
    collapse_stack,
    make_collapsed_lines,
    make_multiband_header,
    make_references,
    shift_slices,
    simulate_stack,
)
from tests.scans import ZERO_FILL, make_scan_header, run_pipeline

SENSE = zsdugp.Settings(method="sense", preset="fast")
STACK, HEADER = simulate_stack(4), make_multiband_header(2, 4)


def assert_slices_recovered(xml, acquisitions, stack=STACK, counters=None, tolerance=0.06):
    images = list(run_pipeline(xml, iter(acquisitions), SENSE))
    assert [image.slice for image in images] == list(counters or range(len(stack)))
    assert [image.position[2] for image in images] == [SPACING_MM * index for index in range(len(stack))]
    assert max(nrmse(image.data[0, 0], rss(kspace)) for image, kspace in zip(images, stack, strict=True)) < tolerance


@pytest.mark.parametrize(
    ("shifts", "is_reference_shifted"),
    [((0, 0), False), ((0, -1 / 4), False), ((1 / 3, 0), True), ((0, 1 / 3, 2 / 3), True), ((1 / 4, 0, -1 / 4), False)],
)
def test_shifts_are_determined_from_the_data(shifts, is_reference_shifted):
    stack = simulate_stack(2 * len(shifts))
    references = make_references(shift_slices(stack, np.repeat(shifts, 2) * is_reference_shifted))
    acquisitions = references + make_collapsed_lines(collapse_stack(stack, shifts))
    assert_slices_recovered(make_multiband_header(len(shifts), len(stack)), acquisitions, stack)


def test_blip_phase_of_off_centre_groups_is_removed():
    blip_phases = np.exp(1j * np.outer([0.7, 1.9], LINE_OFFSETS % 3))[:, None, :, None]
    groups = collapse_stack(STACK, (0, 1 / 3)) * blip_phases
    assert_slices_recovered(HEADER, make_references(STACK) + make_collapsed_lines(groups))


@pytest.mark.parametrize(("group_counters", "offset_mm"), [((0, 1), 10), ((0, 1), 20), ((3, 2), 10)])
def test_groups_are_identified_by_counter_or_position(group_counters, offset_mm):
    counters = (1, 0, 3, 2)
    lines = make_collapsed_lines(collapse_stack(STACK, (0, 1 / 2)), counters=group_counters, offset_mm=offset_mm)
    assert_slices_recovered(HEADER, lines + make_references(STACK, counters=counters), counters=counters)


def test_accelerated_scan_uses_acs_of_another_contrast():
    lines, shifts = range(0, SHAPE[0], 2), (0, 1 / 4)
    acquisitions = make_references(simulate_stack(4, contrast_exponent=0.4), is_marked=False)
    acquisitions += make_references(shift_slices(STACK, np.repeat(shifts, 2)), lines)
    acquisitions += make_collapsed_lines(collapse_stack(STACK, shifts), lines)
    assert_slices_recovered(HEADER, acquisitions, tolerance=0.1)


def test_reference_in_calibration_encoding_is_used():
    xml, other = make_multiband_header(2, 4, calibration_encoding=1), make_scan_header(SHAPE)
    xml = xml.replace(b"</encoding>", b"</encoding>" + other[other.index(b"<encoding>") : other.index(b"</ismrmrdH")])
    references = make_references(STACK, user=(0,) * 8, encoding_space_ref=1)
    assert_slices_recovered(xml, references + make_collapsed_lines(collapse_stack(STACK, (0, 1 / 2))))


def test_series_streams_images_and_previews_of_every_slice():
    groups, acquisitions, previews = collapse_stack(STACK, (0, 1 / 2)), make_references(STACK), []
    for repetition in range(2):
        acquisitions += make_collapsed_lines(groups * (1 + repetition), range(12, SHAPE[0]), repetition=repetition)
    images = list(run_pipeline(HEADER, iter(acquisitions), SENSE, send_preview=previews.append))
    expected = [(repetition, index) for repetition in range(2) for index in range(4)]
    assert [(image.repetition, image.slice) for image in images] == expected
    assert sorted((image.repetition, image.slice) for image in previews) == expected
    assert max(nrmse(image.data[0, 0], (1 + image.repetition) * rss(STACK[image.slice])) for image in images) < 0.15


def test_raw_epi_is_separated():
    protocol, shifts = EpiProtocol(acquired_fraction=1, noise_std=NOISE_STD), (0, 1 / 2)
    references = list(simulate_epi_acquisitions(shift_slices(STACK, np.repeat(shifts, 2))[None], protocol))
    for readout in references:
        readout.idx.user[0], readout.position[2] = 1, SPACING_MM * readout.idx.slice
    lines = list(simulate_epi_acquisitions(collapse_stack(STACK, shifts)[None], protocol, seed=1))
    xml = make_multiband_header(2, 4, xml=simulate_epi_header((1, *STACK.shape), protocol))
    assert_slices_recovered(xml, references + lines)


def test_summary_counts_all_slices_and_states_the_shifts():
    acquisitions = make_references(STACK) + make_collapsed_lines(collapse_stack(STACK, (0, 1 / 3)))
    header, settings = parse_header(HEADER), ScanSettings()
    frames = sort_frames(header, preprocess_acquisitions(HEADER, acquisitions, settings))
    (series,) = describe_series(header, frames, settings)
    assert series["n_slices"] == 4
    assert "multiband 2, with CAIPI shifts of 0, 0.333 FOV" in series["calibration"]


@pytest.mark.parametrize(
    ("references", "shift", "message"),
    [
        ([], 1 / 2, r"has 0 reference slices.*idx\.user\[0\] = 1"),
        (make_references(STACK[:2], is_marked=False), 1 / 2, "has 2 reference slices"),
        (make_references(STACK, range(0, SHAPE[0], 2)), 1 / 2, "has 0 reference slices"),
        (make_references(STACK[:, ::-1]), 1 / 2, "do not match"),
        (make_references(STACK), 0.45, "do not match"),
    ],
    ids=["missing", "collapsed", "undersampled", "other_coils", "unknown_shift"],
)
def test_scan_without_matching_reference_is_rejected(references, shift, message):
    acquisitions = references + make_collapsed_lines(collapse_stack(STACK, (0, shift)))
    with pytest.raises(zsdugp.InputError, match=message):
        next(run_pipeline(HEADER, iter(acquisitions), SENSE))


@pytest.mark.parametrize("first_repetition", [0, 1])
def test_undeclared_scan_with_unmarked_reference_is_rejected_before_a_collapsed_image(first_repetition):
    acquisitions, groups = make_references(STACK, range(SHAPE[0]), user=(0,) * 8), collapse_stack(STACK, (0, 1 / 2))
    for repetition in range(first_repetition, 3):
        acquisitions += make_collapsed_lines(groups, repetition=repetition)
    images = []
    with pytest.raises(zsdugp.InputError, match="multiband"):
        images.extend(run_pipeline(make_scan_header(SHAPE), iter(acquisitions), ZERO_FILL))
    assert all(nrmse(image.data[0, 0], rss(STACK[image.slice])) < 0.05 for image in images)


def test_truncated_repetition_of_another_contrast_is_not_multiband():
    acquisitions = make_collapsed_lines(STACK) + make_collapsed_lines(simulate_stack(4, 3)[:2], repetition=1)
    assert len(list(run_pipeline(make_scan_header(SHAPE), iter(acquisitions), ZERO_FILL))) == 6


def test_python_calls_and_command_agree(tmp_path, cli):
    acquisitions = make_references(STACK) + make_collapsed_lines(collapse_stack(STACK, (0, 1 / 2)))
    write_scan(path := tmp_path / "scan.h5", HEADER, acquisitions)
    options = "--method", "sense", "--preset", "fast", "--extra-series", "conventional", "--quiet"
    assert cli("recon", path, "-o", tmp_path / "images.h5", *options)[0] == 0
    frame = gadget.read_kspace(path)[1]
    image = zsdugp.reconstruct(
        frame.kspace, frame.mask, frame.calibration, settings=SENSE, caipi_shifts=frame.caipi_shifts
    ).image
    np.testing.assert_allclose(abs(image[0]), read_pixels(tmp_path / "images.h5")[[1, 3]], atol=1e-3)
    np.testing.assert_allclose(frame.affine[2], [0, 0, 2 * SPACING_MM, SPACING_MM])
