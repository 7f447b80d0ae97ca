"""Slices that are solved concurrently on a CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import zsdugp
from tests.helpers import simulate_head_scan
from zsdugp import reconstruction
from zsdugp.execution import batch, planning
from zsdugp.execution.threads import get_thread_count
from zsdugp.simulation.patterns import Pattern

FAST = zsdugp.Settings(preset="fast", device="cpu")


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(planning, "get_batch_size", lambda *_: 1)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    if get_thread_count(torch.device("cpu")) == 1:
        pytest.skip("this torch has no OpenMP")
    yield
    torch.set_num_threads(thread_count)


def make_slices(count):
    lines = Pattern(2, 6 / 8).embedded_lines(48)[:, None]
    return np.stack([simulate_head_scan((48, 40), 4, seed=seed).kspace * lines for seed in range(count)])[
        :, None, :, None
    ]


def test_thread_pool_result_equals_single_core_result(monkeypatch):
    kspace, threads, solve = make_slices(3), set(), reconstruction.solve_batch
    monkeypatch.setattr(reconstruction, "solve_batch", lambda *args: threads.add(threading.get_ident()) or solve(*args))
    concurrent = zsdugp.reconstruct(kspace, settings=FAST).image
    assert len(threads) == 2
    torch.set_num_threads(1)
    np.testing.assert_array_equal(concurrent, zsdugp.reconstruct(kspace, settings=FAST).image)


def test_progress_is_monotonic_and_reported_in_the_calling_thread():
    reports = []
    zsdugp.reconstruct(
        make_slices(3), settings=FAST, progress=lambda done: reports.append((done, threading.get_ident()))
    )
    fractions, threads = zip(*reports, strict=True)
    assert list(fractions) == sorted(fractions)
    assert fractions[-1] == 1
    assert set(threads) == {threading.get_ident()}


def test_thread_pool_restores_the_torch_thread_count():
    before = set(threading.enumerate())
    zsdugp.reconstruct(make_slices(2), settings=FAST)
    assert set(threading.enumerate()) <= before
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2


def test_interrupt_cancels_all_threads(monkeypatch):
    finished, solve = [], reconstruction.solve_batch
    monkeypatch.setattr(reconstruction, "solve_batch", lambda *args: finished.append(solve(*args)))

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        zsdugp.reconstruct(make_slices(2).repeat(4, 0), settings=FAST.replace(preset="best"), progress=interrupt)
    assert not finished


def test_error_of_one_slice_is_propagated():
    kspace = make_slices(3)
    kspace[1, ..., 1::2, :] = 0
    with pytest.raises(zsdugp.InputError, match="coil maps cannot be made"):
        zsdugp.reconstruct(kspace, settings=FAST)


def test_slices_are_calibrated_concurrently(monkeypatch):
    barrier, calibrate = threading.Barrier(2, timeout=30), batch.calibrate_batch

    def calibrate_together(*arguments):
        barrier.wait()
        return calibrate(*arguments)

    monkeypatch.setattr(batch, "calibrate_batch", calibrate_together)
    assert zsdugp.reconstruct(make_slices(2), method="sense", device="cpu").image.any()


def test_fitted_slice_is_solved_once_and_keeps_its_index(monkeypatch):
    kspace, slice_counts, solve = make_slices(3), [], reconstruction.solve_batch
    torch.set_num_threads(1)
    central = zsdugp.reconstruct(kspace[1], device="cpu").image
    monkeypatch.setattr(
        reconstruction, "solve_batch", lambda *args: slice_counts.append(args[0].shape[0]) or solve(*args)
    )
    np.testing.assert_array_equal(zsdugp.reconstruct(kspace, device="cpu").image[1], central)
    assert sum(slice_counts) == 3
