"""Each acquired sample has its correct position and mask entry, in any storage order."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gadget.assembly.assembler import assemble_frame
from gadget.assembly.placement import compute_sampling_mask
from gadget.assembly.sorting import sort_frames
from gadget.mrd.builders import make_header
from gadget.mrd.header import parse_header
from tests.gadget.assembly.helpers import RANDOM_KSPACE, assemble_scan, assert_placed
from tests.helpers import make_acquisition, make_acquisitions, make_header_xml, make_random_complex, nrmse
from tests.scans import (
    GROUND_TRUTH,
    KSPACE,
    REVERSE,
    SHAPE,
    ZERO_FILL,
    assert_images_close,
    make_partial_fourier_scan,
    make_scan_header,
    make_volume_acquisitions,
    reconstruct_images,
    reconstruct_magnitude,
)


@given(
    shape=st.tuples(st.integers(8, 21), st.integers(8, 21)),
    coil_count=st.integers(1, 3),
    counter_offset=st.integers(0, 40),
    skipped_count=st.integers(0, 3),
    discard_counts=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    average_count=st.integers(1, 3),
    random=st.randoms(use_true_random=False),
)
def test_shuffled_readouts_are_placed_by_their_counters(
    shape, coil_count, counter_offset, skipped_count, discard_counts, average_count, random
):
    kspace, lines = make_random_complex(coil_count, *shape), random.sample(range(shape[0]), shape[0] // 2)
    fields = {"discard_pre": discard_counts[0], "discard_post": discard_counts[1]}
    fields["center_sample"] = shape[1] // 2 - skipped_count + discard_counts[0]
    padded, acquisitions = np.pad(kspace[..., skipped_count:], ((0, 0), (0, 0), discard_counts), "edge"), []
    for line, average in product(lines, range(average_count)):
        samples = padded[:, line] + average - (average_count - 1) / 2
        acquisitions.append(make_acquisition(samples, line + counter_offset, average=average, **fields))
    random.shuffle(acquisitions)
    (assembled,) = assemble_scan(make_header_xml(shape, centre=shape[0] // 2 + counter_offset), acquisitions)
    expected = np.zeros_like(kspace)
    expected[:, lines, skipped_count:] = kspace[:, lines, skipped_count:]
    assert_placed(assembled, expected)


@given(shape=st.tuples(st.integers(4, 9), st.integers(8, 13), st.integers(8, 11)), seed=st.integers(0, 99))
def test_shuffled_lines_are_placed_in_their_partitions(shape, seed):
    random, kspace = np.random.default_rng(seed), make_random_complex(2, *shape)
    is_acquired = random.random(shape[:2]) < 0.8
    lines, header = make_volume_acquisitions(kspace, is_acquired), parse_header(make_header(shape, shape))
    (frame,) = sort_frames(header, [lines[index] for index in random.permutation(len(lines))])
    actual, _ = assemble_frame(frame, header, ZERO_FILL).lines.to_dense(shape)
    np.testing.assert_allclose(actual[0], kspace * is_acquired[..., None], atol=1e-5)


def test_zero_samples_are_excluded_from_mask():
    kspace = RANDOM_KSPACE.copy()
    kspace[:, :5] = kspace[..., :3] = 0
    assert_placed(assemble_scan(make_header_xml((24, 16)), make_acquisitions(kspace))[0], kspace)


def test_zero_lines_count_as_skipped():
    """Reported in gadgetron#529."""
    lines = make_acquisitions(KSPACE * (np.arange(64) >= 20)[:, None])
    assert_images_close(reconstruct_magnitude(make_scan_header(), lines), tolerance=1e-6)


def test_lines_outside_matrix_are_discarded_and_counted():
    (assembled,) = assemble_scan(make_header_xml((22, 16), centre=12), make_acquisitions(RANDOM_KSPACE))
    assert_placed(assembled, RANDOM_KSPACE[:, 1:23])
    assert "2 lines" in assembled.repairs[0]


def test_echo_trains_may_exceed_matrix(caplog):
    """Reported in mrpro#217."""
    lines = make_acquisitions(np.pad(KSPACE, ((0, 0), (0, 4), (0, 0)), "edge"), range(20, 68))
    assert_images_close(reconstruct_magnitude(make_scan_header(), lines), tolerance=1e-6)
    assert "4 lines" in caplog.text


@pytest.mark.parametrize("lines", [range(20, 64), range(45)])
@pytest.mark.parametrize("samples", [slice(None), slice(14, None), slice(43)])
def test_partial_fourier_on_either_side_of_each_axis_improves_on_zero_filling(lines, samples):
    """Reported in siemens_to_ismrmrd#1."""
    scan = make_acquisitions(KSPACE[..., samples], lines, center_sample=28 - (samples.start or 0))
    zero_filled = reconstruct_magnitude(make_scan_header(), scan, settings=ZERO_FILL)
    assert nrmse(reconstruct_magnitude(make_scan_header(), scan), GROUND_TRUTH) < 0.85 * nrmse(
        zero_filled, GROUND_TRUTH
    )


@pytest.mark.parametrize(("skipped_count", "centre"), [(0, 8), (0, 7), (4, 4), (4, 7)])
def test_reversed_echo_centre_may_count_from_either_end(skipped_count, centre):
    kspace = RANDOM_KSPACE.copy()
    kspace[:, 12, 8], kspace[..., :skipped_count] = 50, 0
    reversed_kspace = kspace[..., skipped_count:][..., ::-1]
    backward = make_acquisitions(reversed_kspace, flags=REVERSE, center_sample=centre, contrast=1)
    (assembled,) = assemble_scan(make_header_xml((24, 16)), make_acquisitions(kspace) + backward)
    assert_placed(assembled, kspace, contrast=1)


@pytest.mark.parametrize("centre", [41 - 28, 28])
def test_bipolar_asymmetric_echoes_match_ground_truth(centre):
    """Reported in gadgetron#1199."""
    lines = make_acquisitions(KSPACE[..., 14:], center_sample=14)
    lines += make_acquisitions(KSPACE[..., 41::-1], center_sample=centre, contrast=1, flags=REVERSE)
    first, second = abs(reconstruct_images(make_scan_header(), lines)[:, 0])
    assert max(nrmse(first, GROUND_TRUTH), nrmse(second, GROUND_TRUTH)) < 0.06


@pytest.mark.parametrize(("vendor", "stored_centre"), [("SIEMENS", 27), ("", 27), ("", 28)])
def test_reversed_echoes_have_no_phase_ramp(vendor, stored_centre):
    """Reported in mrpro#832."""
    backward = np.roll(KSPACE[..., ::-1], stored_centre - 27, -1)
    lines = make_partial_fourier_scan() + make_partial_fourier_scan(backward, contrast=1, flags=REVERSE)
    first, second = reconstruct_images(make_scan_header(vendor=vendor), lines)[:, 0]
    assert nrmse(second, first) < 0.03


@pytest.mark.parametrize("is_scattered", [False, True])
@pytest.mark.parametrize("discard_count", [0, 3])
def test_sampling_mask_matches_assembled_mask_of_bipolar_echoes(is_scattered, discard_count):
    is_acquired = (np.arange(56) >= 14) & ((np.indices(SHAPE).sum(0) % 2 == 0) | (not is_scattered))
    kspace = np.pad(np.roll(KSPACE, -2, -1) * is_acquired, ((0,), (0,), (discard_count,)))
    fields = {"discard_pre": discard_count, "discard_post": discard_count}
    lines = make_partial_fourier_scan(kspace, **fields)
    lines += make_partial_fourier_scan(kspace[..., ::-1], contrast=1, flags=REVERSE, **fields)
    (assembled,) = assemble_scan(make_scan_header(), lines)
    for readouts, expected in zip(assembled.frame.contrasts, assembled.mask.numpy(), strict=True):
        mask = compute_sampling_mask(assembled.frame, readouts, ZERO_FILL)
        np.testing.assert_array_equal(mask.lines, expected.any(2))
        np.testing.assert_array_equal(mask.columns, expected.any((0, 1)))
        assert mask.is_scattered == is_scattered
