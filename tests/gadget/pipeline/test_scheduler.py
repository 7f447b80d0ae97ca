"""Previews, predicted tasks, progress and cancellation while a scan's readouts arrive."""

from concurrent.futures import CancelledError

import ismrmrd
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zsdugp
from gadget.pipeline import batching, scheduler
from tests.helpers import make_acquisitions, make_header_xml, nrmse, simulate_head_scan
from tests.scans import run_pipeline
from tests.streams import (
    SingleItemQueue,
    add_encoding_limits,
    force_single_slice_batches,
    make_stream_scan,
    reconstruct_offline,
)
from zsdugp.backend.context import Progress, SolveContext

LAST_IN_SLICE = ismrmrd.ACQ_LAST_IN_SLICE


def reconstruct_inline(header, acquisitions, method="sense"):
    previews = []
    scan_settings = zsdugp.Settings(method=method, preset="fast")
    images = run_pipeline(header, SingleItemQueue(acquisitions), scan_settings, send_preview=previews.append)
    return np.stack([image.data[0, 0] for image in images]), previews


@settings(max_examples=25)
@given(st.randoms(use_true_random=True), st.integers(1, 3), st.sampled_from([0, 0.02, 1]), st.integers(0, 6))
def test_final_images_are_independent_of_flags_and_readout_order(random, batch_size, flag_probability, late_count):
    header, acquisitions = make_stream_scan((32, 24), 2)
    lines = [ismrmrd.Acquisition.from_bytes(line.to_bytes()) for line in acquisitions]
    for line in lines:
        if random.random() < flag_probability:
            line.set_flag(LAST_IN_SLICE)
    for _ in range(late_count):
        lines.append(lines.pop(random.choice([0, random.randrange(len(lines))])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "get_batch_size", lambda *_: batch_size)
        pixels, previews = reconstruct_inline(header, lines)
        np.testing.assert_array_equal(pixels, reconstruct_offline(header, lines, method="sense", preset="fast"))
    assert {image.slice for image in previews} == {0, 1, 2}


@pytest.fixture
def solved_batches(monkeypatch):
    """The frames of each task that the scheduler has started."""
    batches, solve_frames = [], scheduler.solve_with_extra_series
    monkeypatch.setattr(
        scheduler, "solve_with_extra_series", lambda *args: batches.append(args[0]) or solve_frames(*args)
    )
    return batches


def test_predicted_tasks_are_not_solved_again(monkeypatch, solved_batches):
    monkeypatch.setattr(batching, "get_batch_size", lambda *_: 2)
    assert len(reconstruct_inline(*make_stream_scan())[1]) == 3
    assert list(map(len, solved_batches)) == [2, 1]


def test_threaded_slices_are_equal_inline_and_offline(monkeypatch, solved_batches):
    header, lines = make_stream_scan()
    monkeypatch.setattr(batching, "get_batch_size", lambda *_: 1)
    monkeypatch.setattr("zsdugp.execution.planning.get_batch_size", lambda *_: 1)
    monkeypatch.setattr("zsdugp.execution.executors.get_thread_count", lambda _: 2)
    pixels, _ = reconstruct_inline(add_encoding_limits(header, slice=2), lines, method="zsdugp")
    assert list(map(len, solved_batches)) == [1, 2]
    np.testing.assert_array_equal(pixels, reconstruct_offline(*make_stream_scan(), preset="fast"))


def test_premature_preview_is_resent():
    lines = make_acquisitions(simulate_head_scan((32, 24), 1).kspace)
    lines[20].set_flag(LAST_IN_SLICE)
    pixels, (premature, complete) = reconstruct_inline(make_header_xml((32, 24)), lines)
    np.testing.assert_array_equal(complete.data[0], pixels)
    assert abs(premature.data[0] - pixels).max() > 0.01


def test_downsampled_preview_matches_final_geometry_and_units():
    (pixels,), (preview,) = reconstruct_inline(*make_stream_scan((300, 321), 8, (1,)), method="pocs")
    assert 0 < nrmse(preview.data[0, 0], pixels) < 0.12


def test_time_budget_starts_at_end_of_scan(monkeypatch, solved_batches):
    force_single_slice_batches(monkeypatch)
    header, lines = make_stream_scan()

    class QueueEndingDuringSolve(SingleItemQueue):
        def take(self, wait):
            if len(solved_batches) == 2:  # the central slice is solved, and the first is running
                self.has_ended = True
                return self.remaining
            return super().take(wait)

    scan_settings = zsdugp.Settings(preset="best", time_budget=1e-4)
    images = run_pipeline(add_encoding_limits(header, slice=2), QueueEndingDuringSolve(lines), scan_settings)
    assert [image.meta["zsdugp_shortened"] for image in images] == ["1", "0", "1"]


@pytest.mark.parametrize("make_queue", [list, SingleItemQueue])
def test_cancellation_event_ends_the_scan_without_images(make_queue):
    (header, lines), context = make_stream_scan(), SolveContext()
    context.cancellation.set()
    with pytest.raises(CancelledError):
        next(run_pipeline(header, make_queue(lines), zsdugp.Settings(method="sense"), context=context))


def test_progress_increases_to_one(monkeypatch):
    force_single_slice_batches(monkeypatch)
    fractions, scan_settings = [], zsdugp.Settings(method="sense")
    list(run_pipeline(*make_stream_scan(), scan_settings, context=SolveContext(Progress(fractions.append))))
    assert fractions == sorted(fractions)
    assert fractions[0] < fractions[-1] == 1
