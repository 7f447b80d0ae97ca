"""Repetitions are reconstructed and released while a dynamic series arrives."""

import gc
import weakref
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

import zsdugp
from gadget.assembly.auxiliary_inputs import AuxiliaryInputs
from gadget.assembly.sorting import LateReadoutError
from gadget.config import ScanSettings
from gadget.pipeline import scheduler, solving
from tests.helpers import make_acquisitions, make_header_xml, nrmse, rss, simulate_head_scan
from tests.scans import CALIBRATION_ONLY, run_pipeline
from tests.streams import SingleItemQueue, add_encoding_limits

SHAPE = (32, 24)
KSPACE = simulate_head_scan(SHAPE, 4, 200).kspace
HEADER = make_header_xml(SHAPE)
ZERO_FILL = ScanSettings(method="zero-fill")
SENSE = ScanSettings(method="sense", preset="fast")


def make_series(gains, lines=range(10, 32)):
    return [
        line for index, gain in enumerate(gains) for line in make_acquisitions(gain * KSPACE, lines, repetition=index)
    ]


def get_pixels(images):
    return {(image.repetition, image.slice, image.contrast): image.data[0, 0] for image in images}


@pytest.mark.parametrize("has_previews", [False, True])
def test_repetition_is_yielded_and_released_when_the_next_starts(has_previews):
    queue = SingleItemQueue(make_series([1] * 6))
    references = [weakref.ref(line) for line in queue.remaining if line.idx.repetition == 2]
    images = run_pipeline(HEADER, queue, ZERO_FILL, send_preview=(lambda _: None) if has_previews else None)
    for repetition in range(5):
        assert next(images).repetition == repetition
        assert len(queue.remaining) == 22 * (5 - repetition) - 1
    gc.collect()
    assert references
    assert not any(reference() for reference in references)
    assert [image.image_index for image in images] == [6]


@pytest.mark.parametrize("outer_counter", ["repetition", "slice", "contrast", "average", "line", "shot"])
def test_loop_order_does_not_change_the_images(outer_counter):
    counters = list(product(range(3), range(2), range(2), range(2)))
    lines = [
        line
        for repetition, index, contrast, average in counters
        for line in make_acquisitions(
            KSPACE * (1 + repetition + 3 * index + 6 * contrast + average),
            range(10, 32),
            repetition=repetition,
            slice=index,
            contrast=contrast,
            average=average,
        )
    ]
    header = add_encoding_limits(HEADER, contrast=1, average=1)
    expected = get_pixels(run_pipeline(header, lines, ZERO_FILL.replace(streaming=False)))
    sort_keys = {"line": lambda idx: idx.kspace_encode_step_1, "shot": lambda idx: idx.kspace_encode_step_1 % 2}
    lines.sort(key=lambda line: sort_keys.get(outer_counter, lambda idx: getattr(idx, outer_counter))(line.idx))
    inline, offline = (
        get_pixels(run_pipeline(header, source, ZERO_FILL)) for source in (SingleItemQueue(lines), lines)
    )
    assert inline.keys() == expected.keys()
    for key, pixels in inline.items():
        np.testing.assert_array_equal(pixels, offline[key])
        assert nrmse(pixels, expected[key]) < 1e-3


def test_readout_of_a_released_repetition_is_an_error():
    lines = make_series([1, 1]) + make_acquisitions(KSPACE, average=1)
    with pytest.raises(LateReadoutError, match="set streaming to false"):
        list(run_pipeline(HEADER, lines, ZERO_FILL))


@pytest.mark.parametrize(("missing_count", "expected_count"), [(0, 4), (3, 3), (22, 3)])
def test_read_error_preserves_complete_repetitions(missing_count, expected_count):
    def read_series():
        yield from make_series([1] * 4)[: 4 * 22 - missing_count]
        raise zsdugp.InputError("truncated")

    images = []
    with pytest.raises(zsdugp.InputError, match="truncated"):
        images.extend(run_pipeline(HEADER, read_series(), ZERO_FILL))
    assert [image.repetition for image in images] == list(range(expected_count))


@pytest.mark.parametrize("mode", ["interleaved", None])
def test_interleaved_calibration_has_constant_size_and_streams(mode, monkeypatch):
    reference_sizes, assemble = set(), solving.assemble_frame
    monkeypatch.setattr(
        solving,
        "assemble_frame",
        lambda frame, *rest: reference_sizes.add(len(frame.reference)) or assemble(frame, *rest),
    )
    factor = "<accelerationFactor><kspace_encoding_step_1>2</kspace_encoding_step_1></accelerationFactor>"
    header = make_header_xml(SHAPE, mode=mode, extra=f"<parallelImaging>{factor}</parallelImaging>")
    lines = [
        line for index in range(18) for line in make_acquisitions(KSPACE, range(index % 2, 32, 2), repetition=index)
    ]
    queue = SingleItemQueue(lines)
    images = run_pipeline(header, queue, SENSE)
    first_image = next(images)
    assert len(queue.remaining) == 2 * 16 - 1
    assert max(nrmse(image.data[0, 0], rss(KSPACE)) for image in (first_image, *images)) < 0.05
    assert max(reference_sizes) == 32


@pytest.mark.parametrize("is_reference_first", [True, False])
def test_separate_reference_applies_to_every_repetition(is_reference_first):
    reference = make_acquisitions(KSPACE, range(8, 24), flags=CALIBRATION_ONLY)
    series = make_series([1, 2, 3], range(0, 32, 2))
    factor = "<accelerationFactor><kspace_encoding_step_1>2</kspace_encoding_step_1></accelerationFactor>"
    header = make_header_xml(SHAPE, mode="separate", extra=f"<parallelImaging>{factor}</parallelImaging>")
    images = list(run_pipeline(header, reference + series if is_reference_first else series + reference, SENSE))
    assert len(images) == 3
    assert max(nrmse(image.data[0, 0], (1 + image.repetition) * rss(KSPACE)) for image in images) < 0.05


def test_multiband_series_is_rejected_before_any_image():
    reference = [
        line
        for index in (0, 1)
        for line in make_acquisitions(0.5 * KSPACE, range(8, 24), flags=CALIBRATION_ONLY, slice=index)
    ]
    series = [line for index in range(3) for line in make_acquisitions(KSPACE[::-1], repetition=index)]
    with pytest.raises(zsdugp.InputError, match="multiband"):
        next(run_pipeline(make_header_xml(SHAPE, mode="separate"), iter(reference + series), SENSE))


def test_integer_series_keeps_its_scale_and_is_never_clipped():
    lines = make_series([1, 3, 30, 1])
    images = list(run_pipeline(HEADER, lines, ZERO_FILL, np.int16))
    assert [(image.image_series_index, image.image_index) for image in images] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    scales = [float(image.meta["zsdugp_scale"]) for image in images]
    assert scales[0] == scales[1] > scales[2] == scales[3]
    for image, scale, expected in zip(images, scales, run_pipeline(HEADER, lines, ZERO_FILL), strict=True):
        np.testing.assert_allclose(image.data, scale * expected.data, atol=0.51)
        assert image.data.max() <= 4095


@pytest.mark.parametrize("make_source", [list, SingleItemQueue])
@pytest.mark.parametrize(
    ("returns_prior", "outer_counter"), [(True, "repetition"), (True, "slice"), (False, "repetition")]
)
def test_network_is_fitted_once_to_the_central_slice(make_source, returns_prior, outer_counter, monkeypatch):
    given_priors, saved_priors, solve_frames = {}, [], scheduler.solve_with_extra_series

    def solve_with_recorded_prior(frames, request, context):
        given_priors.update((frame.key, request.auxiliary_inputs.prior) for frame in frames)
        prior = zsdugp.Prior(torch.tensor(frames[0].key), 1) if returns_prior else None
        zero_fill_request = replace(request, settings=ZERO_FILL, auxiliary_inputs=AuxiliaryInputs())
        images = solve_frames(frames, zero_fill_request, context)
        return [replace(image, prior=prior) for image in images]

    monkeypatch.setattr(scheduler, "solve_with_extra_series", solve_with_recorded_prior)
    lines = [
        line
        for repetition in range(2)
        for index, height_mm in enumerate([0, 10, 20, 5, 15])
        for line in make_acquisitions(KSPACE, repetition=repetition, slice=index, position=(0, 0, height_mm))
    ]
    lines.sort(key=lambda line: getattr(line.idx, outer_counter))
    header = add_encoding_limits(make_header_xml(SHAPE, centre=16), slice=4, kspace_encoding_step_1=31)
    assert len(list(run_pipeline(header, make_source(lines), ScanSettings(), keep_prior=saved_priors.append))) == 10
    central_key = (0, 0, 0, 0, 1)
    assert given_priors.pop(central_key) is None
    if returns_prior:
        assert {(*prior.weights.tolist(), prior.is_fitted_to_scan) for prior in given_priors.values()} == {
            (*central_key, True)
        }
        assert [(*prior.weights.tolist(), prior.is_fitted_to_scan) for prior in saved_priors] == [(*central_key, False)]
    else:
        assert (set(given_priors.values()), saved_priors) == ({None}, [])


@pytest.mark.parametrize(("recon_size", "slice_count"), [(1024, 1), (128, 20)])
def test_images_above_the_memory_limit_are_rejected_before_the_solve(recon_size, slice_count, monkeypatch):
    monkeypatch.setattr(scheduler, "solve_with_extra_series", None)
    header = make_header_xml(SHAPE, (recon_size, recon_size), fov=SHAPE, recon_fov=SHAPE)
    lines = [line for index in range(slice_count) for line in make_acquisitions(KSPACE, slice=index)]
    with pytest.raises(zsdugp.InputError, match="reconSpace"):
        list(run_pipeline(header, lines, ZERO_FILL, max_image_bytes=2e6))
