import itertools

import numpy as np
import pytest

import zsdugp
from tests.helpers import disable_fit, nrmse, rss, simulate_head_scan
from zsdugp.simulation.patterns import Pattern

FULL_KSPACE = simulate_head_scan((64, 56), 4).kspace
KSPACE = (FULL_KSPACE * Pattern(2, 5 / 8, n_calibration_lines=16).embedded_lines(64)[:, None])[None, :, None]


def reconstruct_with_fake_clock(monkeypatch, **settings):
    """Return the result and the elapsed seconds of a clock that advances by 1 s with each progress report."""
    steps = itertools.count()
    now = [0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    settings = zsdugp.Settings(**settings)
    return zsdugp.reconstruct(KSPACE, settings=settings, progress=lambda _: now.insert(0, next(steps))), now[0]


def test_fit_is_skipped_after_deadline(monkeypatch):
    unlimited, seconds = reconstruct_with_fake_clock(monkeypatch)
    within_budget, _ = reconstruct_with_fake_clock(monkeypatch, time_budget=1.1 * seconds)
    truncated, truncated_seconds = reconstruct_with_fake_clock(monkeypatch, time_budget=0.4 * seconds)
    assert [result.shortened for result in (unlimited, within_budget, truncated)] == [False, False, True]
    np.testing.assert_array_equal(within_budget.image, unlimited.image)
    disable_fit(monkeypatch)
    np.testing.assert_array_equal(truncated.image, reconstruct_with_fake_clock(monkeypatch)[0].image)
    assert not np.array_equal(truncated.image, unlimited.image)
    assert truncated_seconds < 0.4 * seconds + 4


@pytest.mark.parametrize("method", ["zsdugp", "adaptive", "paper"])
def test_expired_deadline_still_gives_unfolded_image(method):
    result = zsdugp.reconstruct(KSPACE, settings=zsdugp.Settings(method=method, time_budget=1e-6))
    assert result.shortened
    assert nrmse(abs(result.image[0, 0]), rss(FULL_KSPACE)) < 0.15
