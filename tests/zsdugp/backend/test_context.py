import threading
from concurrent.futures import CancelledError

import pytest

import zsdugp
from tests.regression.cases import make_slice
from zsdugp.backend.context import Deadline, DeadlineExceeded, Progress, SolveContext


def test_nested_stages_report_fractions_of_the_whole_job():
    fractions = []
    first, second = SolveContext(Progress(fractions.append)).split_sequential([1, 3])
    list(first.iterate_steps(2))
    for stage in second.split_concurrent([2, 1]):
        stage.end_step(1)
    assert fractions == pytest.approx([0.125, 0.25, 0.75, 1])


def test_only_optional_stages_end_at_the_deadline():
    context = SolveContext(deadline=Deadline(end_time=0))
    assert list(context.iterate_steps(2)) == [0, 1]
    with pytest.raises(DeadlineExceeded):
        list(context.as_optional().iterate_steps(2))
    assert context.deadline.was_truncated


def test_cancellation_ends_a_reconstruction_at_its_next_step():
    cancellation, fractions = threading.Event(), []
    context = SolveContext(Progress(fractions.append), cancellation=cancellation, preempt=cancellation.set)
    with pytest.raises(CancelledError):
        zsdugp.reconstruct(make_slice(), settings=zsdugp.Settings(device="cpu"), context=context)
    assert not fractions
